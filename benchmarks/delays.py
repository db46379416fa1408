"""A sweep of the Mackey-Glass equation over its lag, on one core, beside JiTCDDE.

    pip install jitcdde && python benchmarks/delays.py

The times are at equal error, the root mean square over members and saved times. The reference is
the method of steps on SciPy's DOP853. Neither solver's compiling is counted.
"""

import time
import warnings
from contextlib import chdir
from tempfile import TemporaryDirectory

import numpy as np
from jitcdde import jitcdde, t, y
from scipy.integrate import solve_ivp
from symengine import Symbol

from bridge import de

LAGS, SAMPLE = np.linspace(10, 30, 2048), slice(None, None, 256)
TIMES = np.arange(10.0, 301.0, 10)
ERRORS = 1e-4, 1e-6, 1e-8


def rate(now, then):
    return 0.2 * then / (1 + then**10) - 0.1 * now


def reference(lag):
    pieces, u = [lambda s: 1.2], [1.2]
    for start in np.arange(0, TIMES[-1] + 1, lag):
        sol = solve_ivp(
            lambda s, u: rate(u, pieces[-1](s - lag)),
            (start, start + lag),
            u,
            "DOP853",
            dense_output=True,
            rtol=3e-14,
            atol=1e-15,
        )
        pieces.append(sol.sol)
        u = sol.y[:, -1]
    return [pieces[1 + int(s / lag)](s)[0] for s in TIMES]


def ours(tolerance):
    prob = de.DDEProblem(
        lambda u, h, p, t: rate(u, h(p, t - p)), 1.2, lambda p, t: 1.2, (0, TIMES[-1]), 17.0
    )
    ensemble = de.EnsembleProblem(prob, p=LAGS)
    options = {"reltol": tolerance, "abstol": tolerance / 100, "saveat": TIMES, "threads": 1}
    return de.solve(ensemble, **options).array[SAMPLE], len(LAGS)


def compiled_peer():
    lag = Symbol("lag")
    dde = jitcdde([rate(y(0), y(0, t - lag))], control_pars=[lag], max_delay=30, verbose=False)
    with TemporaryDirectory() as empty, chdir(empty):  # setuptools would read our pyproject.toml
        dde.compile_C()

    def member(lag, tolerance):
        dde.purge_past()
        dde.constant_past([1.2])
        dde.delays = [lag]
        dde.set_parameters(lag)
        dde.set_integration_parameters(rtol=tolerance, atol=tolerance / 100, first_step=0.01)
        dde.adjust_diff(1e-8)
        return [dde.integrate(s)[0] for s in TIMES]

    return lambda tolerance: ([member(x, tolerance) for x in LAGS[SAMPLE]], len(LAGS[SAMPLE]))


def times_at_errors(run, exact):
    """Seconds per member, interpolated between tolerances."""
    points = []
    for tolerance in 10.0 ** -np.arange(3, 13):
        seconds = []
        for _ in range(3):
            start = time.process_time()
            found, count = run(tolerance)
            seconds.append((time.process_time() - start) / count)
        points.append((np.sqrt(np.mean((found - exact) ** 2)), min(seconds)))
        if points[-1][0] < min(ERRORS):
            break
    errors, seconds = np.log(sorted(points)).T
    return np.exp(np.interp(np.log(ERRORS), errors, seconds, left=np.nan, right=np.nan))


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="jitcdde")
    exact = np.array([reference(lag) for lag in LAGS[SAMPLE]])
    own, peer = (times_at_errors(run, exact) for run in (ours, compiled_peer()))
    for error, a, b in zip(ERRORS, own, peer, strict=True):
        print(f"error {error:g}: {a * 1e6:.0f} µs, JiTCDDE {b * 1e6:.0f} µs, {b / a:.0f} times")
