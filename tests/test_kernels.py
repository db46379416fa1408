"""The kernel language and its targets: elementary functions, random bits, and the compilers."""

import re
import sys

import host_cuda
import numpy as np
import pytest
from conftest import use_device
from numpy.testing import assert_allclose, assert_array_equal
from reference import lorenz_problem, lorenz_sweep, robertson

from bridge import cuda, de
from bridge.engines.builtin import language as kl
from bridge.engines.builtin import lu
from bridge.engines.builtin.lowering import ELEMENTARY, GraphFunction
from bridge.engines.builtin.queue import Queue
from bridge.engines.builtin.randomness import philox
from bridge.engines.builtin.targets import cpu, cuda_source, slots
from bridge.engines.builtin.targets.base import Program
from bridge.engines.builtin.targets.cuda import CUDATarget
from bridge.graph import nodes
from bridge.graph.ops import OPS


def mapped(device, key, body, rows, width):
    """Run `body(row)`, which gives a vector, on each row."""

    def write():
        with kl.kernel("each_row") as function:
            queue = Queue()
            given, out = (
                kl.Buffer("rows", rows.dtype, 2),
                kl.Buffer("out", rows.dtype, 2, output=True),
            )
            going = kl.Var("going", kl.BOOL, True, uniform=True)
            with kl.loop(going.get):
                index = queue.claim()
                going.set(kl.any_lane(index < queue.count))
                with kl.when(index < queue.count):
                    out.write(body(given.read(rows.shape[1], index)), index)
        return function

    out = np.empty((len(rows), width), rows.dtype)
    real = rows.dtype if rows.dtype.kind == "f" else kl.F32
    target = cpu.CPUTarget() if device == cuda.CPU() else CUDATarget()
    target.launch(
        Program((key, rows.dtype), write, real, True, 1),
        len(rows),
        {"rows": rows, "out": out, "room": 0},
    )
    return out


def arguments(dtype):
    info, generator = np.finfo(dtype), np.random.default_rng(0)
    special = np.array(
        [0, 1, 2, 0.5, 3, np.pi, np.inf, np.nan, info.max, info.tiny, 88.7, 709.7, 1e22]
    )
    special = np.concatenate([special, -special])
    pairs = np.stack(np.meshgrid(special, special), -1).reshape(-1, 2)
    signs = generator.choice([-1, 1], (40_000, 2))
    wide = signs * 2 ** generator.uniform(info.minexp, info.maxexp - 1, signs.shape)
    middling = signs * 10 ** generator.uniform(-3, [10, 2.5], signs.shape)
    near_one = 1 + generator.normal(0, 0.3, signs.shape) * [1, 60]
    quarter_turns = np.column_stack([np.arange(40_000) * np.pi / 2, np.full(40_000, 0.1)])
    return np.concatenate([pairs, wide, middling, near_one, quarter_turns]).astype(dtype)


