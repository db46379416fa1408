"""How saved rows of reals look to the user."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from bridge import checks
from bridge.errors import BridgeValueError, describe
from bridge.structure import Structure
from bridge.structure.arrays import Array, Structured

Components: TypeAlias = int | Sequence[int] | Array | None  # from 1, as in SciML; None is all


@dataclass(frozen=True)
class Layout:
    """The whole state, or the `columns` of it that `save_idxs` or `idxs` chose."""

    state: Structure
    columns: tuple[int, ...] | None = None
    scalar: bool = False

    @cached_property
    def plain(self) -> bool:
        """Whether the rows already look as the user knows them."""
        return self.columns is None and self.state.vector

    @property
    def slots_each(self) -> int:
        """2 for a complex state."""
        return self.state.size // math.prod(self.state.shape)

    @property
    def slot_names(self) -> list[str]:
        """Of the whole state, like u[0] or u['prey']."""
        return [name.replace(self.state.root.path, "u", 1) for name in self.state.names]

    @property
    def names(self) -> list[str]:
        """Of each component that `view` gives."""
        names, slots = self.slot_names, self.columns or range(self.state.size)
        each = self.slots_each
        return [names[slot].removesuffix(".real" * (each - 1)) for slot in slots[::each]]

    def chosen(self, name: str, indices: Components) -> Layout:
        """Some of these components, as SciML counts: from 1, and a matrix down its columns."""
        if indices is None:
            return self
        each = self.slots_each
        if self.columns is None:
            slots = np.arange(self.state.size).reshape(*self.state.shape, each)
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
        return Layout(self.state, tuple(columns.tolist()), not given.ndim)

    def pick(self, states: Array) -> Array:
        """Rows of this layout, from whole states."""
        return states if self.columns is None else states.take(self.columns, axis=-1)

    def view(self, rows: Array) -> Array:
        """(..., width) reals as (..., *state)."""
        if self.columns is None:
            return self.state.view(rows)
        if self.slots_each == 2:
            rows = rows.view(np.result_type(rows, np.complex64))
        return rows[..., 0] if self.scalar else rows

    def unflatten(self, rows: Array) -> Structured:
        """Like `view`, but a dict or an ArrayPartition comes back as one."""
        return self.state.unflatten(rows) if self.columns is None else self.view(rows)[()]
