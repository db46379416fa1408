"""Typed ensembles: what reaches a kernel, and each thing that DiffEqGPU's own driver gets wrong."""

import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import decay_problem, lorenz, lorenz_problem, robertson, scipy_solution

import bridge
from bridge import cuda, de
from bridge.engines.julia import environment, jobs, runtime

pytestmark = pytest.mark.julia

KERNEL = cuda.EnsembleGPUKernel(cuda.CPU())
RATES = np.array([0.5, 1.0, 2.0])


def jl_arrays():
    if "JLArrays" not in environment.find().dependencies():
        pytest.skip("the project has no JLArrays")
    return de.seval("import JLArrays; JLArrays.JLBackend()")


@pytest.fixture(params=["CPU", "JLArrays"])
def kernel(request):
    return KERNEL if request.param == "CPU" else cuda.EnsembleGPUKernel(jl_arrays())


def mixed_lorenz():
    """Lists, integers and Float64 from prob_func, on a Float32 problem."""
    generator, draws = random.Random(0), []

    def prob_func(prob, i, repeat):
        draws.append(([generator.random(), 0, 0], [10, np.float32(28 * generator.random()), 8 / 3]))
        return de.remake(prob, u0=draws[-1][0], p=draws[-1][1])

    return de.EnsembleProblem(de.jit32(lorenz_problem()), prob_func=prob_func), draws


def launched(monkeypatch, ensemble, alg, where=KERNEL, **options):
    """The job, the generated functions and DiffEqGPU's method, as a solve hands them to Julia."""
    seen, run = [], jobs.Job.run
    with monkeypatch.context() as patch:
        patch.setattr(jobs.Job, "run", lambda *x: (seen.append(x), run(*x)))
        de.solve(ensemble, alg, where, trajectories=5, **options)
    job, outputs, *_, (_, method, _), _ = seen[0]
    return job, outputs, method


@pytest.mark.parametrize("alg", [cuda.GPUTsit5(), cuda.GPURodas5P()], ids=str)
def test_problems_are_isbits(monkeypatch, alg):
    job, outputs, method = launched(monkeypatch, mixed_lorenz()[0], alg)
    facts = de.seval("""(B, job, outputs, alg) -> let way = B.Kernel(job, outputs, alg, B.CPU())
        probs, _ = B.arguments(job, way, 1:5)
        (; f, u0, p) = probs[1]
        slope = only(Base.return_types(f, (typeof(u0), typeof(p), Float32)))
        (isbitstype(eltype(probs)), slope === B.SVector{3, Float32})
    end""")(runtime.package(), job.value, outputs, method)
    assert facts == (True, True)


def test_the_kernels_compile_to_ptx_and_an_untyped_problem_does_not(monkeypatch):
    if "CUDA" not in environment.find().dependencies():
        pytest.skip("the project has no CUDA.jl")
    ptx, ensemble = (
        de.seval((environment.PACKAGE / "test" / "ptx.jl").read_text()),
        mixed_lorenz()[0],
    )
    for compiler, alg, where in (
        (ptx.of_array, de.Tsit5(), cuda.EnsembleGPUArray(cuda.CPU())),
        (ptx.of_kernel, cuda.GPURodas5P(), KERNEL),
        (ptx.of_kernel, cuda.GPUTsit5(), KERNEL),
    ):
        job, *rest = launched(monkeypatch, ensemble, alg, where, saveat=0.01)
        text = runtime.call(compiler, job.value, *rest)
        assert ".entry" in text and ".f32" in text
    untyped = de.seval("x -> SciMLBase.ImmutableODEProblem{false}(x.f, x.u0, x.tspan, Any[x.p...])")
    with pytest.raises(de.JuliaError, match=r"InvalidIRError|GPU compilation"):
        runtime.call(ptx.of_kernel, job.value, *rest, untyped.value)


def by_the_kernel(sol):
    """Which trajectories DiffEqGPU's kernel solved. It counts no steps."""
    return (sol.stats.naccept == -1).tolist()


@pytest.mark.parametrize("way", [cuda.EnsembleGPUKernel, cuda.EnsembleGPUArray])
def test_random_lorenz_ensemble(kernel, way):
    ensemble, draws = mixed_lorenz()
    alg = cuda.GPUTsit5() if way is cuda.EnsembleGPUKernel else de.Tsit5()
    sol = de.solve(ensemble, alg, way(kernel.backend), trajectories=200, saveat=0.01, reltol=1e-5)
    if way is cuda.EnsembleGPUKernel:
        assert all(by_the_kernel(sol))
    else:
        assert len(set(sol.stats.naccept[:20])) == 1, "neighbours share their steps"
    assert (sol.engine, sol.array.shape, sol.array.dtype) == ("julia", (200, 101, 3), np.float32)
    assert sol.device == ("cpu" if kernel is KERNEL else "JLBackend")
    for k in range(0, 200, 41):
        u0, p = draws[k]
        assert_allclose(sol[k].u, scipy_solution(lorenz, u0, (0, 1), p, sol.t), atol=0.01)


