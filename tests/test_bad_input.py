"""Each mistake gets a BridgeError that names its cause."""

import numpy as np
import pytest
from reference import decay_problem, lorenz, lorenz_problem, lorenz_sweep

from bridge import cuda, de, memory
from bridge.engines.builtin.targets import cuda as cuda_target

VALUES = [1.0, 2.0, 3.0]


def refused(message, function, *arguments, **keywords):
    with pytest.raises(de.BridgeError, match=message) as caught:
        function(*arguments, **keywords)
    assert isinstance(caught.value, ValueError | TypeError)


@pytest.mark.parametrize(
    ("prob_func", "message"),
    [
        (lambda prob, i, repeat: None, r"sol\[0\].*got None.*return"),
        (
            lambda prob, i, repeat: de.remake(prob, u0=[1] * (3 + i // 2)),
            r"sol\[1\].*\(3,\).*\(4,\)",
        ),
        (lambda prob, i, repeat: de.remake(prob, p=[1, 2]), r"sol\[0\].*p\b.*3.*2"),
        (lambda prob, i, repeat: de.remake(prob, p=[1, "2", 3]), r"p\[1\]"),
        (lambda prob, i, repeat: de.remake(prob, f=lambda u, p, t: u), "changed f"),
        (lambda prob, i, repeat: setattr(prob, "f", print) or prob, "changed f"),
        (lambda prob, i, repeat: de.remake(prob, saveat=0.1 * i), "changed saveat"),
        (lambda prob, i, repeat: de.remake(prob, tspan=(0, np.nan)), r"sol\[0\].*tspan.*nan"),
        (lambda prob, i, repeat: de.remake(prob, u0=[VALUES[i]] * 3), r"sol\[2\].*from 1.*i - 1"),
        (lambda prob, i, repeat: de.remake(prob, params=[1, 2, 3]), "keyword 'params'"),
    ],
)
def test_prob_func(prob_func, message):
    refused(message, de.solve, de.EnsembleProblem(lorenz_problem(), prob_func), trajectories=3)


@pytest.mark.parametrize("jit", [lambda prob: prob, de.jit])
def test_a_prob_func_that_changes_what_f_reads(jit):
    settings = {"rate": 3.0}

    def prob_func(prob, i, repeat):
        settings["rate"] = float(i)
        return prob

    prob = jit(de.ODEProblem(lambda u, p, t: -settings["rate"] * u, 1.0, (0, 1)))
    refused(
        "something that f or a callback reads",
        de.solve,
        de.EnsembleProblem(prob, prob_func),
        trajectories=3,
    )


def test_a_prob_func_that_changes_what_a_callback_reads_or_the_base_problem():
    dose, p = [1.0], [1.0]

    def give(integrator):
        integrator.u += dose[0]

    def changing(values):
        def prob_func(prob, i, repeat):
            values[0] = i + 0.5
            return de.remake(prob, u0=[i])

        return de.EnsembleProblem(de.remake(decay_problem(), p=p), prob_func)

    callback = de.PresetTimeCallback([0.5], give)
    refused("a callback reads", de.solve, changing(dose), trajectories=3, callback=callback)
    refused("own p, but did not return it", de.solve, changing(p), trajectories=3)


def test_numbers_beyond_the_range_of_float32():
    def f(u, p, t):
        return -(p["hbar"] ** 2) / p["mass"] * 1e38 * u

    prob = de.ODEProblem(f, 1.0, 1, {"hbar": 1.05e-34, "mass": 9.1e-31})
    refused("beyond Float32's range.*Float64", de.jit32, prob)
    harmless = de.ODEProblem(lambda u, p, t: -u / (1 + 1e-300 * u), [1, 1e-60], 1)
    assert de.solve(de.jit32(harmless)).final == pytest.approx([np.exp(-1), 0], abs=1e-4)


def test_an_error_in_prob_func_says_which_trajectory():
    ensemble = de.EnsembleProblem(
        decay_problem(), lambda prob, i, _: de.remake(prob, p=[1 / (i - 2)])
    )
    with pytest.raises(ZeroDivisionError, match=r"sol\[1\]"):
        de.solve(ensemble, trajectories=3)


@pytest.mark.parametrize(
    ("arrays", "keywords", "message"),
    [
        ({"u0": np.ones((4, 3)), "p": np.ones((5, 3))}, {}, "u0 has 4 rows and p has 5 rows"),
        ({"p": np.ones((5, 3))}, {"trajectories": 6}, "p has 5 rows and trajectories is 6"),
        ({"p": np.ones((3, 5))}, {}, r"row per trajectory.*\(3, 5\)"),
        ({"p": np.ones((0, 3))}, {}, "at least one"),
        ({"tspan": [[0, 1], [0, np.nan]]}, {}, r"sol\[1\].*tspan"),
        ({}, {}, "needs trajectories"),
        ({}, {"trajectories": 0}, "trajectories must be.*got 0"),
        ({}, {"trajectories": 2.5}, "trajectories must be a whole number"),
    ],
)
def test_array_form(arrays, keywords, message):
    refused(message, de.solve, de.EnsembleProblem(lorenz_problem(), **arrays), **keywords)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"rtol": 1e-3}, "'rtol'.*'reltol'"),
        ({"save_at": 1}, "'save_at'.*'saveat'"),
        ({"saveat": 0}, "saveat must be a positive number; got 0"),
        ({"saveat": "0.1"}, "saveat must be"),
        ({"saveat": [0.5, 2]}, "within tspan.*got 2"),
        ({"saveat": [0.5, np.nan]}, "saveat.*nan"),
        ({"saveat": 1e-13}, r"would take [\d,.]+ TiB.*saveat"),
        ({"reltol": -1}, "reltol must be.*-1"),
        ({"abstol": [1e-3, 1e-3]}, r"abstol.*\(3,\).*\(2,\)"),
        ({"abstol": 0, "reltol": 0}, "both be 0"),
        ({"adaptive": False}, "dt="),
        ({"adaptive": "no"}, "adaptive must be True or False"),
        ({"adaptive": False, "dt": 0.5, "dtmax": 0.1}, "dtmax"),
        ({"dt": np.nan}, "dt must be"),
        ({"maxiters": 0}, "maxiters"),
        ({"save_idxs": [0, 1]}, "counts from 1"),
        ({"save_idxs": 4}, "from 1 to 3; got 4"),
        ({"trajectories": 5}, "for an EnsembleProblem"),
        ({"engine": "fortran"}, "engine must be.*fortran"),
        ({"threads": 0}, "threads"),
        ({"alg": de.Tsit5}, r"Call it: Tsit5\(\)"),
        ({"alg": "RK45"}, "alg must be a method"),
    ],
)
def test_keywords(keywords, message):
    refused(message, de.solve, lorenz_problem(), **keywords)


