"""The values that traced code computes with."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from numpy.typing import DTypeLike

Axis = int | tuple[int, ...] | None
DType = DTypeLike | None
# Which operations these two have is known only as the user's code runs, so they are not checked.
Value: TypeAlias = Any  # any object of the user's, with or without traced numbers in it
Numeric: TypeAlias = Any  # a number or an array in NumPy's sense, traced or not
Function = Callable[..., Value]
Keywords = Mapping[str, Value]