def test_one_hard_member_among_many_that_share_their_steps():
    prob, rates = (
        de.ODEProblem(lambda u, p, t: [p * u[1], -p * u[0]], [1, 0], 3, 1.0),
        np.zeros(8000),
    )
    rates[77] = 20
    where, options = cuda.EnsembleGPUArray(cuda.CPU()), {"saveat": 3, "reltol": 1e-4}
    sol = de.solve(de.EnsembleProblem(prob, p=rates), de.Tsit5(), where, **options)
    alone = de.solve(de.remake(prob, p=20.0), de.Tsit5(), **options)
    assert sol.stats.naccept[0] == sol.stats.naccept[77]
    assert abs(sol.final[77, 0] - np.cos(60)) < 2 * abs(alone.final[0] - np.cos(60))


@pytest.mark.parametrize(
    "name",
    ["Tsit5", "Vern7", "Vern9", "Rosenbrock23", "Rodas4", "Rodas5P", "Kvaerno3", "Kvaerno5"],
)
def test_every_method_of_diffeqgpu(name):
    prob = de.ODEProblem(lambda u, p, t: -p * (u - np.cos(t)) - np.sin(t), 2.0, 3, 1.0)
    alg, ensemble = getattr(cuda, f"GPU{name}")(), de.EnsembleProblem(prob, p=RATES)
    for options in ({"reltol": 1e-8, "abstol": 1e-8}, {"adaptive": False, "dt": 0.007}):
        sol = de.solve(ensemble, alg, KERNEL, saveat=0.2, **options)
        assert by_the_kernel(sol) == ["Kvaerno" not in name] * 3
        assert_allclose(sol.array, np.cos(sol.t) + np.exp(-np.outer(RATES, sol.t)), atol=2e-5)
        assert_allclose(sol[1](1.234), np.cos(1.234) + np.exp(-1.234), atol=2e-5)


@pytest.mark.parametrize("name", ["Rosenbrock23", "Rodas4", "Kvaerno3"])
def test_a_larger_stiff_system_whose_first_matrix_is_singular(name):
    # With dt=1 and a rate of 4, Rodas4's matrix has a row of zeros.
    def f(u, p, t):
        return [p * u[0], -1e4 * (u[1] - u[2]), -u[2], u[1]]

    ensemble = de.EnsembleProblem(de.ODEProblem(f, [1, 1, 1, 0], 1, 1.0), p=[4.0, 1.0])
    sol = de.solve(ensemble, getattr(cuda, f"GPU{name}")(), KERNEL, dt=1, reltol=1e-7)
    assert_allclose(sol.final[0], [np.exp(4), np.exp(-1), np.exp(-1), 1 - np.exp(-1)], rtol=5e-4)


def test_a_stiff_sweep_with_a_singular_mass_matrix():
    def f(u, p, t):
        return [*robertson(u, p, t)[:2], u[0] + u[1] + u[2] - 1]

    rows = np.array([[0.04, 3e7, 1e4], [0.02, 3e7, 1e4]])
    prob = de.ODEProblem(
        de.ODEFunction(f, mass_matrix=np.diag([1, 1, 0])), [1, 0, 0.3], 1e5, rows[0]
    )
    options = {"saveat": [0, 1, 1e3, 1e5], "reltol": 1e-8, "abstol": 1e-12}
    sol = de.solve(de.EnsembleProblem(prob, p=rows), cuda.GPURodas5P(), KERNEL, **options)
    exact = scipy_solution(robertson, [1, 0, 0], (0, 1e5), rows[1], sol.t, "LSODA")
    assert_allclose(sol.array[1], exact, rtol=2e-5, atol=1e-12)
    assert all(by_the_kernel(sol))


@pytest.mark.parametrize("name", ["Rosenbrock23", "Rodas4", "Rodas5P"])
def test_saves_between_a_kernels_long_stiff_steps(name):
    prob = de.ODEProblem(lambda u, p, t: -p * (u - np.sin(t)) + np.cos(t), 0.0, 100, 1.0)
    ensemble = de.EnsembleProblem(prob, p=[1e4, 1e8])
    sol = de.solve(ensemble, getattr(cuda, f"GPU{name}")(), KERNEL, saveat=0.37, reltol=1e-3)
    assert all(by_the_kernel(sol))
    assert_allclose(sol.array, [np.sin(sol.t)] * 2, atol=4e-3)