@pytest.mark.parametrize("tspan", [(0, np.nan), (np.inf, 0), (0, 1, 2), "01", None, (0, "1")])
def test_tspan(tspan):
    refused("tspan must be", de.ODEProblem, lorenz, VALUES, tspan, VALUES)


def test_a_span_that_cannot_be_run():
    refused("tspan must end", de.solve, decay_problem((0, np.inf)))
    refused("Float32 cannot resolve", de.solve, de.jit32(decay_problem((1.7e9, 1.7e9 + 60))))


def test_f_of_the_wrong_length():
    refused(
        r"(?s)(?=.*\(2,\))(?=.*\(3,\))", de.solve, de.ODEProblem(lambda u, p, t: u[:2], VALUES, 1)
    )


def test_an_output_too_large_is_refused_before_prob_func_runs():
    ensemble = de.EnsembleProblem(lorenz_problem(), lambda prob, i, repeat: 1 / 0)
    refused("TiB.*fewer at a time", de.solve, ensemble, trajectories=1e13)


def test_too_many_copies_of_a_large_p(monkeypatch):
    monkeypatch.setattr(memory, "budget", lambda: 2**24)
    p, values = {"rate": 1.0, "table": np.ones(5000)}, np.linspace(1, 2, 1000)
    prob = de.ODEProblem(lambda u, p, t: -p["rate"] * p["table"][7] * u, 1.0, 1, p)

    def solve(*prob_func, **arrays):
        return de.solve(de.EnsembleProblem(prob, *prob_func, **arrays), trajectories=1000)

    refused("5,001 numbers.*fewer at a time", solve, p={"table": np.ones((1000, 5000))})
    np.testing.assert_allclose(solve(p={"rate": values}).final, np.exp(-values), rtol=1e-4)
    shared = solve(lambda x, i, _: de.remake(x, u0=values[i - 1]))
    np.testing.assert_allclose(shared.final, values / np.e, rtol=1e-4)


