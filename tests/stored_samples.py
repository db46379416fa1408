"""A problem or a result of each kind. Run as a script, it stores them under the given name.

The files in stored/ are never written again: add one for each new format. So the functions and
classes here must keep their names, and `samples` may only grow.
"""

import pickle
import shutil
import sys
import tempfile
import warnings
from collections import namedtuple
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np

from bridge import cuda, de

TIGHT = {"reltol": 1e-9, "abstol": 1e-9, "engine": "builtin"}
RATES = np.array([0.5, 1.0, 1.5])
Rates = namedtuple("Rates", "rate label")
SETTINGS = {"rate": 1.0}


@dataclass
class Patient:
    rate: float
    doses: list


def decay(u, p, t):
    return -p["rate"] * u


def by_attribute(u, p, t):
    return -p.rate * u


def by_global(u, p, t):
    return -SETTINGS["rate"] * u


def chain(u, p, t):
    return {"parent": -u["parent"], "child": u["parent"]}


def spring(u, p, t):
    return de.ArrayPartition(u.x[1], -u.x[0])


def filling(u, p, t):
    return p["rate"] - u


def constrained(u, p, t):
    return [-u[0], u[1] - 2 * u[0]]


def residual(du, u, p, t):
    return [du[0] + u[0]]


def delayed(u, h, p, t):
    return -h(p, t - 1)


def history(p, t):
    return 1.0


def rotating(u, p, t):
    return 1j * u


def forced(u, p, t):
    return np.interp(t, [0, 1, 2], [0, 2, 0])


def summed(u, p, t):
    return sum(p.doses) - p.rate * u


def noise(u, p, t):
    return 0.1 * u


def half(u, t, integrator):
    return u[0] - 0.5


def late(u, t, integrator):
    return t > 5


def refill(integrator):
    integrator.u[0] = 1.0


def one_rate(prob, i, repeat):
    return de.remake(prob, p={"rate": RATES[i - 1]})


def ending(sol, i):
    return (sol.final[0], sol.retcode, sol.stats), False


def gather(u, data, indices):
    return u + data, False


def last_value(u, p):
    return u[-1, 0]


