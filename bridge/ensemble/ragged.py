"""Fields of p whose length differs by trajectory, such as a patient's list of doses.

The model is traced once for each combination of lengths, so len(), loops and sums all mean what
they do in Python. Rows are padded to the longest, which lets the variants share a kernel wherever
such a field is only indexed or interpolated.

An interpolant that differs by trajectory becomes such lists. So does an array that was taken to be
shared, and is not. Where members share their objects otherwise than the base problem does, each
place gets a copy, if nothing writes to p. A class's default that a member overrides becomes a field
of all, and each combination of strings and enums is traced as one of lengths is.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import chain, cycle, islice

import numpy as np

from bridge import memory
from bridge.engines.interface import Array
from bridge.errors import BridgeError, BridgeValueError
from bridge.graph import nodes
from bridge.graph.model import Model
from bridge.graph.nodes import Node
from bridge.results.run import Variant
from bridge.structure import Structure, parameter_structure
from bridge.structure.arrays import Structured
from bridge.structure.discover import sharing
from bridge.structure.fields import (
    WORDS,
    Container,
    Field,
    Items,
    Numbers,
    Record,
    Setting,
    attributes,
)
from bridge.structure.piecewise import piecewise
from bridge.structure.tables import Table, has_columns, matched_columns

MOST_VARIANTS = 5000  # each is traced, in about ten milliseconds
Lengths = tuple[int, ...]
Words = tuple[tuple[type, Structured], ...]  # empty for those of the base problem


@lru_cache(maxsize=256)
def _is_list(field: Field) -> bool:
    """Of numbers, or of rows of them: `[(time, amount), ...]`, dicts, objects, or a matrix."""
    if isinstance(field, Numbers):
        return bool(field.shape) and not field.complex
    if not isinstance(field, Items) or hasattr(field.cls, "_fields") or field.tied:
        return False
    rows = [x for x in field.children.values() if isinstance(x, Container) and x.cls is not list]
    plain = field.cls is list and len(rows) == len(field.children)
    alike = plain and len({(x.cls, *x.children) for x in rows}) == 1
    return field.flat or (alike and not any(any(_lists(x)) for x in rows))


def _count(field: Field) -> int:
    return field.shape[0] if isinstance(field, Numbers) else len(field.children)  # type: ignore[attr-defined]


def _lists(field: Field, value: Structured = None) -> Iterator[tuple[Field, Structured]]:
    """The lists inside a field, each with its part of `value` if one is given."""
    if isinstance(field, Container):
        parts = [None] * len(field.children) if value is None else field.parts(value)
        for child, part in zip(field.children.values(), parts, strict=True):
            yield from [(child, part)] if _is_list(child) else _lists(child, part)


@lru_cache(maxsize=256)
def words_in(root: Field) -> dict[Field, tuple[type, Structured]]:
    settings = (x for x in root.within() if isinstance(x, Setting))
    return {x: (type(x.value), x.value) for x in settings if x.is_word}


@lru_cache(maxsize=2)  # each chunk, and each solve of a solver, meets the same lengths again
def _known_structures(base: Structure, row: bytes) -> dict[Lengths, tuple[Structure, Array]]:
    return {}


class Shapes:
    """Gathers values of p by their lengths, then lays them all out in padded rows."""

    def __init__(self, base: Structure, row: Array) -> None:
        self.given, self.is_fitted, self.numbers = (base, row), False, 0
        self.root, self.shares = base.root, True
        self._begin(base, row)

    def _begin(self, base: Structure, row: Array) -> None:
        self.base, self.row = base, row
        self.fields = [field for field, _ in _lists(base.root)]
        self.usual = tuple(map(_count, self.fields))
        self._structures = _known_structures(base, row.tobytes())
        self._structures[self.usual] = base, row
        self._reworded: dict[tuple[Lengths, Words], Structure] = {}
        self._gathered: dict[tuple[Lengths, Words], tuple[list[int], list[Array]]] = {}

    def __bool__(self) -> bool:
        return bool(self._gathered)

    def resized(self, lengths: Lengths) -> tuple[Structure, Array]:
        """The base problem's p with these lengths: its structure, and its row."""
        if lengths not in self._structures:
            if len(self._structures) > 2 * MOST_VARIANTS:
                _known_structures.cache_clear()
            wanted = dict(zip(self.fields, lengths, strict=True))

            def resized(field: Field, value: Structured) -> Structured:
                if field not in wanted:
                    return value
                if not isinstance(field, Items):
                    return np.resize(value, (wanted[field], *value.shape[1:])).view(type(value))
                # One type for all numbers. Integers serve as indices, and may be fractions too.
                entries = np.array(value or [0]).tolist() if field.flat else value
                return field.join(list(islice(cycle(entries), wanted[field])))

            value = self.base.root.rebuilt(self.base.unflatten(self.row), resized, wanted)
            structure = parameter_structure(value, shares=self.shares)
            self._structures[lengths] = structure, structure.flatten(value)
        return self._structures[lengths]

    def reworded(self, lengths: Lengths, words: Words) -> Structure:
        structure, row = self.resized(lengths)
        if words and (lengths, words) not in self._reworded:
            new = {field: x for field, (_, x) in zip(words_in(structure.root), words, strict=True)}
            value = structure.root.rebuilt(structure.unflatten(row), new.get)
            self._reworded[lengths, words] = parameter_structure(value, shares=self.shares)
        return self._reworded.get((lengths, words), structure)

    def add(self, member: int, value: Structured) -> None:
        """Raises as `flatten` does where anything else is amiss."""
        if not self:
            self._open()
        try:
            return self._add(member, value)
        except BridgeError:
            (base, row), may_copy = self.given, self.shares and not self.given[0].is_written
            if not self.is_fitted:
                self.is_fitted = True
            elif self._takes_defaults(value):
                self.root = parameter_structure(self.p, shares=self.shares).root
            elif may_copy and _shares_plainly(base, row):
                self.root = parameter_structure(self.p, shares=False).root
                self.shares = False
            else:
                raise
        self._open()
        self.add(member, value)

    @cached_property
    def p(self) -> Structured:
        """The base problem's."""
        return self.given[0].unflatten(self.given[1].copy())

    def _takes_defaults(self, value: Structured) -> bool:
        """Whether `p` gains an attribute, which `value` has of its own and `p` from its class."""
        with suppress(BridgeError):
            for field, part in self.root.paired(value):
                if not isinstance(field, Record) or type(part) is not field.cls:
                    continue
                if new := field.defaults(attributes(part).keys() - field.children.keys()):
                    vars(dict(self.root.paired(self.p))[field]).update(new)
                    return True
        return False

    def _fitted(self, value: Structured) -> Structured:
        if not self.is_fitted:
            return value
        return self.root.rebuilt(value, lambda _, part: piecewise(part), dict(_lists(self.root)))

    def _open(self) -> None:
        """Start again, with slots for all the numbers in p."""
        structure = parameter_structure(value := self._fitted(self.p), shares=self.shares)
        new, old = ((x.size, x.root.tied, len([*x.root.within()])) for x in (structure, self.base))
        if new != old:
            earlier = [
                (member, self.reworded(*kind).unflatten(row))
                for kind, (members, rows) in self._gathered.items()
                for member, row in zip(members, chain(*rows), strict=True)
            ]
            self._begin(structure, structure.flatten(value))
            for member, value in earlier:
                self._add(member, value)

    def _add(self, member: int, value: Structured) -> None:
        value = self._fitted(value)
        parts = (part for _, part in _lists(self.base.root, value))
        lengths = tuple(map(_length, parts, self.usual))
        usual = words_in(root := self.resized(lengths)[0].root)
        own = {f: x for f, x in root.paired(value) if f in usual} if usual else {}
        words = tuple((type(x), x) if isinstance(x, WORDS) else usual[f] for f, x in own.items())
        words = () if words == (*usual.values(),) else words
        self._keep(lengths, words, [member], self.reworded(lengths, words).flatten(value)[None])

    def add_table(self, table: Table, count: int) -> bool:
        """From the array form. False if all in it are like the base problem's p."""
        self._open()
        if has_columns(table):
            matched, root = matched_columns(self.base.root, table), self.base.root
            given = {f: list(x) if _length(x, -1) >= 0 else [x] * count for f, x in matched}
            if any(isinstance(f, Setting) and (f.is_word or callable(f.value)) for f in given):
                usual = self.base.unflatten(self.row)
                for k in range(count):
                    own = {f: f.copy(x[k]) if f.tied else x[k] for f, x in given.items()}
                    self.add(k, root.rebuilt(usual, own.get, own))
            elif self.fields:
                self._add_columns(given, count)
        elif isinstance(table, list | tuple) and not isinstance(self.base.root, Numbers):
            for member, value in enumerate(table):
                self.add(member, value)
        opened = self.base is not self.given[0]
        return bool(self._gathered.keys() - (set() if opened else {(self.usual, ())}))

    def _add_columns(self, given: Mapping[Field, Table], count: int) -> None:
        own = [
            list(map(_length, given[field], [size] * count)) if field in given else [size] * count
            for field, size in zip(self.fields, self.usual, strict=True)
        ]
        groups: dict[Lengths, list[int]] = {}
        for member, lengths in enumerate(zip(*own, strict=True)):
            groups.setdefault(lengths, []).append(member)
        for lengths, members in groups.items():
            structure, row = self.resized(lengths)
            chosen = {field.path: [column[k] for k in members] for field, column in given.items()}
            self._keep(lengths, (), members, structure.rows(chosen, row, float))

    def _keep(self, lengths: Lengths, words: Words, members: list[int], rows: Array) -> None:
        known = self._gathered.setdefault((lengths, words), ([], []))
        if len(self._gathered) > MOST_VARIANTS:
            raise BridgeValueError(
                f"p comes in more than {MOST_VARIANTS:,} combinations of lengths and strings. "
                "Pad some of its lists to one length, or leave out strings that are only labels."
            )
        self.numbers += rows.size
        if self.numbers % 2**24 < rows.size and not memory.fits(2 * 8 * self.numbers):
            raise BridgeValueError(
                "A copy of p for each trajectory would not fit in memory. Solve fewer at a time."
            )
        known[0].extend(members)
        known[1].append(rows)

    def laid_out(self, usual: Array) -> tuple[Array, Structure, tuple[Variant, ...]]:
        """The padded rows, their structure and the variants. `usual` has the others' rows."""
        others = np.setdiff1d(
            np.arange(len(usual)), list(chain(*(x for x, _ in self._gathered.values())))
        )
        if self.base is not self.given[0]:
            for member in others.tolist():
                self.add(member, self.given[0].unflatten(usual[member]))
        elif others.size:
            self._keep(self.usual, (), others.tolist(), usual[others])
        padded = self.resized(tuple(np.max([x for x, _ in self._gathered], axis=0).tolist()))[0]
        at = {name: slot for slot, name in enumerate(padded.names)}
        rows, variants = np.zeros((len(usual), padded.size)), []
        for (lengths, words), (members, values) in self._gathered.items():
            structure = self.reworded(lengths, words)
            slots = np.array([at[name] for name in self.resized(lengths)[0].names], int)
            rows[np.ix_(np.array(members), slots)] = np.concatenate(values)
            # With copies of the last entry, a padded list clamps and sorts as the list itself does.
            for (field, _), length in zip(_lists(padded.root), lengths, strict=True):
                if length and field.size == _count(field):
                    last = field.start + length - 1
                    rows[members, last : field.start + field.size] = rows[members, last][:, None]
            variants.append(Variant(structure, slots, np.array(members)))
        return rows, padded, tuple(variants)