def test_a_grid_too_large_for_all_trajectories():
    ensemble = de.EnsembleProblem(lorenz_problem(), p=lorenz_sweep(100_000))
    refused(r"2\.2 TiB \(100,000 trajectories, 1,000,001 times", de.solve, ensemble, saveat=1e-6)


@pytest.mark.parametrize(
    ("line", "folder", "limit", "held", "unlimited"),
    [
        ("0::", "", "memory.max", "anon", "max"),
        ("4:memory:", "memory/", "memory.limit_in_bytes", "total_rss", 2**63 - 4096),
    ],
)
def test_free_memory_heeds_a_batch_jobs_limit(tmp_path, line, folder, limit, held, unlimited):
    files = {
        "proc/meminfo": "MemFree: 1 kB\nMemAvailable:   8 kB\n",
        "proc/self/cgroup": f"3:cpuset:/other\n{line}/job/step\n",
        f"sys/fs/cgroup/{folder}job/step/{limit}": f"{unlimited}\n",
        f"sys/fs/cgroup/{folder}job/step/memory.stat": f"{held} 100\n",
        f"sys/fs/cgroup/{folder}job/memory.stat": f"file 4000\n{held} 700\n",
        f"sys/fs/cgroup/{folder}job/{limit}": "5000\n",
    }
    found = []
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        found.append(min(memory.free_on_linux(tmp_path)))
    assert found == [8192] * 5 + [4300]


def test_keeping_every_step_stops_at_a_budget(device, monkeypatch):
    monkeypatch.setattr(memory, "budget", lambda: 2**20)
    endless = {"adaptive": False, "dt": 1e-9}
    refused("every step.*1 MiB.*save_everystep", de.solve, decay_problem(), **endless)


def test_cuda_without_a_gpu_names_the_cpu_back_end(monkeypatch):
    monkeypatch.setattr(cuda_target, "missing", lambda: "CuPy found none")
    ensemble = de.EnsembleProblem(lorenz_problem(), p=lorenz_sweep(10_000))
    refused(r"cuda\.CPU\(\)", de.solve, ensemble, cuda.EnsembleGPUKernel(cuda.CUDABackend()))
    assert de.solve(ensemble, cuda.EnsembleGPUKernel()).device == "cpu"


def test_constructors():
    prob = lorenz_problem()
    refused("f must be a function", de.ODEProblem, VALUES, VALUES, 1)
    refused(r"\(prob, i, repeat\)", de.EnsembleProblem, prob, lambda prob: prob)
    refused("either prob_func or arrays", de.EnsembleProblem, prob, lambda a, b: a, p=[VALUES])
    refused("belongs in de.solve", de.EnsembleProblem, prob, trajectories=3)
    refused("takes no arguments", de.Tsit5, reltol=1)
    refused("takes a back end", cuda.EnsembleGPUKernel, "cuda")
    refused("takes a problem", de.jit32, de.EnsembleProblem(prob))