@pytest.mark.filterwarnings("ignore:.* were solved on the CPU")
def test_a_smooth_pulse_after_a_long_calm_is_kept_from_the_kernel(kernel):
    prob = de.ODEProblem(lambda u, p, t: np.exp(-((t - p) ** 2)), 1.0, 100, 50.0)
    sol = de.solve(de.EnsembleProblem(prob, p=np.linspace(10, 90, 200)), cuda.GPUTsit5(), kernel)
    assert not any(by_the_kernel(sol))
    assert_allclose(sol.final, 1 + np.sqrt(np.pi), rtol=1e-4)


@pytest.mark.parametrize(
    "where", [de.EnsembleSerial(), de.EnsembleThreads(), cuda.EnsembleGPUArray(cuda.CPU())], ids=str
)
def test_the_other_ensemble_algorithms(where):
    ensemble = de.EnsembleProblem(
        decay_problem(), lambda prob, ctx: de.remake(prob, p=[ctx.sim_id])
    )
    for alg in (de.Tsit5(), de.BS3()):
        sol = de.solve(ensemble, alg, where, trajectories=40, reltol=1e-6, abstol=1e-9)
        assert_array_equal(sol.lengths, sol.stats.naccept + 1)
        assert_allclose(sol.final[:, 0], np.exp(-np.arange(1, 41)), atol=1e-6)


# A device refuses these requests.
on_the_cpu = pytest.mark.parametrize("kernel", ["CPU"], indirect=True)


@pytest.mark.parametrize(
    ("prob", "options", "reason"),
    [
        (decay_problem(), {"save_everystep": True}, "cannot save every step"),
        (decay_problem(), {"callback": de.PresetTimeCallback([0.5], de.terminate_b)}, "events"),
        (de.ODEProblem(lambda u, p, t: p * (t < 0.5), 1.0, 1, 1.0), {}, "at a switch"),
        (de.SDEProblem(lambda u, p, t: p, lambda u, p, t: u, 1.0, 1, 1.0), {"dt": 0.1}, "SDE"),
    ],
)
def test_a_device_refuses_with_the_reason(prob, options, reason):
    alg = cuda.GPUEM() if reason == "SDE" else cuda.GPUTsit5()
    with pytest.raises(de.BridgeError, match=f"DiffEqGPU .*{reason}"):
        de.solve(
            de.EnsembleProblem(prob, p=RATES), alg, cuda.EnsembleGPUKernel(jl_arrays()), **options
        )


def test_a_device_says_when_the_cpu_did_the_work():
    ensemble = de.EnsembleProblem(decay_problem((0, -1)), p=RATES)
    with pytest.warns(de.SolveWarning, match="3 of 3 trajectories were solved on the CPU"):
        sol = de.solve(ensemble, cuda.GPUTsit5(), cuda.EnsembleGPUKernel(jl_arrays()))
    assert_allclose(sol.final[:, 0], np.exp(RATES), rtol=1e-3)


