"""The calls that only PyTorch can compute. Each check gives the reason, or None."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

# Ork's names for the types that it multiplies.
TYPES = {torch.float32: b"f32", torch.float16: b"f16", torch.bfloat16: b"bf16"}
_PLAIN = (Tensor, nn.Parameter)


def of_input(x: Tensor) -> str | None:
    """If this gives None, `x` has a size that can be read."""
    if type(x) not in _PLAIN or torch._C._is_tracing():
        return "an input is being traced, or is not a plain tensor"
    if not _is_dense(x) or x.dim() < (3 if x.is_nested else 1) or not x.numel():
        return "an input is empty, or is not a dense tensor on the CPU"
    return None


def of_weight(weight: Tensor) -> str | None:
    if type(weight) is not nn.Parameter:
        return "a weight is not a plain parameter"
    if weight.dtype not in TYPES:
        return f"a weight has the type {weight.dtype}"
    if not _is_dense(weight) or weight.dim() != 2 or not weight.numel():
        return "a weight is empty, or is not a dense matrix on the CPU"
    return None


def of_operands(x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    if bias is not None and (type(bias) not in _PLAIN or not _is_dense(bias) or bias.dim() != 1):
        return "a bias is not a plain vector"
    if x.dtype != weight.dtype or (bias is not None and bias.dtype != weight.dtype):
        return "the operands' types differ"
    return of_weight(weight)


def of_mode() -> str | None:
    """PyTorch does not see the daemon's work, so these would take its result for a constant."""
    if (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
    ):
        return "operations are being recorded or transformed"
    if torch._C._is_any_autocast_enabled():
        return "autocast is on"
    return None


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_neg()
