"""odeint."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import integrate

from bridge.problems.callbacks import Function
from bridge.problems.keywords import MOST_STEPS
from bridge.results.solutions import Solution
from bridge.scipy import compiled
from bridge.solving.tolerances import Ceiling
from bridge.structure.arrays import Array, Structured

TOLERANCE = 1.49012e-8
SUCCESS = "Integration successful."


def odeint(
    func: Function,
    y0: ArrayLike,
    t: ArrayLike,
    args: tuple[Structured, ...] = (),
    Dfun: Function | None = None,
    col_deriv: int = 0,
    full_output: int = 0,
    ml: int | None = None,
    mu: int | None = None,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    tcrit: ArrayLike | None = None,
    h0: float = 0.0,
    hmax: float = 0.0,
    hmin: float = 0.0,
    ixpr: int = 0,
    mxstep: int = 0,
    mxhnil: int = 0,
    mxordn: int = 12,
    mxords: int = 5,
    printmessg: int = 0,
    tfirst: bool = False,
) -> Any:
    """`scipy.integrate.odeint`, compiled. Its arguments and its result are SciPy's.

    What cannot be compiled runs on SciPy itself, with one warning.

    Examples
    --------
    >>> from bridge.scipy import odeint
    >>> odeint(lambda y, t, k: -k * y, 1.0, [0, 0.5, 1], args=(2.0,)).round(2).tolist()
    [[1.0], [0.37], [0.14]]
    """
    try:
        state, times = np.array(y0, ndmin=1), np.asarray(t)
        usual = state.ndim == 1 and state.size and times.size and isinstance(args, tuple)
        if not usual or state.dtype.kind == "c" or times.dtype.kind not in "fiu":
            raise compiled.Declined
        span = float(times.item(0)), float(times.item(-1))
        times = compiled.read_times(times, span, False)
        options = rtol, atol, tcrit, h0, hmax, hmin, mxstep * len(times)
        form, bare = (tfirst, False), not full_output
        sol = compiled.solve(func, form, state, args, span, times, _settings, options, None, bare)
    except compiled.Declined as why:
        declined = why
    else:
        if printmessg:
            warnings.warn(SUCCESS, integrate.ODEintWarning, stacklevel=2)
        return (sol.u, _info(sol, times)) if full_output else sol[1]
    steps = tcrit, h0, hmax, hmin, ixpr, mxstep, mxhnil, mxordn, mxords
    full = full_output or bool(declined.reason)
    result = integrate.odeint(
        func, y0, t, args, Dfun, col_deriv, full, ml, mu, rtol, atol, *steps, printmessg, tfirst
    )
    declined.report(bool(full) and result[1]["message"] == SUCCESS)
    return result[0] if full and not full_output else result


def _settings(
    options: tuple[Structured, ...], y0: Array, span: tuple[float, float]
) -> compiled.Choice:
    rtol, atol, tcrit, h0, hmax, hmin, most = options
    return None, {
        "reltol": TOLERANCE if rtol is None else np.squeeze(rtol),
        "abstol": Ceiling(TOLERANCE) if atol is None else np.squeeze(atol),
        "tstops": tcrit,
        "dt": h0 or None,
        "dtmax": hmax or None,
        "dtmin": hmin,
        "maxiters": min(most, MOST_STEPS) or compiled.MOST_STEPS,
    }


def _info(sol: Solution, times: Array) -> dict[str, Any]:
    """What has a meaning only in LSODA is zero."""
    ends = np.append(compiled.pieces_of(sol).starts[1:], sol.t_final)
    onward = np.sign(times[-1] - times[0])
    steps = np.searchsorted(onward * ends, onward * times[1:]).clip(1, len(ends) - 1)
    evaluations = np.ceil(steps * (sol.stats.nf / (len(ends) - 1)))
    return {
        "hu": np.diff(ends)[steps - 1],
        "tcur": ends[steps],
        **{name: np.zeros(len(steps)) for name in ("tolsf", "tsw")},
        "nst": steps.astype(np.int32),
        "nfe": evaluations.astype(np.int32),
        **{name: np.zeros(len(steps), np.int32) for name in ("nje", "nqu", "mused")},
        **{"imxer": -1, "lenrw": 0, "leniw": 0, "message": SUCCESS},
    }