@pytest.mark.filterwarnings("ignore:.* were solved on the CPU")
class TestWhatDiffEqGPUsDriverGetsWrong:
    @pytest.fixture
    def solve(self, kernel):
        def solve(prob=None, rows=None, **options):
            ensemble = de.EnsembleProblem(prob or decay_problem(), **(rows or {"p": RATES}))
            sol = de.solve(ensemble, cuda.GPUTsit5(), kernel, **{"reltol": 1e-8, **options})
            assert sol.engine == "julia"
            return sol

        return solve

    @staticmethod
    def check(sol, times=None, rtol=1e-5):
        if times is not None:
            assert_allclose(sol.t, times, rtol=1e-7)
        assert_allclose(sol.array[..., 0], np.exp(-RATES[:, None] * sol.t), rtol=rtol)

    def test_nan_and_blow_up(self, solve):
        prob = de.ODEProblem(lambda u, p, t: p * u**2, 1.0, 2, 1.0)
        with pytest.warns(de.SolveWarning, match="2 of 3"):
            sol = solve(prob, {"p": [np.nan, 1, -1]}, saveat=[0.5, 2])
        assert sol[0].retcode == de.ReturnCode.Unstable and not sol[1].success
        assert by_the_kernel(sol) == [False, False, True]
        assert_allclose(sol.array, [[np.nan, np.nan], [2, np.nan], [2 / 3, 1 / 3]], rtol=1e-5)

    def test_fixed_steps_end_at_the_end(self, solve):
        self.check(sol := solve(adaptive=False, dt=0.3), [0, 1], 1e-4)
        assert all(by_the_kernel(sol))
        self.check(sol := solve(de.jit32(decay_problem()), adaptive=False, dt=0.001), [0, 1])
        assert all(by_the_kernel(sol))

    @on_the_cpu
    def test_fixed_steps_that_are_all_saved(self, solve):
        sol = solve(de.jit32(decay_problem()), adaptive=False, dt=0.001, save_everystep=True)
        assert sol.t[-1] == 1
        self.check(sol, np.arange(1001, dtype=np.float32) * np.float32(0.001))

    def test_a_short_span(self, solve):
        self.check(solve(decay_problem((0, 0.01))), [0, 0.01])
        self.check(solve(decay_problem((0, 1e-20))), [0, 1e-20])

    def test_saveat(self, solve):
        self.check(solve(saveat=0.3), [0, 0.3, 0.6, 0.9, 1])
        with pytest.raises(de.BridgeError, match="within tspan"):
            solve(saveat=[0.5, 2])

    def test_spans_that_differ(self, solve):
        sol = solve(rows={"p": RATES, "tspan": [[0, 1], [0, 0.4], [0, 2]]}, saveat=0.5)
        assert sol.lengths.tolist() == [3, 2, 5]
        self.check(sol)

    def test_tstops(self, solve):
        self.check(solve(tstops=[0.37], abstol=1e-9), rtol=1e-7)

    @on_the_cpu
    def test_terminate(self, solve):
        sol = solve(callback=de.ContinuousCallback(lambda u, t, _: u[0] - 0.5, de.terminate_b))
        assert sol.retcodes.tolist() == [de.ReturnCode.Success, *[de.ReturnCode.Terminated] * 2]
        assert_allclose(sol.t_final, np.minimum(np.log(2) / RATES, 1), rtol=1e-5)

    def test_keywords_count(self, solve):
        with pytest.warns(de.SolveWarning, match="MaxIters"):
            solve(maxiters=2)
        with pytest.raises(de.BridgeError, match="rel_tol"):
            solve(rel_tol=1e-3)
        prob, rows = de.jit32(lorenz_problem()), {"u0": [[1, 0, 0], [0, 1, 0]]}
        assert_array_equal(solve(prob, rows, save_idxs=[3]).array, solve(prob, rows).array[..., 2:])

    def test_reverse_time_and_one_trajectory(self, solve):
        self.check(solve(decay_problem((0, -1)), saveat=0.5), [0, -0.5, -1])
        assert_allclose(solve(rows={"p": [2.0]}).final, [[np.exp(-2)]], rtol=1e-5)

    @on_the_cpu
    def test_every_step(self, solve):
        sol = solve(save_everystep=True)
        assert_array_equal(sol.lengths, sol.stats.naccept + 1)
        self.check(sol)

    def test_batches_run_once_and_a_reduction_can_stop(self, kernel):
        seen = []

        def prob_func(prob, i, repeat):
            seen.append(i)
            return de.remake(prob, p=[i])

        ensemble = de.EnsembleProblem(
            decay_problem(),
            prob_func,
            output_func=lambda sol, i: (sol.final[0], False),
            reduction=lambda u, data, indices: ([*u, *data], len(u) > 0),
            u_init=[],
        )
        sol = de.solve(ensemble, cuda.GPUTsit5(), kernel, trajectories=9, batch_size=2)
        assert seen == [1, 2, 3, 4]
        assert_allclose(sol.u, np.exp(-np.arange(1, 5)), rtol=1e-2)

    def test_interpolation(self, solve):
        assert_allclose(solve()[2]([0.71, 0.13])[:, 0], np.exp([-1.42, -0.26]), rtol=1e-5)

    @pytest.mark.parametrize("alg", [cuda.GPUEM(), cuda.GPUSIEA()], ids=str)
    @on_the_cpu
    def test_paths_differ(self, kernel, alg):
        prob = de.SDEProblem(lambda u, p, t: 0.5 * u, lambda u, p, t: 0.3 * u, [1.0, 1.0], 1)
        options = {"trajectories": 20_000, "dt": 0.015, "seed": 1}
        final = de.solve(de.EnsembleProblem(prob), alg, kernel, **options).final
        assert len(np.unique(final)) == final.size
        assert_allclose(final.mean(axis=0), np.exp(0.5), rtol=0.01)
        assert_allclose(np.cov(np.log(final.T)), 0.09 * np.eye(2), atol=0.004)