def samples():
    prob = de.ODEProblem(decay, [1.0, 2.0], (0, 2), {"rate": 1.0})
    table = de.EnsembleProblem(prob, p={"rate": RATES})
    grid = de.EnsembleProblem(prob, de.grid(rate=RATES, u0={0: [1.0, 1e-8]}))
    sde = de.SDEProblem(decay, noise, [1.0, 2.0], (0, 2), prob.p, noise=de.WienerProcess(0.0, 0.0))
    noisy = {"alg": de.EM(), "dt": 0.125, "saveat": 0.5, "seed": 3, "engine": "builtin"}
    patient = de.ODEProblem(summed, 0.0, 2, Patient(1.0, [1.0]))
    patients = [Patient(1.0, [1.0]), Patient(1.0, [1.0, 2.0, 3.0]), Patient(1.0, [2.0, 1.0])]
    refilling = de.ContinuousCallback(half, refill)
    callbacks = de.CallbackSet(
        de.ContinuousCallback(half, de.terminate_b),
        de.PresetTimeCallback([0.25], refill),
        de.DiscreteCallback(late, refill),
        de.ContinuousCallback(half, None),
    )

    def solve(prob, *how, **keywords):
        return de.solve(prob, *how, **TIGHT | keywords)

    jitted, used = de.jit(prob), solve(prob, de.Vern7())
    used(1.0), used.t, used.u
    return {
        "solution": used,
        "repeated": [solve(de.remake(jitted, p={"rate": x})) for x in RATES],
        "ensemble": solve(table, cuda.GPUTsit5(), de.EnsembleSerial(), saveat=0.5),
        "member": solve(table, saveat=0.5)[2],
        "paths": solve(table, saveat=0.5).u,
        "every step": solve(table, save_everystep=True, reltol=1e-7),
        "grid": solve(grid, saveat=0.5, abstol=None),
        "lists": solve(de.EnsembleProblem(patient, p=patients), saveat=0.5),
        "events": solve(prob, callback=refilling),
        "at events": solve(de.remake(prob, tspan=3), keep=de.AtEvents(refilling, 2)),
        "over time": solve(table, keep=de.OverTime()),
        "across": solve(table, keep=de.AcrossTrajectories(), saveat=0.5),
        "outputs": solve(de.EnsembleProblem(prob, p={"rate": RATES}, output_func=ending)),
        "reduced": solve(
            de.EnsembleProblem(prob, de.grid(rate=RATES), reduction=gather), batch_size=2
        ),
        "summary": de.EnsembleSummary(solve(table, saveat=0.5)),
        "sde": de.solve(de.EnsembleProblem(sde, de.grid(rate=RATES)), **noisy),
        "dict state": solve(de.ODEProblem(chain, {"parent": 1.0, "child": 0.0}, 2), saveat=0.5),
        "partition": solve(de.ODEProblem(spring, de.ArrayPartition([0.0], [1.0]), 2), saveat=0.5),
        "complex": solve(de.ODEProblem(rotating, [1j, 1], 2), saveat=0.5, save_idxs=2),
        "float32": de.solve(de.jit32(de.ODEProblem(forced, 0.0, 2)), engine="builtin", saveat=1),
        "namedtuple": solve(de.ODEProblem(by_attribute, 1.0, 2, Rates(1.5, "fast")), saveat=0.5),
        "steady": de.solve(de.SteadyStateProblem(filling, [0.0], {"rate": 3.0}), engine="builtin"),
        "gradient": de.value_and_grad(last_value, prob, **TIGHT),
        "problem": de.remake(prob, callback=callbacks, **TIGHT),
        "jitted": de.jit(de.ODEProblem(by_global, 1.0, 2, **TIGHT)),
        "sde problem": (sde, noisy),
        "steady problem": (de.SteadyStateProblem(filling, [0.0], {"rate": 3.0}), de.DynamicSS()),
        "mass matrix": de.ODEProblem(
            de.ODEFunction(constrained, mass_matrix=np.diag([1.0, 0])), [1.0, 2.0], 2
        ),
        "for Julia": (
            de.DAEProblem(residual, [-1.0], [1.0], 2, differential_vars=[True]),
            de.DDEProblem(delayed, 1.0, history, 2, constant_lags=[1.0]),
        ),
        "ensemble problems": (
            (table, grid, de.EnsembleProblem(prob, one_rate, output_func=ending)),
            cuda.EnsembleGPUKernel(cuda.CPU()),
        ),
    }


def study():
    """The arguments of the stored study. Its last member runs out of steps."""
    import pandas

    prob = de.ODEProblem(decay, [1.0, 2.0], (0, 2), {"rate": 1.0})
    table = pandas.DataFrame({"rate": [*RATES, 1e6]}, pandas.Index([*"abcd"], name="site"))
    return de.EnsembleProblem(prob, p=table), {"alg": de.Tsit5(), "saveat": 0.5, "maxiters": 999}


def studies():
    """What format 2 brought."""
    ensemble, keywords = study()
    wide = de.remake(ensemble.prob, p={"rate": 1.0, "table": np.arange(64.0)})
    with warnings.catch_warnings(action="ignore"), patch("bridge.results.compact.PIECE_REALS", 64):
        return {
            "retried": de.retry(de.solve(ensemble, **keywords, **TIGHT), de.Rodas5P()),
            "compact": de.solve(de.EnsembleProblem(wide, p={"rate": RATES}), **TIGHT),
        }


if __name__ == "__main__":
    import stored_samples  # so that the file names this module, and not __main__

    with open(f"{sys.argv[1]}.pickle", "xb") as file:
        pickle.dump(stored_samples.samples() | stored_samples.studies(), file)
    ensemble, keywords = stored_samples.study()
    with tempfile.TemporaryDirectory() as folder:
        de.solve(ensemble, store=f"{folder}/study", **keywords, **TIGHT)
        shutil.make_archive(f"{sys.argv[1]}.zarr", "zip", f"{folder}/study")
