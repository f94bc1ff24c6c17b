"""PyTorch's tensors, as arrays that share their memory. Only a program that has one imports it."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ._errors import InvalidError

if TYPE_CHECKING:
    from torch import Tensor
    from typing_extensions import TypeGuard

# numpy has no bfloat16, so a tensor's bits travel under this type.
BFLOAT16 = np.dtype([("bfloat16", np.int16)])


def is_tensor(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_array(name: str, tensor: Tensor) -> NDArray[Any]:
    import torch

    try:
        plain = tensor.detach().resolve_neg()
        if plain.dtype == torch.bfloat16:
            return np.asarray(plain.view(torch.int16)).view(BFLOAT16)
        return np.asarray(plain)
    except (TypeError, RuntimeError) as error:
        raise InvalidError(f"{name} is no dense tensor of numbers on the CPU: {error}") from None


def as_tensor(array: NDArray[Any]) -> Tensor:
    import torch

    return torch.from_numpy(array)


def as_output(tensor: Tensor) -> NDArray[Any]:
    """The tensor's memory, about to be written."""
    import torch

    if tensor.requires_grad and torch.is_grad_enabled():
        raise InvalidError("out requires a gradient, and Ork records none")
    if not tensor.is_inference():
        # Autograd must learn that values which it saved for a backward pass are gone.
        torch.autograd.graph.increment_version(tensor)
    return as_array("out", tensor)