NUMERIC = [name for name, op in OPS.items() if op.kind == "real" and name != "select"]
EXACT = {
    "add",
    "sub",
    "mul",
    "div",
    "neg",
    "abs",
    "sqrt",
    "floor",
    "ceil",
    "trunc",
    "rint",
    "fmod",
    "copysign",
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_operation_means_what_numpy_means(device, dtype):
    rows, x = arguments(dtype), nodes.variables("x", 2)

    def body(row):
        out = kl.Local("values", row.type, len(NUMERIC))
        roots = [nodes.apply(name, *x[: OPS[name].arity]) for name in NUMERIC]
        GraphFunction("all", row.type, roots)(out, {"x": row})
        return out

    results = mapped(device, "operations", body, rows, len(NUMERIC))
    for name, found in zip(NUMERIC, results.T, strict=True):
        args = rows.T[: OPS[name].arity]
        with np.errstate(all="ignore"):
            native = name in EXACT | {"mod", "floordiv"}
            exact = OPS[name].numpy(*(args if native else args.astype(float))).astype(dtype)
            ulps = abs(found - exact) / np.spacing(np.minimum(abs(exact), np.finfo(dtype).max / 2))
        if device != cuda.CPU():  # CUDA's hypot can round up from the largest number, by one ulp
            ulps[(found == np.inf) & (exact == np.finfo(dtype).max)] = 1
        same = (found == exact) | (np.isnan(found) & np.isnan(exact))
        # Python's own gamma functions are the less exact side.
        allowed = 0 if name in EXACT | {"mod"} else 3 if device == cuda.CPU() else 6
        if sys.platform == "win32" and name in ("erf", "erfc"):
            allowed = max(allowed, 4)  # these are its C library's
        close = np.isclose(found, exact, rtol=1e4 * np.finfo(dtype).eps, atol=1e-6) & (
            "gamma" in name
        )
        wrong = ~(same | close | (ulps <= allowed))
        assert not wrong.any(), (name, rows[wrong][:3], found[wrong][:3], exact[wrong][:3])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rows", [1, 3000])
def test_functions_side_by_side_give_the_bits_that_each_does_alone(dtype, rows):
    given = np.random.default_rng(0).choice(arguments(dtype).ravel(), (rows, 8))

    def computed(values, count):
        x = nodes.variables("x", count + 1)
        roots = [
            nodes.apply(name, *x[k : k + OPS[name].arity])
            for k in range(count)
            for name in ELEMENTARY
        ]

        def body(row):
            out = kl.Local("values", row.type, len(roots))
            GraphFunction("all", row.type, roots)(out, {"x": row})
            return out

        return mapped(cuda.CPU(), ("together", count), body, values.copy(), len(roots))

    alone = [computed(given[:, k : k + 2], 1) for k in range(7)]
    assert_array_equal(computed(given, 7), np.hstack(alone))


def test_arrays_share_memory_only_while_no_loop_needs_them(device):
    def backwards(x):
        return kl.Local.of("turned", kl.F64, kl.Vector(20, lambda k: x[19 - k]))

    def body(row):
        step, total = backwards(row), kl.Local.of("total", kl.F64, row)
        with kl.repeat(0, 3):
            total.set(total + step)  # its last use in the text, but the next round reads it
            total.set(backwards(backwards(backwards(total * 2))))
        assert slots.hosts(kl.ir.builder().function)
        return total

    rows = expected = np.random.default_rng(0).normal(size=(9, 20))
    for _ in range(3):
        expected = 2 * (expected + rows[:, ::-1])[:, ::-1]
    assert_array_equal(mapped(device, "shared memory", body, rows, 20), expected)


def test_philox_gives_the_published_answers(device):
    # From the known-answer tests of Random123: counter, key, result.
    cases = [
        "0 0 0 0 0 0 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
        "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
        "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
    ]
    words = np.array([[int(x, 16) for x in case.split()] for case in cases], np.uint32).view(
        np.int32
    )

    def body(row):
        return kl.vector_of(
            *philox([row[k] for k in range(4)], [row[k].to(kl.I64) for k in (4, 5)])
        )

    assert_array_equal(mapped(device, "philox", body, words[:, :6].copy(), 4), words[:, 6:])


@pytest.mark.parametrize("n", [1, 2, 3, 4, 5])
def test_linear_solvers_are_as_accurate_as_the_matrix_allows(device, n):
    generator = np.random.default_rng(n)
    a, x = generator.normal(size=(900, n, n)), generator.normal(size=(900, n, 1))
    a[::3] += 20 * np.eye(n)  # these need no pivoting, and their neighbours do
    a[1::3, 0, 0] = 0 if n > 1 else 1
    left, _, right = np.linalg.svd(a[2::3])
    a[2::3] = left * np.geomspace(1, 1e-10, n) @ right

    def body(row):
        matrix, side = row.part(0, n * n), row.part(n * n, n)
        once = lu.solve(row.type, matrix, side, n, 1)
        solve = lu.solver(kl.Local.of("a", row.type, matrix), n)
        often = solve(kl.Local.of("b", row.type, side))
        return kl.vector_of(*(vector[k] for vector in (once, often) for k in range(n)))

    rows = np.hstack([a.reshape(900, -1), (a @ x)[..., 0]])
    found = mapped(device, ("solve", n), body, rows, 2 * n).reshape(900, 2, n)
    errors = np.linalg.norm(found - x.mT, axis=2) / np.linalg.norm(x, axis=1)
    assert (errors.T / np.linalg.cond(a)).max() <= 20 * np.finfo(float).eps


def sweep(jit):
    return de.EnsembleProblem(jit(lorenz_problem()), p=lorenz_sweep(64))


def nvrtc(source):
    """The PTX and the assembler's report, for an H100."""
    api = pytest.importorskip("cuda.bindings.nvrtc")

    def fetch(size, get):
        text = b" " * size(program)[1]
        get(program, text)
        return text.decode()

    program = api.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])[1]
    options = ["-arch=sm_90", "--ptxas-options=-v", *cuda_source.OPTIONS]
    (status,) = api.nvrtcCompileProgram(program, len(options), [x.encode() for x in options])
    log = fetch(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog)
    assert status == api.nvrtcResult.NVRTC_SUCCESS, log
    return fetch(api.nvrtcGetPTXSize, api.nvrtcGetPTX), log


@pytest.mark.parametrize("jit", [de.jit32, de.jit])
@pytest.mark.parametrize("options", [{}, {"saveat": 0.01}, {"adaptive": False, "dt": 0.01}])
def test_lorenz_stays_in_registers(jit, options):
    ptx, log = nvrtc(de.kernel_source(sweep(jit), de.Tsit5(), target="cuda", **options))
    assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}  # in each of its functions
    assert int(re.search(r"Used (\d+) registers", log)[1]) <= (96 if jit is de.jit32 else 168)
    assert (".f64" in ptx) == (jit is de.jit)