def test_a_changed_constant_compiles_nothing(monkeypatch):
    def solve(rate):
        prob = de.ODEProblem(lambda u, p, t: -rate * p * u, 1.0, 1, 1.0)
        return de.solve(de.EnsembleProblem(prob, p=RATES), cuda.GPUTsit5(), KERNEL).final

    solve(0.3)
    monkeypatch.setattr(runtime, "define", None)
    assert_allclose(solve(0.7), np.exp(-0.7 * RATES), rtol=1e-3)


@pytest.mark.parametrize("switches", [False, True])
def test_tables_and_special_functions(switches):
    from scipy import special

    knots, heights = np.array([0, 50, 50.5, 51, 168]), np.array([0, 0, 4, 0, 0])
    mixing = np.array([[2.0, 1], [1, 3]])

    def f(u, p, t):
        smooth = special.erf(p) + special.erfc(p / 2) + special.gamma(p) + special.gammaln(p)
        solved = np.linalg.solve(mixing * p, mixing @ np.array([p, 2 * p]))
        pulses = np.interp(t, knots, heights) + 100 * p * (70 < t < 70.01)
        return [
            pulses if switches else (np.interp(50.25, knots * p / p, heights) + p) / 168,
            smooth + solved[1],
        ]

    ensemble = de.EnsembleProblem(de.ODEProblem(f, [0, 0], 168, 1.0), p=RATES)
    sol = de.solve(ensemble, cuda.GPUTsit5(), KERNEL)
    assert by_the_kernel(sol) == [not switches] * 3
    assert_allclose(sol.final.T, [2 + RATES, [168 * f(0, p, 0)[1] for p in RATES]], rtol=1e-9)


@pytest.mark.parametrize("alg", [None, de.Tsit5(), de.Rodas5P()], ids=str)
def test_a_condition_that_is_faster_than_the_state(alg):
    def count(integrator):
        integrator.u += 1

    crossing = de.ContinuousCallback(lambda u, t, integrator: np.sin(integrator.p * t) - 0.9, count)
    prob, rates = de.ODEProblem(lambda u, p, t: 0, 0.0, (20, 0.01), 1.0), np.linspace(1, 50, 40)
    sol = de.solve(de.EnsembleProblem(prob, p=rates), alg, KERNEL, callback=crossing)
    signs = np.sin(rates[:, None] * np.linspace(0.01, 20, 100_000)) > 0.9
    # A Rosenbrock method's interpolant rounds a constant.
    assert_allclose(
        sol.final, np.diff(signs).sum(axis=1), rtol=0 if alg and alg.name == "Tsit5" else 1e-14
    )


def test_which_engine_runs(monkeypatch):
    monkeypatch.delenv("BRIDGE_ENGINE")
    ensemble = de.EnsembleProblem(decay_problem(), p=RATES)
    assert de.solve(decay_problem(), de.Tsit5()).engine == "builtin"
    assert de.solve(ensemble, de.Tsit5(), KERNEL).engine == "builtin"
    assert de.solve(ensemble, de.Tsit5(), cuda.EnsembleGPUKernel(jl_arrays())).engine == "julia"
    assert de.solve(ensemble, de.BS3()).engine == "julia"
    with pytest.raises(de.BridgeError, match=r"no kernel for BS3"):
        de.solve(ensemble, de.BS3(), cuda.EnsembleGPUKernel(jl_arrays()))


class TestParity:
    def test_random_members_are_drawn_once(self):
        ensemble, draws = mixed_lorenz()
        report = bridge.parity(ensemble, cuda.GPUTsit5(), trajectories=50, saveat=0.1)
        assert report and len(draws) == 50
        assert "julia on cpu: agrees" in str(report) and "ROCBackend(): not run" in str(report)
        assert 0 < report.differences[-1].largest < 0.1

    def test_chaos_shows(self):
        assert not bridge.parity(de.jit32(lorenz_problem(60)), cuda.GPUTsit5(), reltol=1e-5)

    @pytest.mark.parametrize("options", [{"alg": de.EM(), "dt": 0.01}, {}], ids=["EM", "default"])
    def test_sdes_by_their_moments(self, options):
        prob = de.SDEProblem(lambda u, p, t: 0.5 * u, lambda u, p, t: 0.3 * u, [1.0, 1.0], 1)
        ensemble = de.EnsembleProblem(prob)
        report = bridge.parity(ensemble, trajectories=2000, saveat=0.5, seed=1, **options)
        assert report and report.unit == "standard errors" and report.differences[-1].scaled > 0
