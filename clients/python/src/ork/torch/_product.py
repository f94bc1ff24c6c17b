"""A layer's product on the daemon, whose copy of the weight it keeps up to date."""

from __future__ import annotations

import copy
import time
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import _native
from .._client import Client, Weight
from .._errors import DisconnectedError, Error
from . import _declines, _openmp
from ._link import RETRY_SECONDS, Link
from ._watch import Watch

# From this many multiply-adds, a product gains more from free cores than it costs to free them.
LARGE_PRODUCT = 1 << 22


class Unavailable(Exception):
    """PyTorch has to compute the product."""

    def __init__(self, reason: str | Error) -> None:
        self.reason = reason


@dataclass(frozen=True)
class Settings:
    flags: int
    names_backend: bool
    round_weights: bool


@dataclass(frozen=True)
class _Loaded:
    client: Client
    weight: Weight
    watch: Watch


class Product:
    def __init__(self, link: Link, settings: Settings, is_transposed: bool) -> None:
        self._link, self._settings, self._is_transposed = link, settings, is_transposed
        self._loaded: _Loaded | None = None
        self._retry_at, self._failure = 0.0, Error()
        self.backend = ""

    def as_rows(self, weight: Tensor) -> Tensor:
        """The weight as N rows of K."""
        return weight.t() if self._is_transposed else weight

    def load(self, weight: Tensor) -> None:
        self._attempt(None, weight)

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        """`x @ as_rows(weight).T`, as float32."""
        n, k = reversed(weight.shape) if self._is_transposed else weight.shape
        if x.shape[-1] != k:
            raise Unavailable("an input does not fit its weight")
        y = x.new_empty((*x.shape[:-1], n), dtype=torch.float32)
        self._attempt((x.contiguous(), y), weight)
        return y

    def _attempt(self, operands: tuple[Tensor, Tensor] | None, weight: Tensor) -> None:
        if time.monotonic() < self._retry_at:
            raise Unavailable(self._failure)
        try:
            try:
                self._run(operands, weight)
            except DisconnectedError:
                # The daemon may have been restarted, or this may be a forked child.
                self._run(operands, weight)
        except Error as error:
            if self._settings.names_backend:
                raise
            # A copy, whose traceback holds no tensors.
            self._retry_at, self._failure = time.monotonic() + RETRY_SECONDS, copy.copy(error)
            raise Unavailable(self._failure) from None

    def _run(self, operands: tuple[Tensor, Tensor] | None, weight: Tensor) -> None:
        with self._link.session() as client:
            loaded = self._current(client, weight)
            if operands:
                self._multiply(loaded, *operands)

    def _current(self, client: Client, weight: Tensor) -> Weight:
        loaded = self._loaded
        if loaded is None or loaded.client is not client or not loaded.watch.is_unchanged(weight):
            # The old copy goes first, to make room.
            self._loaded = loaded = None
            watch, rows = Watch(weight), self.as_rows(weight.detach())
            if self._settings.round_weights and rows.dtype == torch.float32:
                rows = rows.bfloat16()
            self._loaded = loaded = _Loaded(client, client.load(rows), watch)
        return loaded.weight

    def _multiply(self, weight: Weight, x: Tensor, y: Tensor) -> None:
        # `Weight.matmul` would spend as long on conversions as the daemon does on a small product.
        n, k = weight.shape
        if x.numel() * n >= LARGE_PRODUCT:
            _openmp.pause_workers()
        x_type, rows, flags = _declines.TYPES[x.dtype], x.numel() // k, self._settings.flags
        _native.matmul(weight._handle, x_type, x.data_ptr(), rows, y.data_ptr(), flags)
        self.backend = _native.last_backend()
