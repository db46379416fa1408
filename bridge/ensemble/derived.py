"""Refusing columns, axes and derivatives that would skip what a constructor does with a field."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from types import FunctionType
from typing import Any, cast

import numpy as np

from bridge.engines.interface import Array, TracedProblem
from bridge.ensemble.constructors import arguments, assignments, renamed
from bridge.ensemble.sources import Source
from bridge.errors import BridgeValueError
from bridge.graph import nodes
from bridge.graph.adjoints import slots_read
from bridge.graph.evaluate import evaluate
from bridge.memory import remember
from bridge.structure.fields import Container, Field, Numbers, Record, Setting
from bridge.tracing import boundary, execution
from bridge.tracing.refusals import Untraceable
from bridge.tracing.watch import reach_of

Made = dict[str, list[nodes.Node]]
_conversions: dict[Hashable, list[str]] = {}


def check_derived(source: Source, read: Collection[int], untraced: Sequence[Any]) -> bool:
    """Whether other columns could be refused. The `untraced` functions get p too."""
    base, found = source.base, False
    for owner, name, origins, used in _in_use(base, read, untraced, source.words):
        found, stale = True, owner.children[name]
        paths = [y.path for x in origins for y in x.within() if source.words.get(y)]
        given, varied = source.columns
        causes = _sources(base, owner, name, origins, used - given, varied)
        if (causes or paths) and not (used and used <= given):
            origin = paths[0] if paths else base.parameters.names[min(causes)]
            raise BridgeValueError(
                f"{owner.cls.__name__} computes {stale.path} from {origin} when it is made, so "
                f"that would keep the base problem's value while {origin} varies. Give "
                f"{stale.path} too, make it a property, or make each p anew in a prob_func."
            )
    return found


def short_derivatives(
    base: TracedProblem, read: Collection[int], wanted: set[int], named: set[int]
) -> dict[int, str]:
    """The slots whose derivative would leave out what is computed from them, each with why.

    An attribute that is `named` as an input counts as independent.
    """
    return {
        slot: f"{owner.cls.__name__} computes {owner.children[name].path} from "
        f"{base.parameters.names[slot]} when it is made, so it has no whole derivative. "
        "Make that attribute a property, or name it in wrt too."
        for owner, name, origins, used in _in_use(base, read, (), {})
        if used - named and (not _counts(owner.cls) or _inputs(base.p, owner, name, sorted(used)))
        for slot in sorted(_sources(base, owner, name, origins, used - named, wanted))
    }


def _counts(cls: type) -> bool:
    """Whether its constructor may name a field only for its size, so that names prove nothing."""
    methods = (getattr(cls, x, None) for x in ("__init__", "__post_init__"))
    names = (
        x for method in methods if type(method) is FunctionType for x in method.__code__.co_names
    )
    return any(x in ("len", "shape", "size", "ndim") or x.endswith("_like") for x in names)


def _in_use(
    base: TracedProblem, read: Collection[int], untraced: Sequence[Any], given: Mapping[Field, bool]
) -> Iterator[tuple[Record, str, list[Field], set[int]]]:
    """The `_suspects` that may be read, with those of their slots. `given` is `Source.words`."""
    words = [x for x, varies in given.items() if varies]  # with models of their own
    for owner, name, origins in _suspects(base.parameters.root):
        stale = owner.children[name]
        used = set(stale.slots).intersection([*read, *base.model.frozen])
        reach = reach_of(untraced, [base.parameters.root]) if untraced else None
        named = (name in x.__code__.co_names for x in untraced if type(x) is FunctionType)
        if words or (reach.may_read(name) if reach else any(named)):
            used = set(stale.slots)
        # Whether the model calls a function or an interpolant is not known.
        if not used and type(stale) is not Setting:
            continue
        # A method of self reads each member's numbers, but a string may have chosen it.
        if getattr(stale, "route", None) and not (origins := [x for x in origins if x in words]):
            continue
        if type(stale) is Setting and stale.is_word:
            functions = [*untraced, *(x.function for x in base.parameters.traces.values())]
            reach = reach_of(functions, [base.parameters.root])
            if stale in given or (reach and not reach.may_read(name)):
                continue
        yield owner, name, origins, used


def _sources(
    base: TracedProblem,
    owner: Record,
    name: str,
    origins: list[Field],
    left: set[int],
    varied: set[int],
) -> set[int]:
    """Of the `varied` slots, those that the attribute's `left` ones are computed from."""
    causes = varied.intersection(slot for x in origins for slot in x.slots)
    traceable = causes and left and not owner.tied
    exact = _inputs(base.p, owner, name, sorted(left)) if traceable else None
    return causes if exact is None else varied.intersection(exact)


