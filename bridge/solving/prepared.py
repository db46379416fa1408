"""de.prepare."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, Unpack

from bridge.errors import BridgeValueError
from bridge.problems.algorithms import EnsembleAlgorithm
from bridge.problems.ensembles import EnsembleProblem
from bridge.problems.keywords import Keywords, Times, takes_keywords
from bridge.problems.problems import remake
from bridge.solving.arguments import AnyProblem, Arguments, Method, base_problem, read_arguments
from bridge.solving.solver import SolverCore
from bridge.structure import parameter_structure, state_structure, tables
from bridge.structure.arrays import Structured, is_foreign, is_on_gpu, to_numpy


@takes_keywords
def prepare(
    prob: AnyProblem,
    alg: Method = None,
    ensemblealg: EnsembleAlgorithm | None = None,
    **keywords: Unpack[Keywords],
) -> Solver:
    """Read, check, trace and compile once, for many solves with other values.

    Later changes to the problem, to the keywords' arrays or to globals have no effect on it.

    Parameters
    ----------
    prob, alg, ensemblealg
        As in `solve`.
    **keywords

    Returns
    -------
    Solver
        `solver(u0=, p=, tspan=, saveat=, seed=)` gives what `solve` would.

    Examples
    --------
    >>> from bridge import de
    >>> prob = de.ODEProblem(lambda u, p, t: -p * u, 1.0, (0, 1), 1.0)
    >>> solver = de.prepare(prob, de.Tsit5(), reltol=1e-6)
    >>> print(f"{solver(p=2.0, tspan=(0, 3)).final:.4f}")
    0.0025
    """
    return Solver(prob, read_arguments("prepare", prob, alg, ensemblealg, keywords))


def _copied(table: tables.Table) -> tables.Table:
    if isinstance(table, Mapping):
        return {label: _copied(column) for label, column in table.items()}
    if is_on_gpu(table):
        return table.detach().clone() if hasattr(table, "detach") else table.copy()
    return to_numpy(table).copy() if is_foreign(table) else copy.deepcopy(table)


def _remade(
    prob: AnyProblem, values: Mapping[str, Structured], arrays: Mapping[str, tables.Table]
) -> AnyProblem:
    base = remake(base_problem(prob), **values)
    if not isinstance(prob, EnsembleProblem):
        return base
    parts = ("prob_func", "grid", "output_func", "reduction", "u_init")
    return EnsembleProblem(base, **{name: getattr(prob, name) for name in parts}, **arrays)


class Solver:
    """What `prepare` gives: a problem that has been read, checked, traced and compiled.

    Examples
    --------
    >>> from bridge import de
    >>> solver = de.prepare(de.ODEProblem(lambda u, p, t: -p * u, 1.0, (0, 1), 1.0))
    >>> [f"{solver(p=rate).final:.2f}" for rate in (1.0, 2.0)]
    ['0.37', '0.14']
    """

    def __init__(self, prob: AnyProblem, arguments: Arguments) -> None:
        base = base_problem(prob)
        u0, p = state_structure(base.u0).copy(base.u0), parameter_structure(base.p).copy(base.p)
        arrays = prob.arrays if isinstance(prob, EnsembleProblem) else {}
        self._arrays = {name: _copied(table) for name, table in arrays.items()}
        self._prob = _remade(prob, {"u0": u0, "p": p}, self._arrays)
        self._core = core = SolverCore(base_problem(self._prob), arguments, pinned=True)
        self._workspaces, self._settings_hold = core.alike, core.settings_hold
        core.compile(self._prob)

    def __call__(
        self,
        *,
        u0: Structured = None,
        p: Structured = None,
        tspan: float | tuple[float, float] | tables.Table = None,
        saveat: float | Times | None = None,
        seed: int | None = None,
    ) -> Any:
        """Solve, with these in place of what was prepared. Any thread may call.

        `u0` and `p` keep their structure and their precision. Of an ensemble, each of `u0`, `p`
        and `tspan` replaces the array of that name if it has one, and else the base problem's.
        """
        if self._settings_hold is not None and p is not None and not self._settings_hold():
            raise BridgeValueError(
                "An object inside p, such as a table, has changed since it was compiled into the "
                "model. Prepare the solver again."
            )
        try:
            workspace = self._workspaces.pop()  # `repeat`, without the cost of its call
        except IndexError:
            pass
        else:
            if (sol := workspace.solve(u0, p, tspan, saveat, seed)) is not None:
                return sol
        given = {k: x for k, x in {"u0": u0, "p": p, "tspan": tspan}.items() if x is not None}
        arrays = tables.aligned({k: given.pop(k, rows) for k, rows in self._arrays.items()})
        if arrays:
            sol = self._core.repeat(given.get("u0"), given.get("p"), tspan, saveat, seed, arrays)
            if sol is not None:
                return sol
        return self._core.solve(_remade(self._prob, given, arrays), saveat, seed)

    def __reduce__(self) -> tuple[object, ...]:
        return Solver, (self._prob, self._core.arguments)

    def __repr__(self) -> str:
        return f"Solver({self._prob!r}, {self._core.arguments.algorithm or 'the default method'})"