@pytest.mark.parametrize(("size", "room"), [(17, 64), (20, 99), (64, 227), (500, 227)])
def test_long_arrays_fill_the_shared_memory_that_a_card_has(monkeypatch, size, room):
    rendered, render = [], cuda_source.render
    monkeypatch.setattr(
        cuda_source, "render", lambda x: rendered.append(render(x, room=room * 1024)) or rendered[0]
    )
    prob = de.ODEProblem(lambda u, p, t: -u, np.ones(size), 1)
    log = nvrtc(
        de.kernel_source(prob, de.Tsit5(), target="cuda", adaptive=False, dt=0.1, saveat=0.5)
    )[1]
    dynamic, static = rendered[0][1], int(re.search(r"(\d+) bytes smem", log)[1])
    assert room * 1024 - (size + 2) * 1024 < dynamic + static <= room * 1024


def wavy(u, p, t):
    table = np.interp(t, [0, 1, 2], [1, 3, 2])
    found = np.linalg.solve(np.eye(20) + np.outer(u, u), np.sin(u) + table)
    return found + found[0] % 3 + np.arctan2(u[0], t)


EVENT = de.ContinuousCallback(lambda u, t, integrator: u[0] - 0.5, de.terminate_b)
VARIOUS = {
    "large": (de.ODEProblem(wavy, np.ones(20), 2), {"alg": de.Vern7()}),
    "stiff": (
        de.ODEProblem(robertson, [1, 0, 0], 1, [1, 2, 3]),
        {"alg": de.Rodas5P(), "keep": de.OverTime()},
    ),
    "events": (lorenz_problem(), {"keep": de.AtEvents(EVENT, 5), "tstops": [0.5]}),
    "noise": (de.SDEProblem(lambda u, p, t: u, lambda u, p, t: u, [1, 2], 1), {}),
}


@pytest.mark.parametrize("name", VARIOUS)
def test_nvrtc_compiles_every_kind_of_kernel(name):
    prob, options = VARIOUS[name]
    assert ".entry solve" in nvrtc(de.kernel_source(de.jit32(prob), target="cuda", **options))[0]


@pytest.mark.parametrize(
    ("machine", "instruction"),
    [
        (("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"), r"fmla\s+v\d+\.4s"),
        (("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512f"), r"vfmadd\w+ps.*zmm"),
        (("x86_64-unknown-linux-gnu", "haswell", "+avx"), r"vfmadd\w+ps.*ymm"),
        (("x86_64-unknown-linux-gnu", "nehalem", ""), r"mulps.*xmm"),
    ],
)
def test_other_processors_get_their_own_vector_code(monkeypatch, machine, instruction):
    from bridge.engines.builtin.targets import llvm_compile

    machine = llvm_compile.Machine(*machine)
    monkeypatch.setattr(llvm_compile, "host", lambda: machine)
    module, target = machine.optimised(de.kernel_source(sweep(de.jit32), saveat=0.1))
    assert len(re.findall(instruction, target.emit_assembly(module))) > 100


@pytest.mark.parametrize("jit", [de.jit32, de.jit])
def test_every_width_gives_the_same_bits(monkeypatch, jit):
    ensemble = de.EnsembleProblem(jit(lorenz_problem()), p=lorenz_sweep(150))
    results = []
    for width in (1, 2, 4, 32):  # NEON's, and twice AVX-512's
        monkeypatch.setattr(cpu, "_width", lambda program, count, width=width: width)
        results.append(de.solve(ensemble, de.EnsembleThreads(), saveat=0.1).array)
        assert_array_equal(results[-1], results[0])


def test_a_warp_refills_the_threads_that_finish_early(monkeypatch):
    use_device("cuda-on-host", monkeypatch)
    prob = de.ODEProblem(lambda u, p, t: [p * u[1], -p * u[0]], [0, 1], 1, 1.0)
    rates = np.random.default_rng(0).permutation(np.geomspace(1, 1000, 4096))
    sol = de.solve(de.EnsembleProblem(prob, p=rates), de.Tsit5(), reltol=1e-6)
    assert_allclose(sol.final[:, 0], np.sin(rates), atol=2e-3)
    # With a trajectory for each thread, a warp would wait for its longest: five times the mean.
    steps = sol.stats.naccept + sol.stats.nreject
    assert steps.sum() / 32 < host_cuda.ballots[-1] < 0.5 * steps.reshape(-1, 32).max(1).sum()


def test_a_brief_launch_does_not_start_afresh_for_ever(monkeypatch):
    for name, value in {"BRIEF": 1e9, "PATIENCE": 1, "MORE_PATIENCE": 1}.items():
        monkeypatch.setattr(cpu, name, value)
    handed, pool = [], cpu.pool
    monkeypatch.setattr(cpu, "pool", lambda: handed.append(turn) or pool())
    prob = de.ODEProblem(lambda u, p, t: p * u - u * u * u * u * u, 1.0, 1.0, 1.0)
    for turn in range(14):
        de.solve(de.EnsembleProblem(prob, p=np.linspace(1, 2, 9 + turn % 2)), threads=1)
    assert 1 < max(handed) < 12