def _shares_plainly(base: Structure, row: Array) -> bool:
    """Whether it shares objects, none of which refers to others: their copies could be endless."""
    found = [x for x in sharing(base.unflatten(row), "p").values() if x]
    targets = tuple(f"{x.value}{mark}" for x in found for mark in ".[")
    return bool(found) and all(x.reach and not x.path.startswith(targets) for x in found)


def _length(part: Structured, otherwise: int) -> int:
    sized = (
        hasattr(part, "__len__")
        and getattr(part, "shape", None) != ()
        and not isinstance(part, str)
    )
    return len(part) if sized else otherwise


def padded_model(model: Model, variant: Variant, padded: Structure) -> Model:
    """A variant's Model, on padded rows."""
    slots = variant.slots.tolist()
    pairs = zip(_lists(variant.structure.root), _lists(padded.root), strict=True)
    wide = {
        nodes.span("p", own.start, own.size): nodes.span("p", full.start, full.size)
        for (own, _), (full, _) in pairs
        if own.size and full.size == _count(full)
    }

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op in ("input", "span") and node.attr[0] == "p":
            entries = [nodes.variable("p", slots[node.attr[1] + k]) for k in range(node.size)]
            return nodes.pack(entries) if node.op == "span" else entries[0]
        if node.op in ("load", "search") and node.args[0] in wide:
            found = nodes.rebuild(node, [wide[node.args[0]], args[1]])
            return nodes.lesser(found, node.args[0].size) if node.op == "search" else found
        return None

    outputs = model.rewritten(rule)
    own = slice(model.states, -1)
    for name in model.effects:
        outputs[name][own] = _padded_effect(outputs[name][own], slots, wide, padded.size)
    frozen = {slots[slot]: value for slot, value in model.frozen.items()}
    return replace(model, parameters=padded.size, frozen=frozen).extended(outputs, {})


def _padded_effect(
    values: Sequence[Node], slots: list[int], wide: Mapping[Node, Node], size: int
) -> list[Node]:
    new = nodes.variables("p", size)
    for slot, value in zip(slots, values, strict=True):
        new[slot] = value
    for own, full in wide.items():
        last, end = full.attr[1] + own.size - 1, full.attr[1] + full.size
        if new[last] is not nodes.variable("p", last):
            new[last:end] = [new[last]] * (end - last)
    return new
