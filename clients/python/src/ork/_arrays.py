"""Any array or tensor, as libork wants it: contiguous, in the machine's byte order."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _tensors
from ._errors import InvalidError

Array = NDArray[Any]

# Ork's names, by numpy's. bfloat16 comes from the ml_dtypes package.
_TYPES = {"int8": "i8", "float16": "f16", "bfloat16": "bf16", "float32": "f32"}


def operand(name: str, values: ArrayLike, *, integers: bool) -> tuple[Array, str]:
    """The values and their type's name. Integers become i8 if `integers`, and otherwise f32."""
    array = _array(name, values)
    if array.dtype == _tensors.BFLOAT16:
        return np.asarray(array.view(np.int16), order="C"), "bf16"
    if array.dtype.kind in "iu":
        array = _narrow(name, array, np.int8) if integers else array.astype(np.float32)
    elif array.dtype.name == "float64":
        try:
            with np.errstate(over="raise", under="ignore"):
                array = array.astype(np.float32)
        except FloatingPointError:
            raise InvalidError(f"{name} has a value that does not fit in float32") from None
    elif array.dtype.name not in _TYPES:
        raise InvalidError(f"{name} has the type {array.dtype}; use astype('float32')")
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    return np.asarray(array, native, order="C"), _TYPES[native.name]


def ids(values: ArrayLike) -> Array:
    array = _array("ids", values)
    if array.size and array.dtype.kind not in "iu":
        raise InvalidError(f"ids has the type {array.dtype}, and must be integers")
    return _narrow("ids", array, np.int32)


def output(out: object, shape: tuple[int, ...], dtype: str) -> Array:
    """The memory of an `out` argument, if it suits the result."""
    array = _tensors.as_output(out) if _tensors.is_tensor(out) else out
    if not isinstance(array, np.ndarray):
        raise InvalidError(f"out is a {type(out).__name__}, and must be an array or a tensor")
    if array.shape != shape:
        raise InvalidError(f"out has the shape {array.shape}, but the result's is {shape}")
    if array.dtype != dtype:
        raise InvalidError(f"out has the type {getattr(out, 'dtype', '')}, and must be {dtype}")
    repeats = any(size > 1 and not step for size, step in zip(shape, array.strides))
    if not array.flags.writeable or (repeats and array.size):
        raise InvalidError("out is read-only, or its elements share memory")
    return array


def like(argument: object, result: Array) -> Any:
    """The result as a tensor, if the argument was one."""
    return _tensors.as_tensor(result) if _tensors.is_tensor(argument) else result


def _array(name: str, values: ArrayLike) -> Array:
    return _tensors.as_array(name, values) if _tensors.is_tensor(values) else np.asarray(values)


def _narrow(name: str, array: Array, dtype: type[np.int8] | type[np.int32]) -> Array:
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    if array.size and array.dtype != dtype and not low <= array.min() <= array.max() <= high:
        raise InvalidError(f"{name} has integers outside {low} to {high}")
    return np.asarray(array, dtype, order="C")
