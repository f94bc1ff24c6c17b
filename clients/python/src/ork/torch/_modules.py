"""Finding a model's linear layers, and sending their calls to a `Layer`.

Replacing a module would lose its hooks, its attributes and every other reference to it. So it
stays, with its parameters, and only its class becomes a subclass of the same name.
"""

from __future__ import annotations

import sys
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from ._layer import Layer


class _Moved:
    """What the new classes share."""

    # None in a module that was constructed from such a class. TorchScript rejects an annotation.
    _ork_layer = cast("Layer | None", None)
    _ork_original: type[nn.Module]

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        """A session cannot be copied, so a copy or a pickle is the module as it was."""
        plain = object.__new__(self._ork_original)
        vars(plain).update(vars(self))
        vars(plain).pop("_ork_layer", None)
        return object.__new__, (self._ork_original,), plain.__getstate__()


# TorchScript and torch.compile skip the first branch of each `forward`, and see only PyTorch.
class _Linear(_Moved, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if not torch.compiler.is_compiling() and self._ork_layer:
                return self._ork_layer(input, self.weight, self.bias)
        return functional.linear(input, self.weight, self.bias)


class _Conv1D(_Moved, nn.Module):
    """For transformers' `Conv1D`, which is GPT-2's linear layer: its weight is K rows of N."""

    weight: Tensor
    bias: Tensor

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if not torch.compiler.is_compiling() and self._ork_layer:
                return self._ork_layer(x, self.weight, self.bias)
        return functional.linear(x, self.weight.t(), self.bias)


def find(model: nn.Module) -> list[Any]:
    """The layers that can be moved."""
    # nn.MultiheadAttention only reads this layer's weight, and never calls it.
    unused = {it.out_proj for it in model.modules() if type(it) is nn.MultiheadAttention}
    return [
        module
        for module in model.modules()
        if (isinstance(module, nn.Linear) or is_transposed(module)) and module not in unused
        # These change their own classes, and have no weight until it is computed.
        if not isinstance(module, LazyModuleMixin) and not parametrize.is_parametrized(module)
        if isinstance(getattr(module, "weight", None), Tensor)
    ]


def is_transposed(module: nn.Module) -> bool:
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    return _original(module) is conv1d


def has_own_forward(module: nn.Module) -> bool:
    """Such a subclass reaches the daemon only if it calls `super().forward`."""
    original = _original(module)
    return issubclass(original, nn.Linear) and original.forward is not nn.Linear.forward


def attach(module: nn.Module, layer: Layer) -> None:
    module.__class__ = _subclass(_original(module))
    vars(module)["_ork_layer"] = layer


def layer_of(module: nn.Module) -> Layer | None:
    return vars(module).get("_ork_layer")


def disable_fused_paths(model: nn.Module) -> None:
    """An encoder layer calls no linear layer if it has a fused kernel for its activation."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            layer = layer_of(module.linear1)
            if layer and not layer.is_on_torch:
                module.activation_relu_or_gelu = 0


def _original(module: nn.Module) -> type:
    return getattr(module, "_ork_original", type(module))


@cache
def _subclass(original: type[nn.Module]) -> type[nn.Module]:
    """Ork's `forward` goes just before nn.Linear's, where a subclass's `super()` finds it."""
    if original is nn.Linear:
        bases: tuple[type, ...] = (_Linear,)
    else:
        bases = (original, _Linear) if issubclass(original, nn.Linear) else (_Conv1D, original)
    # torch.fx goes by `__module__` to know PyTorch's own layers.
    members = {"__module__": original.__module__, "_ork_original": original}
    return type(original.__name__, bases, members)
