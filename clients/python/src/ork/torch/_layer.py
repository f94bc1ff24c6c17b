"""One linear layer's calls: on the daemon where that is right and faster, or else on PyTorch."""

from __future__ import annotations

import time
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._errors import Error
from . import _declines
from ._notices import left_to_pytorch
from ._product import Product, Unavailable
from ._race import Races


class Layer:
    """`races` is None where the backend was named, and PyTorch is then no choice."""

    def __init__(self, product: Product, races: Races | None) -> None:
        self.product, self._races = product, races
        self.route = "not called"
        self.has_run_backward = False

    @property
    def is_on_torch(self) -> bool:
        return self.route.startswith("torch")

    def __deepcopy__(self, _memo: object) -> None:
        """A module that copies its own attributes, as a parametrised one does, gets no session."""

    def prepare(self, weight: Tensor) -> None:
        """Loads the weight now, so that the first call need not."""
        if reason := _declines.of_weight(weight):
            return self._decline(reason)
        try:
            self.product.load(weight)
        except Unavailable as unavailable:
            self._decline(unavailable.reason)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if reason := _declines.of_input(x):
            return self._on_torch(reason, x, weight, bias)
        if x.is_nested:
            # nn.TransformerEncoder makes one of a padded batch.
            sequences = x.unbind()
            y = self(torch.cat(sequences), weight, bias)
            return torch.nested.as_nested_tensor(list(y.split(list(map(len, sequences)))))
        if self._races is None:
            return self._on_daemon(x, weight, bias)
        race = self._races.of(size := x.numel())
        (is_daemons_turn, is_timed), start = race.next_turn(), time.perf_counter()
        if is_daemons_turn:
            y = self._on_daemon(x, weight, bias)
        elif is_timed:
            y, self.route = self._linear(x, weight, bias), "torch: it is being timed"
        else:
            y = self._on_torch("the daemon gains nothing at their size", x, weight, bias)
        if is_timed and is_daemons_turn != self.is_on_torch:
            race.record(is_daemons_turn, (time.perf_counter() - start) / size)
        return y

    def _on_daemon(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needs_gradient = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
        if needs_gradient and self.has_run_backward:
            return self._on_torch("gradients are being computed", x, weight, bias)
        if reason := _declines.of_mode() or _declines.of_operands(x, weight, bias):
            return self._on_torch(reason, x, weight, bias)
        try:
            y = _Recorded.apply(x, weight, self) if needs_gradient else self.product(x, weight)
        except Unavailable as unavailable:
            return self._on_torch(unavailable.reason, x, weight, bias)
        self.route = self.product.backend
        return (y if bias is None else y.add_(bias)).to(x.dtype)

    def _on_torch(
        self, reason: str | Error, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        # First, so that operands which PyTorch refuses get its error and no notice.
        y = self._linear(x, weight, bias)
        self._decline(reason)
        return y

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(x, self.product.as_rows(weight), bias)

    def _decline(self, reason: str | Error) -> None:
        self.route = f"torch: {reason}"
        left_to_pytorch(reason)


class _Recorded(torch.autograd.Function):
    """The daemon's product in autograd's graph. Much inference is written without `no_grad`."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, layer: Layer) -> Tensor:
        context.save_for_backward(x, weight)
        context.layer = layer
        return layer.product(x, weight)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (x, weight), as_rows = context.saved_tensors, context.layer.product.as_rows
        context.layer.has_run_backward = True
        dy, dx, dw = dy.to(x.dtype), None, None
        if context.needs_input_grad[0]:
            dx = dy @ as_rows(weight)
        if context.needs_input_grad[1]:
            dw = as_rows(dy.reshape(-1, dy.shape[-1]).T @ x.reshape(-1, x.shape[-1]))
        return dx, dw, None