def check_converted(source: Source) -> bool:
    """Whether other columns could be refused, for being either before or after a conversion."""
    base, found = source.base, False
    for owner in base.parameters.root.within():
        if isinstance(owner, Record):
            key = owner.cls, *((name, x.size) for name, x in owner.children.items())
            if key not in _conversions:
                remember(_conversions, key, _converted(owner, base.p), 64)
            for field in map(owner.children.__getitem__, _conversions[key]):
                found = True
                if source.columns[1].intersection(field.slots):
                    raise BridgeValueError(
                        f"{owner.cls.__name__} converts {field.path} when it is made, so its "
                        "values could be meant before or after that. Make each p anew in a "
                        "prob_func, or store the converted value under another name and vary that."
                    )
    return found


def _made(owner: Record, keys: Collection[str], p: Array) -> tuple[Made, list[int]]:
    """The attributes of a new one that is given these of its own, and the slots that are frozen."""
    slots = nodes.variables("p", p.size)
    with suppress(Untraceable, Exception), execution.new_session(p) as session:
        accepted = _accepted(owner.cls)
        given = {accepted[k].name: boundary.symbolic(owner.children[k], slots) for k in keys}
        new = execution.run(lambda: owner.cls(**given), [])
        parts = {k: x for k, x in owner.children.items() if x.size}
        made = {k: boundary.result_nodes(x, getattr(new, k), "") for k, x in parts.items()}
        return made, [*session.frozen]
    return {}, []


def _accepted(cls: type) -> Mapping[str, inspect.Parameter]:
    """Its arguments, by the names that they are stored under."""
    kept = {x: k for k, x in reversed(renamed(cls).items())}
    return {kept.get(k, k): x for k, x in arguments(cls).items()}


def _converted(owner: Record, p: Array) -> list[str]:
    """The arguments that it would change a second time too, unlike those that it only bounds."""
    made = _made(owner, keys := _accepted(owner.cls).keys() & owner.children.keys(), p)[0]
    found = []
    for name in keys & made.keys():
        twice = np.stack([p, p + 1])  # A factor does not show at 0.
        for _ in range(2):
            once = twice.copy()
            twice[:, owner.children[name].slots] = evaluate(made[name], {"p": once})
        found += [name] * (not np.allclose(once, twice, rtol=1e-6, atol=0, equal_nan=True))
    return found


def _inputs(p: Array, owner: Record, name: str, used: list[int]) -> list[int] | None:
    """The slots that the constructor computes these from. None if it cannot be traced again."""
    slots, given = nodes.variables("p", p.size), _accepted(owner.cls).items()
    accepted = {k: x for k, x in given if k in owner.children or x.default is x.empty}
    new, frozen = _made(owner, accepted, p)
    # Each argument must be stored as it is given, and nothing else may be read.
    if not (accepted and new) or any(
        new.get(k, []) != [slots[slot] for slot in owner.children[k].slots] for k in accepted
    ):
        return None
    if optional := name in accepted and accepted[name].default is not inspect.Parameter.empty:
        new, frozen = _made(owner, accepted.keys() - {name}, p)
    if not new:
        return None
    roots = [new[name][slot - owner.children[name].start] for slot in used]
    if np.allclose(evaluate(roots, {"p": p}), p[used], rtol=1e-6, atol=0, equal_nan=True):
        return [*slots_read(roots, "p"), *frozen]
    return [] if optional else None


def _suspects(field: Field, *around: Field) -> Iterator[tuple[Record, str, list[Field]]]:
    """Each attribute that a constructor may compute from others, with those."""
    if isinstance(field, Record):
        parts, declared = field.children, getattr(field.cls, "__dataclass_fields__", {})
        scalars = frozenset(k for k, x in parts.items() if type(x) is Numbers and not x.shape)
        found = assignments(field.cls, scalars)
        code = getattr(getattr(field.cls, "__post_init__", None), "__code__", None)
        unseen = code and {"setattr", "__setattr__", "__dict__", "vars"} & {*code.co_names}
        for name, part in parts.items():
            late = unseen and part.size and not (name in declared and declared[name].init)
            names = found.get(name, set())
            origins = [x for k, x in parts.items() if x is not part and (late or k in names)]
            if origins and isinstance(getattr(part, "route", None), dict | None):
                yield field, name, [y for x in origins for y in _named(x, names, field, *around)]
    for child in field.children.values() if isinstance(field, Container) else ():
        yield from _suspects(child, field, *around)


def _named(field: Any, names: set[str], *around: Field) -> list[Field]:
    """The field, or the one that it refers to; of an object, the attributes that are named."""
    if isinstance(route := getattr(field, "route", None), int | tuple):
        levels, *keys = route if isinstance(route, tuple) else [route]
        field = reduce(lambda x, key: x.children[key], keys, cast(Any, around[levels - 1]))
    return [x for key, x in getattr(field, "children", {}).items() if key in names] or [field]
