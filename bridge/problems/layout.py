"""How saved rows of reals look to the user."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

import numpy as np

from bridge import checks
from bridge.errors import BridgeValueError, describe
from bridge.structure import Structure
from bridge.structure.arrays import Array, Structured
from bridge.structure.fields import Keyed

Components: TypeAlias = int | Sequence[int] | Array | None  # from 1, as in SciML; None is all


@dataclass(frozen=True)
class Layout:
    """The whole state or what `observe` gives, or the `columns` that `save_idxs` or `idxs` chose.

    After those, a row has their derivatives by each of the `inputs` in turn.
    """

    state: Structure
    columns: tuple[int, ...] | None = None
    scalar: bool = False
    observed: Structure | None = None
    inputs: tuple[str, ...] = ()

    @cached_property
    def shown(self) -> Structure:
        return self.observed or self.state

    @cached_property
    def plain(self) -> bool:
        """Whether the rows already look as the user knows them."""
        return self.columns is None and self.state.vector and not self.observed

    @property
    def slots_each(self) -> int:
        """2 for a complex state."""
        return self.shown.size // math.prod(self.shown.shape)

    @property
    def slot_names(self) -> list[str]:
        """Of the whole state, like u[0] or u['prey']."""
        return [name.replace(self.shown.root.path, "u", 1) for name in self.shown.names]

    @property
    def names(self) -> list[str]:
        """Of each component that `view` gives."""
        names, slots = self.slot_names, self.columns or range(self.shown.size)
        each = self.slots_each
        return [names[slot].removesuffix(".real" * (each - 1)) for slot in slots[::each]]

    def chosen(self, name: str, indices: Components) -> Layout:
        """Some of these components, as SciML counts: from 1, and a matrix down its columns."""
        if indices is None:
            return self
        each = self.slots_each
        if self.columns is None:
            slots = np.arange(self.shown.size).reshape(*self.shown.shape, each)
            slots = slots.reshape(-1, each, order="F")
        else:
            slots = np.reshape(self.columns, (-1, each))
        expected = f"{name} must be whole numbers from 1 to {len(slots)}"
        given = checks.reals(indices, expected)
        if (given == 0).any():
            raise BridgeValueError(f"{expected}; got 0. As in SciML, {name} counts from 1.")
        if given.ndim > 1 or not given.size or not np.isin(given, range(1, len(slots) + 1)).all():
            raise BridgeValueError(f"{expected}; got {describe(indices)}.")
        columns = slots[given.astype(int) - 1].ravel()
        return replace(self, columns=tuple(columns.tolist()), scalar=not given.ndim)

    def pick(self, states: Array) -> Array:
        """Rows of this layout, from whole states."""
        return states if self.columns is None else states.take(self.columns, axis=-1)

    def view(self, rows: Array) -> Array:
        """(..., width) reals as (..., *state)."""
        rows = self.values(rows)
        if self.columns is None:
            return self.shown.view(rows)
        if self.slots_each == 2:
            rows = rows.view(np.result_type(rows, np.complex64))
        return rows[..., 0] if self.scalar else rows

    def unflatten(self, rows: Array) -> Structured:
        """Like `view`, but a dict or an ArrayPartition comes back as one."""
        if self.columns is None:
            return self.shown.unflatten(self.values(rows))
        return self.view(rows)[()]

    def values(self, rows: Array) -> Array:
        """The rows without their derivatives."""
        return rows[..., : len(self.columns or ()) or self.shown.size] if self.inputs else rows

    def jacobian(self, rows: Array, *, flat: bool = False) -> Structured:
        """(..., *output, input). Unless it must be `flat`, a dict comes back as one."""
        if not self.inputs:
            raise AttributeError("A solution has a jacobian only with wrt=.")
        axis, blocks = rows.ndim - 1, 1 + len(self.inputs)
        slopes = rows.reshape(*rows.shape[:-1], blocks, rows.shape[-1] // blocks)[..., 1:, :]
        if self.columns is None and self.shown.vector:
            return slopes.swapaxes(-1, -2)

        def last(x: Array) -> Array:  # np.moveaxis takes as long as a small solve
            return x.transpose(*range(axis), *range(axis + 1, x.ndim), axis)

        if flat or self.columns or not isinstance(self.shown.root, Keyed):
            return last(self.view(slopes))
        return self.shown.root.build(lambda leaf: last(leaf.view(slopes)))
