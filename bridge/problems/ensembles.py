"""The ensemble problem, and what its functions are handed."""

from __future__ import annotations

import inspect
from types import FunctionType
from typing import Never

from bridge import checks
from bridge.errors import BridgeTypeError, describe, suggest
from bridge.problems.callbacks import Function
from bridge.problems.grids import Grid
from bridge.problems.keywords import KEYWORDS
from bridge.problems.problems import Problem
from bridge.structure import tables


class EnsembleContext:
    """The `ctx` of `prob_func(prob, ctx)`. Both numbers count from 1."""

    __slots__ = ("repeat", "sim_id")

    def __init__(self, sim_id: int, repeat: int) -> None:
        self.sim_id, self.repeat = sim_id, repeat

    def __repr__(self) -> str:
        return f"EnsembleContext(sim_id={self.sim_id}, repeat={self.repeat})"


class OutputIndex(int):
    """The second argument of `output_func`. It serves as SciML's `i` and as its `ctx`."""

    repeat: int

    @property
    def sim_id(self) -> int:
        return int(self)


class EnsembleProblem:
    """Many solves of one problem.

    Parameters
    ----------
    prob
        The base problem. It fixes the model, the precision and the structure of `u0` and `p`.
    prob_func
        `(prob, i, repeat)` or `(prob, ctx)`, returning the problem of trajectory `i`, from 1.
    u0, p, tspan
        In place of `prob_func`: an array with a row per trajectory, or named columns.
    grid
        In place of either: `de.grid(...)`. It may also come second, or as `p` or `u0`.
    output_func
        `(sol, i)` or `(sol, ctx)`, returning `(value, rerun)`.
    reduction, u_init
        `(u, data, I)`, returning `(u, converged)`, for each batch of outputs; and the first `u`.
    safetycopy
        Has no effect: `prob_func` can never change the base problem.

    Examples
    --------
    >>> from bridge import de
    >>> prob = de.ODEProblem(lambda u, p, t: -p["rate"] * u, 1.0, (0, 1), {"rate": 1.0})
    >>> de.solve(de.EnsembleProblem(prob, p={"rate": [1, 2]})).final.round(2)
    array([0.37, 0.14])
    """

    def __init__(
        self,
        prob: Problem,
        prob_func: Function | Grid | None = None,
        *,
        u0: tables.Table = None,
        p: tables.Table = None,
        tspan: tables.Table = None,
        grid: Grid | None = None,
        output_func: Function | None = None,
        reduction: Function | None = None,
        u_init: object = None,
        safetycopy: bool = True,
        **unknown: Never,
    ) -> None:
        for name in unknown:
            hint = suggest(name, inspect.signature(EnsembleProblem).parameters)
            where = " It belongs in de.solve." if name in KEYWORDS else hint
            raise BridgeTypeError(f"EnsembleProblem does not take the keyword {name!r}.{where}")
        if not isinstance(prob, Problem):
            raise BridgeTypeError(f"prob must be a problem, like ODEProblem; got {describe(prob)}.")
        checks.flag("safetycopy", safetycopy)
        forms = {"prob_func": prob_func, "grid": grid, "u0": u0, "p": p, "tspan": tspan}
        given = {name: value for name, value in forms.items() if value is not None}
        self.grid = next((value for value in given.values() if isinstance(value, Grid)), grid)
        if not isinstance(self.grid, Grid | None):
            raise BridgeTypeError(f"grid must come from de.grid(...); got {describe(grid)}.")
        if len(given) > 1 and (self.grid or prob_func):
            raise BridgeTypeError(
                f"Give either prob_func or arrays or one grid; got {' and '.join(given)}."
            )
        self.prob, self.prob_func = prob, None if isinstance(prob_func, Grid) else prob_func
        self._arrays = {} if self.grid or prob_func is not None else given
        if self.prob_func is not None:
            takes_context(prob_func)
        _check_function(output_func, 2, "output_func must be a function of (sol, i) or (sol, ctx)")
        _check_function(reduction, 3, "reduction must be a function of (u, data, I)")
        if u_init is not None and reduction is None:
            raise BridgeTypeError("u_init is the first value of a reduction; got no reduction=.")
        self.output_func, self.reduction, self.u_init = output_func, reduction, u_init

    @property
    def arrays(self) -> dict[str, tables.Table]:
        """Those of p, u0 and tspan that were given, as they now are, with their rows matched."""
        return tables.aligned(self._arrays)

    def __repr__(self) -> str:
        varied = ["prob_func"] if self.prob_func else ["grid"] if self.grid else list(self._arrays)
        return f"EnsembleProblem({', '.join([repr(self.prob), *(f'{x}=...' for x in varied)])})"


def takes_context(prob_func: object) -> bool:
    """Whether it is `(prob, ctx)` and not `(prob, i, repeat)`."""
    expected = "prob_func must be a function of (prob, i, repeat) or of (prob, ctx)"
    if not callable(prob_func):
        raise BridgeTypeError(f"{expected}; got {describe(prob_func)}.")
    if type(prob_func) is FunctionType and not (prob_func.__defaults__ or vars(prob_func)):
        code = prob_func.__code__  # A signature takes a tenth of a small ensemble's time.
        starred = code.co_flags & inspect.CO_VARARGS
        if code.co_argcount in (2, 3) and not (code.co_kwonlyargcount or starred):
            return code.co_argcount == 2
    signature = inspect.signature(prob_func)
    counts = [count for count in (2, 3) if _accepts(signature, count)]
    if not counts:
        raise BridgeTypeError(f"{expected}; got one of {signature}.")
    if len(counts) == 1:
        return counts == [2]
    # (prob, i, repeat=1) and *args are the older form. (prob, ctx, scale=2) is the newer.
    names = list(signature.parameters)
    return len(names) > 2 and not names[2].lstrip("_").startswith("rep") and names[2] != "_"


def _check_function(function: object, count: int, expected: str) -> None:
    fits = callable(function) and _accepts(inspect.signature(function), count)
    if not (fits or function is None):
        raise BridgeTypeError(f"{expected}; got {describe(function)}.")


def _accepts(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True
