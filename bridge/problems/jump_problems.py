"""Jump processes, under the names of JumpProcesses.jl. What only that can take goes to it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias, Unpack, cast

import numpy as np

from bridge import checks
from bridge.errors import BridgeTypeError, BridgeValueError, describe
from bridge.julia_values import is_julia, through_julia
from bridge.problems.algorithms import Algorithm
from bridge.problems.callbacks import Function, check_function
from bridge.problems.keywords import Keywords, check_names, takes_keywords
from bridge.problems.problems import Definition, Problem, TimeSpan
from bridge.structure import tables
from bridge.structure.arrays import Structured

Key: TypeAlias = int | str  # a position from 1, or a name
Stoichiometry: TypeAlias = Mapping[Key, int] | Sequence[tuple[Key, int]]  # of one reaction
JULIAS_KEYWORDS = {
    *("rng", "dep_graph", "vartojumps_map", "jumptovars_map", "bracket_data", "vr_aggregator"),
    *("spatial_system", "hopping_constants", "param_mapper", "nocopy", "useiszero", "mark_dist"),
    *("urate", "lrate", "rateinterval", "constant_jumps", "variable_jumps", "massaction_jumps"),
}


def namesake(name: str, /, *arguments: object, **keywords: object) -> Any:
    """Julia's own."""
    try:
        return through_julia(name, *arguments, **keywords)
    except AttributeError:
        raise BridgeTypeError(
            f"This {name} needs Julia: python -m bridge install --add JumpProcesses. Without it, "
            "jumps take Python functions, a DiscreteProblem(u0, tspan, p), and none of that "
            "package's tuning keywords."
        ) from None


class Mirrored:
    """A call with a Julia value, or with what the built-in engine lacks, makes Julia's namesake."""

    __slots__ = ()

    def __new__(cls, *arguments: object, **keywords: object) -> Self:
        first = arguments[0] if arguments and issubclass(cls, DiscreteProblem) else None
        other = isinstance(first, Problem) and type(first) is not DiscreteProblem
        lacking = other or callable(first) or JULIAS_KEYWORDS & keywords.keys()
        if not (lacking or any(map(is_julia, (*arguments, *keywords.values())))):
            return super().__new__(cls)
        return cast(Self, namesake(cls.__name__, *arguments, **keywords))


@dataclass(frozen=True)
class ConstantRateJump(Mirrored):
    """At `rate(u, p, t)` times per unit of time, `affect_b(integrator)` changes `integrator.u`.

    Examples
    --------
    >>> from bridge import de
    >>> def die(integrator):
    ...     integrator.u[0] -= 1
    >>> death = de.ConstantRateJump(lambda u, p, t: p[0] * u[0], die)
    """

    rate: Function
    affect_b: Function

    def __post_init__(self) -> None:
        check_function("A jump's rate", self.rate, " rate(u, p, t)")
        check_function("A jump's affect", self.affect_b, " affect(integrator)")


class VariableRateJump(ConstantRateJump):
    """The same as a `ConstantRateJump`, whose rate may read `t` too."""


@dataclass(frozen=True)
class RegularJump(Mirrored):
    """Many jumps at once, for `SimpleTauLeaping`.

    `rate(out, u, p, t)` fills `numjumps` rates. `c(du, u, p, t, counts, mark)` fills the change
    that so many of each jump make.

    Examples
    --------
    >>> from bridge import de
    >>> def rate(out, u, p, t):
    ...     out[0] = 0.1 * u[0]
    >>> def c(du, u, p, t, counts, mark):
    ...     du[0] = -counts[0]
    >>> deaths = de.RegularJump(rate, c, 1)
    """

    rate: Function
    c: Function
    numjumps: int

    def __post_init__(self) -> None:
        check_function("A jump's rate", self.rate, " rate(out, u, p, t)")
        check_function("c", self.c, " c(du, u, p, t, counts, mark)")
        object.__setattr__(self, "numjumps", checks.whole("numjumps", self.numjumps))


class MassActionJump(Mirrored):
    """Reactions, from `(rates, reactant_stoich, net_stoich)`, or the last two and `param_idxs`.

    Each reaction has a dict, or a list of pairs, from species to counts. Species and `param_idxs`
    are names, or positions from 1. With `scale_rates`, 2A at k has the rate k A (A - 1) / 2.

    Examples
    --------
    >>> from bridge import de
    >>> sir = de.MassActionJump(
    ...     [{"S": 1, "I": 1}, {"I": 1}],
    ...     [{"S": -1, "I": 1}, {"I": -1, "R": 1}],
    ...     param_idxs=["beta", "gamma"],
    ... )
    """

    def __init__(
        self,
        *given: float | Sequence[float] | Stoichiometry | Sequence[Stoichiometry],
        param_idxs: Key | Sequence[Key] | None = None,
        scale_rates: bool = True,
    ) -> None:
        if len(given) != 2 + (param_idxs is None):
            raise BridgeTypeError(
                "MassActionJump takes (rates, reactant_stoich, net_stoich), or "
                "(reactant_stoich, net_stoich, param_idxs=...)."
            )
        constants: Any = given[0] if param_idxs is None else param_idxs
        lists: list[Any] = list(given[-2:])
        if np.isscalar(constants):
            constants, lists = [constants], [[x] for x in lists]
        parts = {"rates": constants, "reactant_stoich": lists[0], "net_stoich": lists[1]}
        constants, *lists = tables.aligned(parts).values()
        if param_idxs is None:
            constants = checks.reals(constants, "rates must be numbers; for p, use param_idxs")
            if constants.ndim != 1 or not ((constants >= 0) & (constants < np.inf)).all():
                raise BridgeValueError(f"rates must be 0 or more; got {describe(given[0])}.")
        self.rates = tuple(constants.tolist()) if param_idxs is None else None
        self.param_idxs = None if param_idxs is None else tuple(constants)
        self.reactant_stoich = _reactions("reactant_stoich", lists[0], len(constants), 0)
        self.net_stoich = _reactions("net_stoich", lists[1], len(constants), -np.inf)
        self.scale_rates = checks.flag("scale_rates", scale_rates)


