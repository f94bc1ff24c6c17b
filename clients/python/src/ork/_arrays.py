"""Any array that numpy can make, as libork wants it: contiguous, in the machine's byte order."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._errors import InvalidError

Array = NDArray[Any]

# Ork's names, by numpy's. bfloat16 comes from the ml_dtypes package.
_TYPES = {"int8": "i8", "float16": "f16", "bfloat16": "bf16", "float32": "f32"}


def operand(name: str, values: ArrayLike, *, integers: bool) -> tuple[Array, str]:
    """The values and their type's name. Integers become i8 if `integers`, and otherwise f32."""
    array = np.asarray(values)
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
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise InvalidError(f"ids has the type {array.dtype}, and must be integers")
    return _narrow("ids", array, np.int32)


def _narrow(name: str, array: Array, dtype: type[np.int8] | type[np.int32]) -> Array:
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    if array.size and array.dtype != dtype and not low <= array.min() <= array.max() <= high:
        raise InvalidError(f"{name} has integers outside {low} to {high}")
    return np.asarray(array, dtype, order="C")
