"""Noticing that a weight has changed since the daemon copied it, without reading all of it.

PyTorch counts a tensor's in-place operations, but not those that go through `.data`, as LoRA's
merge does. So each use of `.data` is counted here. That is done for all of nn.Parameter, since
PyTorch refuses a subclass of it in places. What neither count sees, such as a write through a numpy
view, is caught if it changes one of a few sampled elements.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

SAMPLES_EACH_WAY = 6


class Watch:
    """A weight's state at one moment."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight
        self._data_uses = _data_uses.setdefault(id(weight), _Count())
        self._counts = self._present_counts()
        rows, columns = (max(size // SAMPLES_EACH_WAY, 1) for size in weight.shape)
        bits = weight.detach().view(torch.int16 if weight.element_size() == 2 else torch.int32)
        self._sample = bits.numpy()[::rows, ::columns]
        self._sampled = self._sample.tobytes()

    def is_unchanged(self, weight: Tensor) -> bool:
        # The address goes first: `share_memory_` frees the memory that the sample points at.
        return (
            weight is self._weight
            and self._present_counts() == self._counts
            and self._sample.tobytes() == self._sampled
        )

    def _present_counts(self) -> tuple[int, int, int]:
        version = 0 if self._weight.is_inference() else self._weight._version
        return self._weight.data_ptr(), version, self._data_uses.value


@dataclass
class _Count:
    value: int = 0


# By the `id` of each watched weight. A weak reference to one would make `swap_tensors` fail.
_data_uses: WeakValueDictionary[int, _Count] = WeakValueDictionary()
_plain_data: Any = nn.Parameter.data


def _count_use(parameter: nn.Parameter) -> None:
    if not torch.compiler.is_compiling() and (count := _data_uses.get(id(parameter))):
        count.value += 1


def _get_data(parameter: nn.Parameter) -> object:
    _count_use(parameter)
    return _plain_data.__get__(parameter)


def _set_data(parameter: nn.Parameter, values: Tensor) -> None:
    _count_use(parameter)
    _plain_data.__set__(parameter, values)


setattr(nn.Parameter, "data", property(_get_data, _set_data))  # noqa: B010
