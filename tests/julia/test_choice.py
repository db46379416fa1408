"""Which engine runs, with the Julia environment present and absent. No test here starts Julia."""

import subprocess
import sys

import numpy as np
import pytest
from environments import record, write_project
from numpy.testing import assert_array_equal
from reference import decay_problem

from bridge import amdgpu, cuda, de
from bridge.engines.julia import environment, runtime

JUMP = de.ODEProblem(lambda u, p, t: 1.3 if u < 1.7 else 0.4 * u, 1.0, 2.9)
SWEEP = de.EnsembleProblem(decay_problem(), p=[0.5, 1.0, 2.0])
NOISY = de.SDEProblem(lambda u, p, t: -u, lambda u, p, t: 0.3, 1.0, 1)
HALF = de.ContinuousCallback(lambda u, t, integrator: u[0] - 0.5, de.terminate_b)

DELAYED = de.DDEProblem(lambda u, h, p, t: -h(p, t - 1), 1.0, lambda p, t: 1.0, 1)
NOTHING_OF_JULIAS = {
    "a DDE": lambda: de.solve(DELAYED, de.MethodOfSteps(de.Tsit5())),
    "no method": lambda: de.solve(decay_problem()),
    "Tsit5": lambda: de.solve(de.jit32(decay_problem()), de.Tsit5(), callback=HALF),
    "a stiff method across a jump": lambda: de.solve(JUMP, de.Rodas5P()),
    "an SDE": lambda: de.solve(NOISY, seed=1),
    "a steady state": lambda: de.solve(de.SteadyStateProblem(lambda u, p, t: 2 - u, 1.0)),
    "an ensemble": lambda: de.solve(SWEEP),
    "threads": lambda: de.solve(SWEEP, de.Tsit5(), de.EnsembleThreads()),
    "one core": lambda: de.solve(SWEEP, de.Vern7(), de.EnsembleSerial()),
    "a kernel": lambda: de.solve(SWEEP, cuda.GPUTsit5(), cuda.EnsembleGPUKernel(cuda.CPU())),
    "arrays": lambda: de.solve(SWEEP, de.Tsit5(), cuda.EnsembleGPUArray(cuda.CPU())),
}


def untraceable(u, p, t):
    return np.random.default_rng().random() - u


def on_nvidia(**keywords):
    return de.solve(SWEEP, cuda.GPUTsit5(), cuda.EnsembleGPUKernel(cuda.CUDABackend()), **keywords)


ASKS_FOR_JULIA = {
    "the keyword": lambda: de.solve(decay_problem(), engine="julia"),
    "a method": lambda: de.KenCarp4(),
    "a DAE": lambda: de.solve(de.DAEProblem(lambda du, u, p, t: du + u, [-1.0], [1.0], 1)),
    "a DDE by the keyword": lambda: de.solve(DELAYED, engine="julia"),
    "a DDE with no trace": lambda: de.solve(
        de.remake(DELAYED, h=lambda p, t: untraceable(1, p, t))
    ),
    "DelayDiffEq's options": lambda: de.MethodOfSteps(de.Tsit5(), constrained=True),
    "no trace": lambda: de.solve(de.ODEProblem(untraceable, 1.0, 1)),
    "NVIDIA": on_nvidia,
    "AMD": lambda: de.solve(SWEEP, cuda.GPUTsit5(), cuda.EnsembleGPUKernel(amdgpu.ROCBackend())),
}


class JuliaStarts(BaseException):
    pass


@pytest.fixture
def install(home, monkeypatch):
    def start():
        raise JuliaStarts

    def install(*packages):
        write_project(home / "project", packages=packages)
        record(home)
        assert environment.missing() is None
        monkeypatch.setattr(runtime, "start", start)

    return install


@pytest.mark.parametrize("name", NOTHING_OF_JULIAS)
def test_installing_changes_nothing_else(install, name):
    absent = NOTHING_OF_JULIAS[name]()
    install("CUDA", "AMDGPU")
    present = NOTHING_OF_JULIAS[name]()
    assert absent.engine == present.engine == "builtin"
    assert_array_equal(present.final, absent.final)


def test_a_plain_solve_does_not_even_look_for_julia(install):
    install("CUDA")
    code = """if True:
        import sys
        from bridge import de
        prob = de.ODEProblem(lambda u, p, t: -u, 1.0, 1)
        de.solve(prob), de.value_and_grad(lambda u, p: u[-1], prob)
        de.solve(de.EnsembleProblem(prob, u0=[1, 2]), de.Tsit5(), de.EnsembleThreads())
        assert not {"juliacall", "bridge.engines.julia.environment"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", ASKS_FOR_JULIA)
def test_julia_runs_what_asks_for_it(install, name):
    install("CUDA", "AMDGPU")
    with pytest.raises(JuliaStarts):
        ASKS_FOR_JULIA[name]()


def test_nvidia_goes_to_cuda_jl_only_once_that_was_installed(install, cuda_device):
    assert on_nvidia().engine == "builtin"
    install("AMDGPU")
    assert on_nvidia().engine == "builtin"
    install("CUDA")
    with pytest.raises(JuliaStarts):
        on_nvidia()
    assert on_nvidia(engine="builtin").engine == "builtin"


@pytest.mark.parametrize(
    "keywords", [{"callback": HALF}, {"save_everystep": True}], ids=["event", "steps"]
)
def test_what_diffeqgpu_would_get_wrong_goes_to_cupy_or_is_refused(install, cuda_device, keywords):
    install("CUDA", "AMDGPU")
    assert on_nvidia(**keywords).engine == "builtin"
    where = amdgpu.EnsembleGPUKernel(amdgpu.ROCBackend())
    with pytest.raises(de.BridgeError, match=r"DiffEqGPU (misses events|cannot save every step)"):
        de.solve(SWEEP, cuda.GPUTsit5(), where, **keywords)
