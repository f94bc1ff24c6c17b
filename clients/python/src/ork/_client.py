"""Sessions and weights."""

from __future__ import annotations

import ctypes
import json
import operator
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from . import _arrays, _native
from ._arrays import Array
from ._daemon import PrivateDaemon
from ._errors import DisconnectedError, InvalidError

if TYPE_CHECKING:
    from torch import Tensor

DEFAULT_SOCKET = "/run/ork/ork.sock"

Backend = Literal["auto", "npu", "vulkan", "cpu"]
Precision = Literal["auto", "high"]
Priority = Literal["interactive", "normal", "batch"]
_Self = TypeVar("_Self", bound="_Closeable")


@dataclass(frozen=True)
class Route:
    """Where and how an operation ran."""

    backend: str
    tactic: str


class _Closeable:
    def __init__(self, handle: _native.Handle) -> None:
        self._open_handle: _native.Handle | None = handle

    def close(self) -> None:
        """Lets go now, without waiting for the garbage collector."""
        with _native.closing():
            self._open_handle = None

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _handle(self) -> _native.Handle:
        if (handle := self._open_handle) is None:
            raise InvalidError(f"the {type(self).__name__.lower()} is closed")
        return handle


class Weight(_Closeable):
    """A weight that the daemon holds, from `Client.load`."""

    def __init__(self, handle: _native.Handle, type: str, shape: tuple[int, ...]) -> None:
        super().__init__(handle)
        self._type, self._shape = type, shape
        self._last_route: Route | None = None

    @property
    def type(self) -> str:
        """Ork's name for how it is stored, such as `f16` or `q4_k`."""
        return self._type

    @property
    def shape(self) -> tuple[int, ...]:
        """(N, K), or (E, N, K) for a stack of experts."""
        return self._shape

    @property
    def last_route(self) -> Route | None:
        """How its latest operation ran."""
        return self._last_route

    def __repr__(self) -> str:
        return f"<ork.Weight {self.type} {self.shape}>"

    def matmul(
        self,
        x: ArrayLike,
        *,
        out: Array | Tensor | None = None,
        backend: Backend = "auto",
        precision: Precision = "auto",
    ) -> Any:
        """`x @ w.T` for `x` of shape (..., K): int32 if both hold integers, otherwise float32.

        The result is `out`, or else a new tensor if `x` is one, and otherwise a new array.
        """
        rows, x_type, y_type = self._activations(x)
        shape, flags = (*rows.shape[:-1], self.shape[-2]), _native.flags(backend, precision)
        target = np.empty(shape, y_type) if out is None else _arrays.output(out, shape, y_type)
        y = target if target.flags.c_contiguous else np.empty(shape, y_type)
        m = rows.size // self.shape[-1]
        _native.matmul(self._handle, x_type, rows.ctypes, m, y.ctypes, flags)
        self._note_route()
        if y is not target:
            target[...] = y
        return _arrays.like(x, y) if out is None else out

    def matmul_id(
        self,
        x: ArrayLike,
        ids: ArrayLike,
        *,
        backend: Backend = "auto",
        precision: Precision = "auto",
    ) -> Any:
        """Each token against the experts that it names, or zeros for the id -1.

        `ids` is (T, U), `x` is (T, K) or (T, U, K), and the result is (T, U, N).
        """
        (rows, x_type, y_type), chosen = self._activations(x), _arrays.ids(ids)
        if chosen.ndim != 2:
            raise InvalidError(f"ids has the shape {chosen.shape}, and must be (T, U)")
        tokens, used = chosen.shape
        if rows.shape[:-1] not in ((tokens,), (tokens, 1), (tokens, used)):
            needed = f"({tokens}, K) or ({tokens}, {used}, K)"
            raise InvalidError(f"x has the shape {rows.shape}, but these ids need {needed}")
        y = np.empty((tokens, used, self.shape[-2]), y_type)
        m, flags = rows.size // self.shape[-1], _native.flags(backend, precision)
        _native.matmul_id(
            self._handle, x_type, rows.ctypes, m, chosen.ctypes, tokens, used, y.ctypes, flags
        )
        self._note_route()
        return _arrays.like(x, y)

    def get_rows(self, ids: ArrayLike, *, backend: Backend = "auto") -> Any:
        """`w[ids]`, decoded to float32. Ids are never negative."""
        chosen = _arrays.ids(ids)
        y = np.empty((*chosen.shape, self.shape[-1]), np.float32)
        flags = _native.flags(backend, "auto")
        _native.get_rows(self._handle, chosen.ctypes, chosen.size, y.ctypes, flags)
        self._note_route()
        return _arrays.like(ids, y)

    def _activations(self, x: ArrayLike) -> tuple[Array, bytes, str]:
        rows, x_type = _arrays.operand("x", x, integers=self.type == "i8")
        if rows.shape[-1:] != self.shape[-1:]:
            raise InvalidError(
                f"x has the shape {rows.shape}, but the weight's is {self.shape}: "
                "the product is x @ w.T, so their last dimensions must be equal"
            )
        return rows, x_type.encode(), "int32" if x_type == "i8" else "float32"

    def _note_route(self) -> None:
        self._last_route = Route(_native.last_backend(), _native.last_tactic())


