"""solve_ivp and problem."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import integrate
from scipy.optimize import OptimizeResult

from bridge.engines.interface import ACCEPTED, EVALUATIONS, REJECTED
from bridge.errors import BridgeTypeError, describe
from bridge.problems.algorithms import DP5, Algorithm, Rodas5P, Vern9
from bridge.problems.callbacks import Function, check_function
from bridge.problems.problems import ODEProblem, TimeSpan
from bridge.problems.scipy_function import SciPyFunction, named
from bridge.results.solutions import Solution
from bridge.scipy import compiled
from bridge.scipy.events import Events
from bridge.solving.tolerances import Ceiling
from bridge.structure.arrays import Array, Structured, read

# LSODA's switch between stiff and non-stiff is what the default method does.
METHODS: dict[str, Algorithm | None] = {
    **{"RK23": DP5(), "RK45": DP5(), "DOP853": Vern9()},
    **{"Radau": Rodas5P(), "BDF": Rodas5P(), "LSODA": None},
}
_NAMES = {method: name for name in METHODS for method in (name, getattr(integrate, name))}
_STEPS = {"first_step": "dt", "max_step": "dtmax", "min_step": "dtmin"}
_HINTS = {"jac", "jac_sparsity"}  # The trace has both.
_USUAL = {
    **dict.fromkeys(("t", "y", "sol", "t_events", "y_events")),
    **dict.fromkeys(("nfev", "njev", "nlu", "status"), 0),
    "message": "The solver successfully reached the end of the integration interval.",
    "success": True,
}


def solve_ivp(
    fun: Function,
    t_span: Sequence[float],
    y0: ArrayLike,
    method: str | type[integrate.OdeSolver] = "RK45",
    t_eval: ArrayLike | None = None,
    dense_output: bool = False,
    events: Function | Sequence[Function] | None = None,
    vectorized: bool = False,
    args: Sequence[Structured] | None = None,
    **options: Any,
) -> OptimizeResult:
    """`scipy.integrate.solve_ivp`, compiled. Its arguments and its result are SciPy's.

    What cannot be compiled runs on SciPy itself, with one warning.

    Examples
    --------
    >>> from bridge.scipy import solve_ivp
    >>> solve_ivp(lambda t, y, k: -k * y, (0, 1), [1.0], t_eval=[0.5, 1], args=(2.0,)).y.round(2)
    array([[0.37, 0.14]])
    """
    try:
        try:
            start, end = t_span
            span, name, state = (float(start), float(end)), _NAMES[method], np.asarray(y0)
            extra = () if args is None else tuple(args)
            t = None if t_eval is None else np.array(t_eval)
        except (TypeError, ValueError, KeyError):
            raise compiled.Declined from None
        if state.ndim != 1 or not state.size or start == end:
            raise compiled.Declined
        times = None if t is None else compiled.read_times(t, span, True)
        own = options and options | dict.fromkeys(_HINTS.intersection(options))
        form, watch = (True, vectorized), None
        if events is not None:
            step = partial(_first_step, SciPyFunction(fun, *form), extra, name, own, state, span)
            watch = Events(events, extra, step)
        settings, bare = _SETTINGS[name], not dense_output
        sol = compiled.solve(fun, form, state, extra, span, times, settings, own, watch, bare)
    except compiled.Declined as why:
        declined = why
    else:
        (steps, rows, counts), result = sol if bare else compiled.parts(sol), OptimizeResult(_USUAL)
        rows = rows.view(complex) if state.dtype.kind == "c" else rows
        result["t"], result["y"] = steps if t is None else t, rows.T
        result["nfev"] = counts[EVALUATIONS]
        if name in ("Radau", "BDF"):
            result["njev"] = result["nlu"] = counts[ACCEPTED] + counts[REJECTED]
        if dense_output:
            result["sol"] = DenseSolution(sol, len(state))
        if watch:
            result |= watch.split(steps, rows)
        return result
    given = fun, t_span, y0, method, t_eval, dense_output, events, vectorized, args
    result = integrate.solve_ivp(*given, **options)
    declined.report(result.success)
    return result


def _settings(
    name: str, options: dict[str, Any], y0: Array, span: tuple[float, float]
) -> compiled.Choice:
    # SciPy checks the options as it makes a solver, and warns of those that it has no use for.
    getattr(integrate, name)(lambda t, y: 0 * y, span[0], y0, span[1], **options)
    keywords = {ours: options.get(theirs) or None for theirs, ours in _STEPS.items()}
    keywords["dtmin"] = keywords["dtmin"] if name == "LSODA" else None
    keywords["reltol"] = np.maximum(options.get("rtol", 1e-3), 100 * np.finfo(float).eps)
    keywords["abstol"] = np.array(options["atol"], float) if "atol" in options else Ceiling(1e-6)
    return METHODS[name], keywords


_SETTINGS = {name: partial(_settings, name) for name in METHODS}


def _first_step(
    f: SciPyFunction,
    args: tuple[Structured, ...],
    name: str,
    options: dict[str, Any],
    y0: Array,
    span: tuple[float, float],
) -> tuple[float, Array]:
    given = {x: options[x] for x in options.keys() & {"rtol", "atol", "first_step", "max_step"}}
    method = getattr(integrate, name)
    solver = method(lambda t, y: np.ravel(f(y, args, t)), span[0], y0, span[1], **given)
    solver.step()
    return solver.t, solver.y


class DenseSolution(integrate.OdeSolution):
    """The method's own interpolant. As in SciPy, the first and last steps go on past the ends."""

    def __init__(self, sol: Solution, size: int) -> None:
        self._pieces, self._size = compiled.pieces_of(sol), size
        self._end, self._final = sol._run.ends(0)[2], sol.final
        vars(self._pieces).pop("request", None)  # Only numbers stay, so that it pickles.

    @cached_property
    def ts(self) -> Array:
        return np.append(self._pieces.starts[1:], self._end)

    t_min = property(lambda self: self.ts.min())
    t_max = property(lambda self: self.ts.max())
    ascending = property(lambda self: self.ts[-1] >= self.ts[0])
    n_segments = property(lambda self: len(self.ts) - 1)
    interpolants = property(lambda self: [self] * self.n_segments)

    def __call__(self, t: ArrayLike) -> Array:
        pieces, given, final = self._pieces, np.asarray(t, float), self._final
        times, edges = given.ravel(), pieces.starts[2:]
        edges, onward = (edges, times) if pieces.forward else (-edges, -times)
        piece = edges.searchsorted(onward, "right") + 1
        y = pieces.at(piece, pieces.theta(piece, times)).view(final.dtype)
        y[times == self._end] = final
        return y.T[: self._size].reshape(self._size, *given.shape)


def problem(
    fun: Function,
    t_span: TimeSpan,
    y0: ArrayLike,
    args: Sequence[Structured] | None = (),
    *,
    tfirst: bool = True,
) -> ODEProblem:
    """The `de.ODEProblem` of `fun(t, y, *args)`, or with `tfirst=False` of `fun(y, t, *args)`.

    Its `p` is the tuple `args`, whose entries also have the names that `fun` gives them.

    Examples
    --------
    >>> from bridge import de
    >>> from bridge.scipy import problem
    >>> prob = problem(lambda t, y, rate: -rate * y, (0, 1), [1.0], args=(1.0,))
    >>> de.solve(de.EnsembleProblem(prob, p={"rate": [1, 2]})).final.round(2).tolist()
    [[0.37], [0.14]]
    """
    check_function("fun", fun)
    if not np.iterable(args := () if args is None else args):
        raise BridgeTypeError(f"args must be a tuple, like ({args!r},); got {describe(args)}.")
    state = np.atleast_1d(read(y0, "y0"))
    state = state.astype(np.result_type(state, float))
    f: Any = SciPyFunction(fun, tfirst)  # mypy does not see that a NamedTuple can be called
    return ODEProblem(f, state, t_span, named(fun, tuple(args)))