@pytest.mark.parametrize(
    "keywords",
    [
        {"adaptive": False, "dt": 1e-10},
        {"dtmax": 1e-10, "maxiters": np.inf},
        {"adaptive": False, "dt": 1e-10, "callback": de.PresetTimeCallback([0.5], lambda i: None)},
    ],
)
def test_steps_that_can_never_reach_the_end(keywords):
    message = r"1e\+10 steps.*2,147,483,647"
    refused(message, de.solve, decay_problem(), **keywords)
    refused(message, de.value_and_grad, lambda u, p: u[-1, 0], decay_problem(), **keywords)
    ensemble = de.EnsembleProblem(decay_problem(), tspan=[[0, 1e-9], [0, 1]])
    refused(rf"sol\[1\].*{message}", de.solve, ensemble, **keywords)


def test_tiny_steps_are_allowed_where_something_else_ends_them():
    stop = de.PresetTimeCallback([1e-8], de.terminate_b)
    options = {"adaptive": False, "dt": 1e-10, "save_everystep": False}
    assert de.solve(decay_problem(), callback=stop, **options).t_final == 1e-8
    with pytest.warns(de.SolveWarning, match="MaxIters"):
        de.solve(decay_problem(), maxiters=10, **options)


def test_a_discrete_condition_that_is_a_number():
    for condition in (lambda u, t, i: u[0] - 0.5, lambda u, t, i: t - 0.5 if t > 0.1 else 0):
        callback = de.DiscreteCallback(condition, de.terminate_b)
        refused("True or False.*ContinuousCallback", de.solve, decay_problem(), callback=callback)
    both = de.DiscreteCallback(lambda u, t, i: (t >= 0.5) * i.p[0], de.terminate_b)
    assert de.solve(decay_problem(), callback=both, tstops=[0.5]).t_final == 0.5


@pytest.mark.parametrize("reader", ["f", "effect", "times", "list", "loss"])
def test_a_gradients_prob_func_that_changes_what_a_function_reads(reader):
    values = {name: [0.5] for name in ("f", "effect", "times", "list", "loss")}

    def prob_func(prob, i, repeat):
        values[reader][0] = 0.1 * i
        return de.remake(prob, u0=i)

    def add(integrator):
        integrator.u += values["effect"][0]

    prob = de.ODEProblem(lambda u, p, t: -values["f"][0] * u, 1.0, 1)
    refused(
        "prob_func changed something",
        de.value_and_grad,
        lambda u, p: values["loss"][0] * u[-1],
        de.EnsembleProblem(prob, prob_func),
        trajectories=3,
        callback=de.PresetTimeCallback(values["list"], add),
        tstops=lambda p: values["times"],
    )


@pytest.mark.parametrize(
    ("spans", "saveat", "message"),
    [
        ([[0, 1], [0, 1]], [0.2, 0.8, 0.5], "order in which.*Sort it"),
        ([[1, 0], [1, 0]], [0.2, 0.8], "order in which"),
        ([[0, 1], [1, 0]], [0.2, 0.8], "order in which"),
        ([[0, 0.5], [0.5, 1]], [0.2, 0.8], "span different times"),
    ],
)
def test_a_loss_whose_rows_would_not_be_at_the_listed_times(spans, saveat, message):
    ensemble = de.EnsembleProblem(decay_problem(), tspan=spans, u0=[[1], [2]])
    refused(message, de.value_and_grad, lambda u, p: u[0, 0], ensemble, saveat=saveat)


def test_a_loss_at_times_that_run_backwards_with_the_span():
    prob, saveat = decay_problem((1, 0)), np.array([0.8, 0.8, 0.2])
    exact = np.exp(1 - saveat)
    value, _ = de.value_and_grad(lambda u, p: np.sum((u[:, 0] - exact) ** 2), prob, saveat=saveat)
    assert value < 1e-7


