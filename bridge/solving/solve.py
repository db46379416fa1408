"""de.solve."""

from __future__ import annotations

from typing import Any, Unpack, overload

from bridge.errors import BridgeTypeError, TraceError
from bridge.julia_values import is_julia, through_julia
from bridge.problems.algorithms import EnsembleAlgorithm
from bridge.problems.ensembles import EnsembleProblem
from bridge.problems.jump_problems import DiscreteProblem
from bridge.problems.keywords import Keywords, takes_keywords
from bridge.problems.problems import Problem, TimeSpan, remake
from bridge.results.solutions import Solution
from bridge.solving.arguments import AnyProblem, Method
from bridge.solving.dispatch import asked_for
from bridge.solving.equations import call_back_instead
from bridge.solving.reuse import Call
from bridge.structure.arrays import Structured


@overload
def solve(
    prob: Problem,
    alg: Method = None,
    *,
    u0: Structured = None,
    p: Structured = None,
    tspan: TimeSpan | None = None,
    **keywords: Unpack[Keywords],
) -> Solution: ...
@overload
def solve(
    prob: AnyProblem,
    alg: Method = None,
    ensemblealg: EnsembleAlgorithm | None = None,
    **keywords: Unpack[Keywords],
) -> Any: ...
@takes_keywords
def solve(
    prob: AnyProblem,
    alg: Method = None,
    ensemblealg: EnsembleAlgorithm | None = None,
    *,
    u0: Structured = None,
    p: Structured = None,
    tspan: TimeSpan | None = None,
    **keywords: Unpack[Keywords],
) -> Any:
    """Solve a problem or an ensemble.

    Parameters
    ----------
    prob
        A problem, such as an `ODEProblem`, or an `EnsembleProblem`.
    alg
        The method, such as `de.Tsit5()`. By default it follows the problem.
    ensemblealg
        Where an ensemble runs. By default, where it is fastest.
    u0, p, tspan
        In place of a single problem's own.
    **keywords

    Returns
    -------
    Solution or EnsembleSolution
        Or what `keep`, `store`, an `output_func` or a `reduction` asks for.

    Examples
    --------
    >>> from bridge import de
    >>> prob = de.ODEProblem(lambda u, p, t: -p * u, 1.0, (0, 1), 1.0)
    >>> de.solve(prob, saveat=0.5).u.round(2)
    array([1.  , 0.61, 0.37])
    >>> de.solve(de.EnsembleProblem(prob, p=[1.0, 2.0])).final.round(2)
    array([0.37, 0.14])
    """
    if not (u0 is p is tspan is None):
        given = {k: x for k, x in {"u0": u0, "p": p, "tspan": tspan}.items() if x is not None}
        if isinstance(prob, EnsembleProblem):
            raise BridgeTypeError(f"For an ensemble, {', '.join(given)} goes to EnsembleProblem.")
        prob = remake(prob, **given)
    jumps = isinstance(prob, DiscreteProblem)
    if not (is_julia(prob) or (jumps and _for_julia(alg, keywords))):
        try:
            return Call("solve", prob, alg, ensemblealg, keywords).solve()
        except TraceError as error:
            if not jumps:
                raise
            call_back_instead(error, keywords.get("engine"))
    keywords.pop("engine", None)
    return through_julia(
        "solve", prob, *(x for x in (alg, ensemblealg) if x is not None), **keywords
    )


def _for_julia(alg: Method, keywords: Keywords) -> bool:
    if asked_for(keywords.get("engine")) == "julia":
        from bridge.engines.julia import runtime

        return not runtime.unavailable()
    return is_julia(alg) or is_julia(keywords.get("callback"))
