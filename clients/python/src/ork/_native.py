"""libork, through ctypes, which releases the GIL for each call."""

import ctypes
import weakref
from collections.abc import Callable
from ctypes import c_char_p, c_size_t, c_uint32, c_void_p
from pathlib import Path

from ._errors import DeclinedError, DisconnectedError, Error, FaultError, InvalidError, LimitError
from ._signals import Check, SignalCheck

BACKEND_FLAGS = {"auto": 0, "npu": 0x1, "vulkan": 0x2, "cpu": 0x4}
PRECISION_FLAGS = {"auto": 0, "high": 0x100}
_ERRORS = {1: InvalidError, 2: LimitError, 3: DeclinedError, 4: FaultError, 5: DisconnectedError}


def _open() -> ctypes.CDLL:
    bundled = Path(__file__).with_name("libork.so")
    try:
        library = ctypes.CDLL(str(bundled) if bundled.exists() else "libork.so.0")
        # The newest function, which the library of an earlier release lacks.
        library["ork_connect_as"]
    except (OSError, AttributeError) as error:
        cure = "install this release of Ork's package, or install ork-npu again where Rust is"
        raise ImportError(f"{error}; {cure}") from error
    return library


_library = _open()


def _text(name: str) -> Callable[[], str]:
    function = _library[name]
    function.argtypes, function.restype = [], c_char_p
    return lambda: str(function(), "utf-8")


def _void(name: str, argtype: type) -> Callable[[object], None]:
    function = _library[name]
    function.argtypes, function.restype = [argtype], None
    return function


_signals = SignalCheck(_void("ork_set_interrupt_check", Check))
closing = _signals.closing


def _free(name: str) -> Callable[[int], None]:
    function = _void(name, c_void_p)

    def call(handle: int) -> None:
        _signals.before_call()
        function(handle)
        _signals.after_finaliser()

    return call


def _fallible(name: str, *argtypes: type) -> Callable[..., None]:
    function = _library[name]
    function.argtypes = argtypes

    def call(*arguments: object) -> None:
        _signals.before_call()
        code = function(*arguments)
        # Read first, since a signal handler or a finaliser may make another call.
        error = _ERRORS.get(code, Error)(last_error()) if code else None
        _signals.after_call()
        if error:
            raise error

    return call


_pointer, _size = c_void_p, c_size_t
last_error = _text("ork_last_error")
last_backend = _text("ork_last_backend")
last_tactic = _text("ork_last_tactic")
client_free = _free("ork_client_free")
weight_free = _free("ork_weight_free")
connect = _fallible("ork_connect_as", c_char_p, c_char_p, c_char_p, _pointer)
status_json = _fallible("ork_status_json", _pointer, _pointer)
load = _fallible("ork_load", _pointer, c_char_p, _size, _size, _size, _pointer, _size, _pointer)
matmul = _fallible("ork_matmul", _pointer, c_char_p, _pointer, _size, _pointer, c_uint32)
matmul_id = _fallible(
    "ork_matmul_id", _pointer, c_char_p, _pointer, _size, _pointer, _size, _size, _pointer, c_uint32
)
get_rows = _fallible("ork_get_rows", _pointer, _pointer, _size, _pointer, c_uint32)


def flags(backend: str, precision: str) -> int:
    try:
        return BACKEND_FLAGS[backend] | PRECISION_FLAGS[precision]
    except KeyError as unknown:
        choices = "backend is auto, npu, vulkan or cpu, and precision is auto or high"
        raise InvalidError(f"{unknown} is not known: {choices}") from None


class Handle:
    """A pointer that is freed with its last reference, so never under another thread's call.

    `daemon` is kept until then, so that a private one outlives every handle that it serves.
    """

    def __init__(
        self,
        daemon: object,
        free: Callable[[int], None],
        create: Callable[..., None],
        *arguments: object,
    ) -> None:
        self.daemon = daemon
        self._as_parameter_ = c_void_p()
        create(*arguments, ctypes.byref(self._as_parameter_))
        # At exit other threads may still be in a call, and the session ends anyway.
        weakref.finalize(self, free, self._as_parameter_.value or 0).atexit = False

    def __reduce__(self) -> str:
        raise TypeError("Ork's handles belong to one session, and cannot be copied or pickled")