SWEPT = de.ODEProblem(lambda u, p, t: -p["used"] * u, 1.0, 1, {"used": 1.0, "spare": np.nan})


@pytest.mark.parametrize(
    "members",
    [
        {"grid": de.grid(spare=[1, 2])},
        {"grid": de.grid(used=[1], spare=[1, 2])},
        {"p": {"spare": [1, 2]}},
        {"p": {"spare": [1, 2]}, "u0": [1, 2]},
        {"prob_func": lambda prob, i, _: de.remake(prob, p=prob.p | {"spare": i})},
    ],
)
def test_a_sweep_of_what_the_model_never_reads(members):
    ensemble = de.EnsembleProblem(SWEPT, **members)
    for options in ({}, {}, {"batch_size": 1, "keep": de.AcrossTrajectories()}):
        with pytest.warns(de.SolveWarning, match=r"varies p\['spare'\], which the model never"):
            de.solve(ensemble, trajectories=2, **options)
    with pytest.warns(de.SolveWarning, match="never reads"):
        de.value_and_grad(lambda u, p: u[-1], ensemble, trajectories=2)
    de.value_and_grad(lambda u, p: u[-1] * p["spare"], ensemble, trajectories=2)


def test_labels_and_data_may_travel_in_p():
    de.solve(de.EnsembleProblem(SWEPT, p={"used": [1, 2, 1], "spare": [1, 2, 3]}))
    de.solve(de.EnsembleProblem(SWEPT, u0=[1, 2]))
    de.solve(de.EnsembleProblem(SWEPT, p={"spare": [0.1, 0.2]}), saveat=lambda p: [p["spare"]])
    with pytest.warns(de.SolveWarning, match="never reads"):
        de.solve(de.EnsembleProblem(SWEPT, de.grid(used=[1, 2], spare=[1, 2])))
    with pytest.warns(de.SolveWarning, match="all the same"):
        de.value_and_grad(lambda u, p: u[-1], de.EnsembleProblem(SWEPT), trajectories=2)


def test_a_callback_cannot_do_in_vain_what_belongs_elsewhere():
    def stops(u, t, integrator):
        if u > 1:
            de.terminate_b(integrator)
        return False

    def switches(u, t, integrator):
        integrator.p[0] = float(u < 1)
        return u - 9

    prob = de.ODEProblem(lambda u, p, t: p[0], 0.0, 5, [1.0])
    for callback, words in [
        (de.DiscreteCallback(stops, de.terminate_b), "Its effect may"),
        (de.ContinuousCallback(switches, None), "Its effect may"),
        (de.PresetTimeCallback([1.0], lambda integrator: integrator.u + 1), "not return"),
    ]:
        with pytest.raises(de.BridgeError, match=words):
            de.solve(prob, callback=callback)
    assert de.solve(prob, callback=de.PresetTimeCallback([1.0], lambda x: x)).success


def test_a_mass_matrix_is_never_dropped():
    heavy = de.ODEFunction(lambda *_: [1.0], mass_matrix=[[2.0]])
    assert de.solve(de.ODEProblem(de.ODEFunction(heavy), [0.0], 1)).final == pytest.approx([0.5])
    with pytest.raises(de.BridgeError, match="takes no mass_matrix"):
        de.SecondOrderODEProblem(heavy, [0.0], [0.0], 1)
    with pytest.raises(de.BridgeError, match="takes no mass_matrix"):
        de.jit(de.DAEProblem(heavy, [0.0], [0.0], 1))


def test_reactions_are_matched_to_their_rates_by_label():
    series = pytest.importorskip("pandas").Series
    made = series({"idle": {"b": 1}, "busy": {"a": 1}})
    jump = de.MassActionJump(series({"busy": 9.0, "idle": 0.0}), made.map(lambda _: {}), made)
    assert (jump.rates, jump.net_stoich) == ((9, 0), ((("a", 1),), (("b", 1),)))