class Client(_Closeable):
    """A session with the daemon. It lasts until the client and all its weights are closed."""

    def __init__(
        self,
        socket: str | os.PathLike[str] | PrivateDaemon | None = None,
        name: str | None = None,
        priority: Priority | None = None,
    ) -> None:
        daemon = socket if isinstance(socket, PrivateDaemon) else None
        path = socket.socket if isinstance(socket, PrivateDaemon) else socket
        self._socket = Path(os.environ.get("ORK_SOCKET", DEFAULT_SOCKET) if path is None else path)
        self._socket = self._socket.absolute()
        self._name, self._priority = name, priority
        words = [None if word is None else os.fsencode(word) for word in (path, name, priority)]
        super().__init__(_native.Handle(daemon, _native.client_free, _native.connect, *words))

    @property
    def socket(self) -> Path:
        """Where its daemon listens. Other processes can connect there, to a private one too."""
        return self._socket

    def reconnect(self) -> Client:
        """Opens another session with the same socket, name and priority."""
        daemon = self._handle.daemon
        address = daemon if isinstance(daemon, PrivateDaemon) else self.socket
        return Client(address, self._name, self._priority)

    def load(self, array: ArrayLike) -> Weight:
        """Copies an array or tensor of shape (N, K), or (E, N, K) for experts, into the daemon."""
        values, weight_type = _arrays.operand("the weight", array, integers=True)
        return self.load_blocks(values, weight_type, values.shape)

    def load_blocks(
        self, blocks: bytes | bytearray | memoryview | Array, type: str, shape: Sequence[int]
    ) -> Weight:
        """Copies a weight that is laid out as in a GGUF file. `shape` counts weights, not bytes."""
        shape = tuple(map(operator.index, shape))
        if len(shape) not in (2, 3) or not all(0 <= size < 1 << 32 for size in shape):
            raise InvalidError(f"the weight has the shape {shape}, not (N, K) or (E, N, K)")
        experts, n, k = (1, *shape)[-3:]
        data = np.ascontiguousarray(
            blocks if isinstance(blocks, np.ndarray) else memoryview(blocks)
        )
        arguments = self._handle, type.encode(), experts, n, k, data.ctypes, data.nbytes
        handle = _native.Handle(self._handle.daemon, _native.weight_free, _native.load, *arguments)
        return Weight(handle, type.lower(), shape)

    def status(self) -> dict[str, Any]:
        """What `ork-client status --json` prints."""
        text = ctypes.c_char_p()
        _native.status_json(self._handle, ctypes.byref(text))
        return dict(json.loads(text.value or b""))


def connect(
    socket: str | os.PathLike[str] | None = None,
    *,
    name: str | None = None,
    priority: Priority | None = None,
    standalone: bool = False,
    simulate: str | None = None,
    config: str | os.PathLike[str] | None = None,
) -> Client:
    """Opens a session: by default at `ORK_SOCKET`, or else `/run/ork/ork.sock`.

    `name` is what `ork-client status` calls the client, and `priority` sets its share of a busy
    device. They default to `ORK_NAME` and `ORK_PRIORITY`. `standalone` starts a private daemon, as
    do `simulate`, which gives it a simulated board such as "rk3588", and `config`, which names its
    configuration file.
    """
    if standalone or simulate is not None or config is not None:
        if socket is not None:
            others = "standalone, simulate or config"
            raise InvalidError(f"socket names a running daemon, so it cannot be used with {others}")
        return Client(PrivateDaemon(simulate, config), name, priority)
    try:
        return Client(socket, name, priority)
    except DisconnectedError as error:
        raise DisconnectedError(f"{error} (ork.connect(standalone=True) needs no daemon)") from None
