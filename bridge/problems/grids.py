"""de.grid: every combination of some values of u0 and p."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bridge import checks
from bridge.errors import BridgeError, BridgeTypeError, BridgeValueError, describe
from bridge.structure import Structure
from bridge.structure.arrays import Array
from bridge.structure.fields import Items, Keyed


class Grid:
    """Each keyword is an axis, in the order given; the last varies fastest.

    `rho=values` spans the field of `p`, or of a dict state, that has this name. `u0={0: values}`
    and `p={1: values}` span entries by index or by key, and `p=values` spans a scalar.

    Examples
    --------
    >>> from bridge import de
    >>> prob = de.ODEProblem(lambda u, p, t: -p["rate"] * u, 1.0, (0, 1), {"rate": 1.0})
    >>> de.solve(de.EnsembleProblem(prob, de.grid(rate=[1, 2, 3], u0=[1, 10]))).axes
    {'rate': array([1., 2., 3.]), 'u0': array([ 1., 10.])}
    """

    def __init__(self, **axes: ArrayLike | Mapping[Any, ArrayLike]) -> None:
        self.axes: list[tuple[str | None, Any, Array]] = []
        for name, given in axes.items():
            part = name if name in ("u0", "p") else None
            one = {None if part else name: given}
            for key, values in (given if part and isinstance(given, Mapping) else one).items():
                expected = f"The grid's {name} must be a list of finite numbers"
                array = checks.reals(values, expected)
                if array.ndim != 1 or not array.size or not np.isfinite(array).all():
                    raise BridgeValueError(f"{expected}; got {describe(values)}.")
                self.axes.append((part, key, array))
        if not self.axes:
            raise BridgeTypeError("grid needs at least one axis, like grid(rho=[1, 2, 3]).")

    def __repr__(self) -> str:
        return f"grid of shape {tuple(len(values) for *_, values in self.axes)}"

    def resolved(self, structures: Mapping[str, Structure]) -> list[Axis]:
        found = [_axis(structures, *axis) for axis in self.axes]
        names = [axis.name for axis in found]
        for k, axis in enumerate(found):
            if names.index(axis.name) != k or any(axis.place == other.place for other in found[:k]):
                raise BridgeValueError(f"The grid spans {axis.name} twice.")
        return found


@dataclass(frozen=True)
class Axis:
    name: str
    place: tuple[str, int]  # "u0" or "p", and the slot
    values: Array


def _axis(structures: Mapping[str, Structure], part: str | None, key: Any, values: Array) -> Axis:
    places, errors = [], []
    for name in [part] if part else ["p", "u0"]:
        try:
            places.append((name, _slot(structures[name], name, key)))
        except BridgeError as error:
            errors.append(error)
    if not places:
        raise BridgeValueError(
            f"The grid cannot span {key or part!r}. {errors[0]} To span entries by index, write "
            "grid(u0={0: values}, p={1: values})."
        )
    if len(places) > 1:
        raise BridgeValueError(
            f"Both p and u0 have a field {key!r}: write grid(p={{{key!r}: ...}})."
        )
    name, slot = places[0]
    return Axis(key if isinstance(key, str) else structures[name].names[slot], places[0], values)


def _slot(structure: Structure, name: str, key: Any) -> int:
    root = structure.root
    if isinstance(key, str) or (isinstance(root, Keyed) and key in root.children):
        # A field is found as a column of the array form is.
        slots = np.flatnonzero(structure.rows({key: [1.0]}, np.zeros(structure.size), float))
    elif isinstance(root, Items) and isinstance(key, int | np.integer):
        # Entries before it may take several slots, or none.
        entries = list(root.children.values())
        if not -len(entries) <= key < len(entries):
            raise BridgeValueError(f"In {name}, index {key} is out of bounds for {len(entries)}.")
        slots = entries[key].start + np.arange(entries[key].size)
    else:
        try:
            numbered = structure.view(np.arange(structure.size, dtype=float))
            slots = np.ravel(numbered if key is None else numbered[key]).real
        except IndexError as error:
            raise BridgeValueError(f"In {name}, {error}.") from None
    if len(slots) != 1:
        raise BridgeValueError(
            f"An axis must be one number, and that part of {name} is {len(slots)}."
        )
    return int(slots[0])


def columns(axes: Sequence[Axis], numbers: Sequence[int]) -> list[Array]:
    """Each axis's value for these trajectories."""
    sizes = [len(axis.values) for axis in axes]
    if not isinstance(numbers, range):
        places = np.unravel_index(numbers, sizes)
        return [axis.values[at] for axis, at in zip(axes, places, strict=True)]
    found = []
    for k, axis in enumerate(axes):
        # Copying runs is several times faster than dividing each number.
        run = math.prod(sizes[k + 1 :])
        first, last = numbers.start // run, (numbers.stop - 1) // run
        count, at = last - first + 1, first % sizes[k]
        cycle = np.concatenate([axis.values[at : at + count], axis.values[: min(at, count)]])
        values = np.tile(cycle, -(-count // len(cycle)))[:count]
        if run > 1:
            edges = np.clip(np.arange(first, last + 2) * run, numbers.start, numbers.stop)
            values = values.repeat(np.diff(edges))
        found.append(values)
    return found