def _reactions(
    name: str, given: Iterable[Stoichiometry], count: int, least: float
) -> tuple[tuple[tuple[Key, int], ...], ...]:
    try:
        listed = [list(x.items() if isinstance(x, Mapping) else x) for x in given]
        if len(listed) == count and all(n == int(n) >= least for x in listed for _, n in x):
            return tuple(tuple((key, int(n)) for key, n in x) for x in listed)
    except (TypeError, ValueError, OverflowError):
        pass
    raise BridgeValueError(
        f"{name} must have a dict from species to whole numbers{', 0 or more,' * (not least)} for "
        f"each of {count} reactions, like [{{1: 2}}, {{}}]; got {describe(given)}."
    )


Jump: TypeAlias = ConstantRateJump | MassActionJump | RegularJump


class JumpSet(Mirrored):
    """Several jumps. It is also a problem's `f`: between jumps, the state stays as it is."""

    def __init__(self, *jumps: Jump | JumpSet | Sequence[Jump]) -> None:
        self.jumps: tuple[Jump, ...] = ()
        for jump in jumps:
            if isinstance(jump, list | tuple | JumpSet):
                self.jumps += (jump if isinstance(jump, JumpSet) else JumpSet(*jump)).jumps
            elif isinstance(jump, Jump):
                self.jumps += (jump,)
            else:
                raise BridgeTypeError(
                    "Expected de.Direct() and then jumps, like de.ConstantRateJump(rate, affect); "
                    f"got {describe(jump)}."
                )

    def __call__(self, u: Structured, p: Structured, t: float) -> Structured:
        return u

    def __repr__(self) -> str:
        return f"JumpSet({', '.join(type(x).__name__ for x in self.jumps)})"


@dataclass(frozen=True)
class Direct(Mirrored):
    """Gillespie's direct method, for a `JumpProblem`."""


class PureLeaping(Direct):
    """In place of `Direct()`, for tau-leaping. Here either serves every method."""


class DiscreteProblem(Mirrored, Problem):
    """The `u0`, `tspan` and `p` of a `JumpProblem`."""

    __slots__ = ()

    @takes_keywords
    def __init__(
        self, u0: Structured, tspan: TimeSpan, p: Structured = None, **keywords: Unpack[Keywords]
    ) -> None:
        super().__init__(Definition(JumpSet(), keywords), u0, tspan, p)


class JumpProblem(DiscreteProblem):
    """A state that changes only by random jumps. `Direct()` may come before them.

    `save_positions=(False, False)` is `save_everystep=False`.

    Examples
    --------
    >>> from bridge import de
    >>> decay = de.MassActionJump(1.0, {1: 1}, {1: -1})
    >>> prob = de.JumpProblem(de.DiscreteProblem([3], (0, 100)), de.Direct(), decay)
    >>> de.solve(prob, de.SSAStepper(), seed=1).u.ravel()
    array([3., 2., 1., 0., 0.])
    """

    __slots__ = ()

    @takes_keywords
    def __init__(
        self,
        prob: DiscreteProblem,
        *jumps: Direct | Jump | JumpSet | Sequence[Jump],
        save_positions: tuple[bool, bool] | None = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        if not isinstance(prob, DiscreteProblem):
            raise BridgeTypeError(f"JumpProblem takes a DiscreteProblem; got {describe(prob)}.")
        check_names("JumpProblem", keywords, ["save_positions"])
        if save_positions is not None:
            keywords.setdefault("save_everystep", bool(np.any(save_positions)))
        f = JumpSet(*(x for x in jumps if not isinstance(x, Direct)))
        Problem.__init__(
            self, prob.definition.changed({"f": f, **keywords}), prob.u0, prob.tspan, prob.p
        )

    @property
    def prob(self) -> DiscreteProblem:
        return DiscreteProblem(self.u0, self.tspan, self.p)


class JumpAlgorithm(Mirrored, Algorithm):
    """It solves a JumpProblem."""


class SSAStepper(JumpAlgorithm):
    """Takes each jump at its exact time. It is the default for a JumpProblem."""


class SimpleTauLeaping(JumpAlgorithm):
    """In each step of `dt`, takes a Poisson number of each jump."""

    adaptive = False


class SimpleExplicitTauLeaping(JumpAlgorithm):
    """Leaps that turn over at most `epsilon` of any count, and exact jumps where counts are low.

    Examples
    --------
    >>> from bridge import de
    >>> decay = de.MassActionJump(1.0, {1: 1}, {1: -1})
    >>> prob = de.JumpProblem(de.DiscreteProblem([10**9], (0, 1)), de.PureLeaping(), decay)
    >>> (de.solve(prob, de.SimpleExplicitTauLeaping(0.001)).final / 10**9).round(2)
    array([0.37])
    """

    def __init__(self, epsilon: float = 0.05) -> None:
        self.epsilon = checks.positive("epsilon", epsilon)
