import doctest
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest

from bridge import de

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from bridge.engines.builtin.targets import llvm_compile  # noqa: E402
from bridge.graph import nodes  # noqa: E402
from bridge.graph.evaluate import evaluate  # noqa: E402
from bridge.torch import odeint, odeint_adjoint  # noqa: E402
from bridge.torch.program import flat, program_of  # noqa: E402


@pytest.fixture(autouse=True)
def _double(monkeypatch):
    monkeypatch.setattr("bridge.torch.program._kernels", {})
    torch.manual_seed(0)
    torch.set_num_threads(1)  # its idle threads spin, which is slow on a busy machine
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def uncompiled(monkeypatch):
    """Small functions take the way of those that are too large to compile."""
    monkeypatch.setattr("bridge.torch.program._outlined", {})
    monkeypatch.setattr("bridge.torch.survey.MOST_COMPILED", 0)


@pytest.fixture(params=["compiled", "uncompiled"])
def either_way(request):
    if request.param == "uncompiled":
        request.getfixturevalue("uncompiled")


class Field(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.net, self.gain = nn.Sequential(*layers), 1.0

    def forward(self, t, y):
        return self.gain * self.net(y**3)


def network(width=50):
    return Field(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, 2))


def normalised():
    field = Field(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))
    field(0, torch.randn(30, 2))
    return field.eval()


def by_small_steps(func, y, times, steps=60):
    """The reference: the classical Runge-Kutta method, differentiated by autograd."""
    path = [y]
    for start, end in pairwise(times):
        h = (end - start) / steps
        for k in range(steps):
            t = start + k * h
            a = func(t, y)
            b = func(t + h / 2, y + h / 2 * a)
            c = func(t + h / 2, y + h / 2 * b)
            y = y + h / 6 * (a + 2 * b + 2 * c + func(t + h, y + h * c))
        path.append(y)
    return torch.stack(path)


def check(func, y0, inputs=None):
    times, y0 = torch.tensor([0.0, 0.2, 0.5]), y0.requires_grad_()
    inputs = [y0, *(func.parameters() if inputs is None else inputs)]
    paths = odeint(func, y0, times, rtol=1e-10, atol=1e-12), by_small_steps(func, y0, times)
    torch.testing.assert_close(*paths, rtol=1e-7, atol=1e-8)
    ours, theirs = (torch.autograd.grad(path.sin().sum(), inputs) for path in paths)
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-6)


def rows_of(func, y0):
    return program_of(func, (0.0, 1.0), y0)[0].rows


def test_a_network_on_independent_rows(device):
    func, y0 = network(), torch.randn(20, 1, 2)
    check(func, y0)
    assert rows_of(func, y0) == 20


def test_a_large_batch():
    func, y0 = network(), torch.randn(300, 2)
    check(func, y0)
    assert rows_of(func, y0) == 300


@pytest.mark.usefixtures("either_way")
def test_gradcheck_by_the_state_the_times_and_a_matrix():
    def solve(y0, t, a):
        return odeint(lambda t, y: torch.tanh(y @ a) * torch.cos(t), y0, t)

    inputs = torch.randn(3, 2), torch.tensor([0.1, 0.5, 1.0]), torch.randn(2, 2)
    assert torch.autograd.gradcheck(solve, [x.requires_grad_() for x in inputs])


@pytest.mark.parametrize("rows", [4, 70])
def test_coupled_rows(rows):
    pull = torch.zeros((), requires_grad=True)  # so that only the formula shows the coupling

    def func(t, y):
        return -y * y + pull * (y.mean(0) - y)

    check(func, torch.rand(rows, 1), [pull])
    assert rows_of(func, torch.rand(rows, 1)) == 1


def test_a_large_batch_whose_size_enters_the_formula():
    gain = torch.zeros((), requires_grad=True)
    check(lambda t, y: gain * y / len(y) - y, torch.rand(70, 1), [gain])


def test_a_function_that_keeps_changing_earns_each_kernel(monkeypatch):
    rate, loads, load = nn.Parameter(torch.rand(6, 1)), [], llvm_compile.load

    def step(ids, end=1.0):
        y = odeint(lambda t, y: -rate[ids] * y, torch.ones(len(ids), 1), torch.tensor([0, end]))
        found = [(x, *torch.autograd.grad(x.sum(), rate)) for x in (y[1], (-end * rate[ids]).exp())]
        torch.testing.assert_close(*found, rtol=1e-5, atol=1e-8)
        return type(y.grad_fn).__name__ == "_SolveBackward"

    monkeypatch.setattr("bridge.torch.program.STEPS_PER_KERNEL", 20)
    assert step([0, 1])
    monkeypatch.setattr(llvm_compile, "load", lambda *x: loads.append(x) or load(*x))
    assert [step(ids) for ids in ([2, 4], [5, 0, 3], [0, 1])] == [False, False, True] and not loads
    assert step([2, 4], end=30.0)


def test_a_search_in_time_asks_for_its_switches():
    grid, levels = torch.tensor([0.3, 0.31]), torch.tensor([0.0, 100.0, 0.0])
    call = lambda t, y: levels[torch.searchsorted(grid, t)], torch.zeros(1), torch.arange(2.0)
    with pytest.raises(de.BridgeError, match=r"searchsorted.*jump_t"):
        odeint(*call)
    assert odeint(*call, options={"jump_t": grid})[1].item() == pytest.approx(1)


def test_rows_with_data_of_their_own():
    rates = torch.rand(5, 1, requires_grad=True)
    check(lambda t, y: -rates * y, torch.rand(5, 2), [rates])


def test_batch_norm_in_both_modes():
    func = normalised()
    check(func, torch.randn(4, 2))
    assert rows_of(func, torch.randn(4, 2)) == 4
    check(func.train(), torch.randn(4, 2))


def test_training_recompiles_nothing_and_is_never_stale(monkeypatch):
    func, y0 = normalised(), torch.randn(4, 2)
    func.gain = 0.7
    check(func, y0)
    monkeypatch.setattr(llvm_compile, "load", lambda *args: pytest.fail("it compiled"))
    with torch.no_grad():
        for tensor in [*func.parameters(), func.net[1].running_mean, func.net[1].running_var]:
            tensor += 0.1
    check(func, y0)
    func.gain = 0.3
    check(func, y0)


@pytest.mark.usefixtures("either_way")
def test_several_solves_before_one_backward_pass():
    rates, t = [torch.tensor(x, requires_grad=True) for x in (1.0, 2.0, 3.0)], torch.arange(2.0)
    ends = [odeint(lambda t, y, x=x: -x * y, x.detach().repeat(3, 1), t)[1] for x in rates]
    sum(ends).sum().backward()
    for x, end in zip(rates, ends, strict=True):
        exact = x.item() * np.exp(-x.item())
        np.testing.assert_allclose([end[0, 0].item(), x.grad], [exact, -3 * exact], rtol=1e-6)


@pytest.mark.usefixtures("either_way")
def test_float32_tuples_and_reversed_time():
    def func(t, y):
        return -y[0], y[0].sum(1)

    y0 = torch.ones(3, 2, dtype=torch.float32), torch.zeros(3, dtype=torch.float32)
    a, b = odeint_adjoint(func, y0, torch.tensor([1.0, 0.0]))
    assert (a.shape, b.shape, a.dtype) == ((2, 3, 2), (2, 3), torch.float32)
    np.testing.assert_allclose([a[1, 0, 0], b[1, 2]], [np.e, 2 - 2 * np.e], rtol=1e-6)
    a, b = odeint(lambda t, y: (-y[0], y[0].sum()), (y0[0], torch.tensor(0.0)), torch.arange(2.0))
    assert b[1].item() == pytest.approx(6 - 6 / np.e)


@pytest.mark.parametrize("start", [0, 100])
def test_float32_with_kinks(start):
    func, y0 = Field(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 2)), 0.5 * torch.randn(9, 2)
    found = []
    for dtype, tolerances in ((torch.float32, {}), (torch.float64, {"rtol": 1e-10})):
        t = start + torch.tensor([0, 0.5, 1], dtype=dtype)
        y = odeint(func.to(dtype), y0.to(dtype), t, **tolerances)
        found.append(flat([y, *torch.autograd.grad(y.square().mean(), func.parameters())]))
    np.testing.assert_allclose(*found, atol=1e-5)


@pytest.mark.usefixtures("either_way")
def test_a_learned_time_in_a_python_branch():
    start = torch.tensor(0.4, requires_grad=True)
    y = odeint(lambda t, y: 1 - y if t > start else -y, torch.zeros(1), torch.tensor([0.0, 1.0]))
    y[-1].backward()
    np.testing.assert_allclose([y[-1].item(), start.grad], [1 - np.exp(-0.6), -np.exp(-0.6)], 1e-6)


@pytest.mark.parametrize(
    "keywords",
    [
        {"method": "dopri8"},
        {"method": "rk4"},
        {"method": "rk4", "options": {"step_size": 0.013}},
        {"options": {"step_t": torch.tensor([0.5]), "max_step": 0.1}, "adjoint_rtol": 1e-9},
    ],
)
@pytest.mark.usefixtures("either_way")
def test_methods_and_options(keywords):
    rate, fixed = torch.ones(2, requires_grad=True), torch.ones((), requires_grad=True)
    t = torch.linspace(0, 1, 50)
    y = odeint_adjoint(
        lambda t, y: -rate * fixed * y, torch.ones(2), t, adjoint_params=[rate], **keywords
    )
    y[-1].sum().backward()
    torch.testing.assert_close(y[:, 0], torch.exp(-t), rtol=1e-6, atol=0)
    np.testing.assert_allclose(rate.grad, -1 / np.e, rtol=1e-6)
    assert fixed.grad is None


def in_place(y):
    dy = torch.empty_like(y)
    dy[:, 0], dy[:, 1:] = y[:, 1] * 2, 3
    dy[1].mul_(y[0])
    dy[2, [0, 2]] = y[0, :2]
    return dy


def energy_slope(y):
    with torch.enable_grad():
        y = y if y.requires_grad else y.requires_grad_()
        return torch.autograd.grad(torch.tanh(y * y).sum(), y, create_graph=True)[0]


FUNCTIONS = [
    *(torch.relu, torch.sigmoid, F.softplus, F.elu, F.selu, F.celu, F.gelu, F.silu, F.mish),
    *(F.leaky_relu, F.hardtanh, F.softsign, torch.sign, torch.square, in_place, energy_slope),
    lambda y: F.gelu(y, approximate="tanh") + F.prelu(y, torch.tensor([0.3])),
    lambda y: 2 - y / 3 + 2**y - 1 / y + y.abs().rsqrt() + y % 0.3 + torch.add(y, y, alpha=2),
    lambda y: torch.where((y > 0) & ~(y >= 1), y, 0.5) + y.clamp(-0.2, 0.4) + (y < 0).double(),
    lambda y: y.masked_fill(y > 0, 2) + torch.maximum(y, y.flip(0)) + y.max() - y.amin(0),
    lambda y: y.softmax(1) + y.cumsum(0) + y.norm(dim=1, keepdim=True) + y.std(0) + y.prod(),
    lambda y: F.layer_norm(y, (3,)) + torch.linalg.cross(y, y.roll(1, 0)) + y[0] @ y[1],
    lambda y: torch.einsum("ij,kj,kl->il", y, y, y) + (y @ y[0])[:, None] * torch.arange(3),
    lambda y: torch.stack(y.unbind(1)[::-1], 1) + F.pad(y, (1, 0), value=2.0)[:, :3],
    lambda y: F.conv1d(y.T[None], y[:3, :, None].repeat(1, 1, 3), y[0], padding=2, dilation=2)[0].T,
    lambda y: F.conv2d(y[None, None], y[None, None, :3], padding=1)[0, 0],
    lambda y: y.repeat(1, 4) @ y.repeat(3, 1) + F.pad(y, (1, 1), mode="circular")[:, 2:],
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_operations(function):
    """Tracing compares the derivatives with autograd's too."""
    y = torch.randn(4, 3, requires_grad=True)
    program, inputs = program_of(lambda t, y: function(y), (0.0, 1.0), y)
    got = evaluate(program.rhs, {"u": flat([y]).reshape(program.rows, -1), "p": flat(inputs)})
    np.testing.assert_allclose(got.ravel(), flat([function(y)]), rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize(
    ("func", "keywords", "message"),
    [
        (lambda t, y: y * float(t), {}, "Python number"),
        (lambda t, y: torch.from_numpy(y.detach().numpy() * 2), {}, "out of torch"),
        (lambda t, y: F.dropout(y), {}, "random numbers"),
        (lambda t, y: y * np.random.rand(), {}, "other values"),
        (lambda t, y: y * y.detach(), {}, "detach"),
        (lambda t, y: y[y.max(0)[1]] * y.flip(0), {}, "may jump at aten."),
        (lambda t, y: y[y > 0].sum() * y, {}, "torch.where"),
        (lambda t, y: y.repeat(2), {}, "shape of y0"),
        (lambda t, y: y * y * 9, {}, r"failed for y0\[0\]"),
        (lambda t, y: y, {"method": "euler"}, "method must be"),
        (lambda t, y: y, {"options": {"stepsize": 1}}, "stepsize"),
        (lambda t, y: y, {"event_fn": min}, "event_fn"),
        (lambda t, y: y, {"t": torch.tensor([0.0, 1.0, 1.0])}, "strictly"),
        (lambda t, y: y, {"y0": torch.ones(2, dtype=torch.int64)}, "floating-point"),
    ],
)
def test_refusals(func, keywords, message):
    given = {"y0": torch.ones(2, requires_grad=True), "t": torch.arange(2.0), **keywords}
    with pytest.raises(de.BridgeError, match=message):
        odeint(func, **given)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no GPU")
def test_tensors_on_several_devices():
    func, y0, t = normalised(), torch.randn(4, 2), torch.arange(2.0)
    left_behind = torch.tensor([[-0.1, 2.0], [-2.0, -0.1]])
    expected = odeint(lambda t, y: func(t, y) @ left_behind, y0, t)
    func.cuda()
    y = odeint(lambda t, y: func(t, y) @ left_behind, y0.cuda(), t)
    y.sum().backward()
    assert y.is_cuda
    assert func.net[0].weight.grad.is_cuda
    torch.testing.assert_close(y.cpu(), expected)


def test_the_package_does_not_import_torch():
    code = "import sys; from bridge import de; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("function", [odeint, odeint_adjoint])
def test_the_example_in_the_docstring_runs(function):
    names = {"torch": torch, function.__name__: function}
    example = doctest.DocTestParser().get_doctest(function.__doc__, names, "", "", 0)
    assert doctest.DocTestRunner().run(example) == (0, len(example.examples)) != (0, 0)


@pytest.mark.parametrize(
    "function",
    [
        torch.sigmoid,
        F.silu,
        F.gelu,
        lambda x: F.softplus(x, beta=-2),
        lambda x: F.softplus(x, threshold=1),
        lambda x: torch.div(x, 0.1, rounding_mode="floor"),
        lambda x: torch.maximum(0 * x, x.sqrt()),
        lambda x: torch.clamp(x, max=x.log()),
    ],
    ids=range(8),
)
def test_values_far_out_and_nan(function):
    y = torch.tensor([[-800.0], [-40.0], [-4.0], [1.0], [2.0], [800.0]])
    program = program_of(lambda t, y: function(y), (0.0, 1.0), torch.ones(1, 1))[0]
    found = evaluate(program.rhs, {"u": y.numpy()})
    np.testing.assert_allclose(found, function(y), rtol=1e-8, atol=1e-300)


def test_limits_at_the_start_and_in_a_band():
    """The integrals of (a t)**n and of (1 - exp(-k t)) / k, from 0 to 1."""

    def func(t, y):
        (a, n, k), band = p, p[2].abs() < 1e-9
        grown = torch.where(band, t, -torch.expm1(-k * t) / torch.where(band, 1.0, k))
        return torch.exp(n * (torch.log(a) + torch.log(t))) + grown + 0 * y

    p = torch.tensor([1.0, 1.0, 0.0], requires_grad=True)
    odeint(func, torch.zeros(1), torch.tensor([0.0, 1.0]))[-1].sum().backward()
    np.testing.assert_allclose(p.grad, [1 / 2, -1 / 4, -1 / 6], rtol=1e-5)


def test_second_derivatives_are_refused():
    def end(k):
        return odeint(lambda t, y: -k * y, torch.ones(1), torch.arange(2.0))[-1].sum()

    k = torch.tensor(2.0, requires_grad=True)
    (slope,) = torch.autograd.grad(end(k), k, create_graph=True)
    assert slope.item() == pytest.approx(-np.exp(-2))
    functional = torch.autograd.functional
    for call in slope.backward, lambda: functional.hessian(end, k), lambda: functional.jvp(end, k):
        with pytest.raises(de.BridgeError, match="only first derivatives"):
            call()


@pytest.mark.parametrize("rows", [1, 20])
def test_the_gradient_of_large_weight_matrices(rows):
    torch.manual_seed(0)
    a, b = ((0.3 * torch.randn(17, 17, dtype=torch.float64)).requires_grad_() for _ in range(2))
    y0, t = torch.randn(rows, 17, dtype=torch.float64), torch.linspace(0, 1, 3, dtype=torch.float64)
    for _ in range(2):  # The second pass has other weights in the same arrays.
        ours = odeint(lambda t, y: y @ a.T @ b, y0, t, rtol=1e-9, atol=1e-11)
        exact = torch.stack([y0 @ torch.matrix_exp(time * a.T @ b) for time in t])
        found, right = (torch.autograd.grad(y.square().sum(), (a, b)) for y in (ours, exact))
        torch.testing.assert_close(found, right, rtol=1e-5, atol=1e-5)
        a.data *= 0.5


def test_a_wide_network_is_not_compiled(monkeypatch):
    monkeypatch.setattr(llvm_compile, "load", lambda *args: pytest.fail("it compiled"))
    layers = nn.Linear(2, 300), nn.Tanh(), nn.Linear(300, 300), nn.GroupNorm(3, 300), nn.SiLU()
    check(Field(*layers, nn.Linear(300, 2)), 0.5 * torch.randn(3, 2))


def test_a_large_coupled_state_is_not_compiled(monkeypatch):
    monkeypatch.setattr(llvm_compile, "load", lambda *args: pytest.fail("it compiled"))
    wave = torch.sin(torch.arange(50_000) * (2 * np.pi / 5))
    y = odeint(lambda t, y: y.roll(1) - 2 * y + y.roll(-1), wave, torch.arange(2.0))
    torch.testing.assert_close(
        y[1], wave * np.exp(2 * np.cos(2 * np.pi / 5) - 2), rtol=0, atol=1e-6
    )


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("solve", [odeint, odeint_adjoint])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_uncompiled_derivatives_of_a_state_at_rest(solve, dtype):
    y0, gain = (torch.zeros(2, dtype=dtype, requires_grad=True) for _ in range(2))
    t, turn = torch.tensor([0, 3], dtype=dtype), torch.tensor([[0, 4], [-4, 0]], dtype=dtype)
    solve(lambda t, y: y @ turn, y0, t)[1, 0].backward()
    np.testing.assert_allclose(y0.grad, [np.cos(12), -np.sin(12)], atol=1e-4)
    solve(lambda t, y: gain * torch.cos(9 * t), y0.detach(), t)[1].sum().backward()
    np.testing.assert_allclose(gain.grad, np.sin(27) / 9, atol=1e-5)


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize(
    ("drive", "area"),
    [
        (lambda t: torch.exp(-(((t - 6.3) / 0.01) ** 2)), 0.01 * np.sqrt(np.pi)),
        (lambda t: ((t > 4) & (t < 4.002)).double(), 0.002),
        (lambda t: 1.0 if 4 < t < 4.002 else 0.0, 0.002),
    ],
    ids=["bell", "mask", "branch"],
)
def test_uncompiled_steps_miss_no_pulse(drive, area):
    gain, t = torch.ones(2, requires_grad=True), torch.tensor([0.0, 10.0])
    for times, sign in (t, 1), (t.flip(0), -1):
        end = odeint(lambda t, y: gain * drive(t), torch.ones(2), times)[1]
        (slope,) = torch.autograd.grad(end.sum(), gain)
        np.testing.assert_allclose([end.detach() - 1, slope], sign * area, rtol=1e-4)


@pytest.mark.usefixtures("uncompiled")
def test_an_uncompiled_adjoint_takes_its_steps_again():
    func, y0, t = network(), torch.randn(3, 2), torch.linspace(0, 1, 4)
    losses = [solve(func, y0, t).square().sum() for solve in (odeint, *[odeint_adjoint] * 2)]
    found = [torch.autograd.grad(loss, list(func.parameters())) for loss in losses[:2]]
    torch.testing.assert_close(*found)
    func.gain = 2.0
    with pytest.raises(de.BridgeError, match="has changed"):
        losses[2].backward()


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize(
    ("func", "message"),
    [
        (lambda t, y: F.dropout(y), "eval"),
        (lambda t, y: y * float(t), "Python number"),
        (lambda t, y: torch.where(y > 2, -y, y), "may jump at aten.gt"),
        (lambda t, y: y * y * 9, "failed with"),
        (lambda t, y: y.repeat(2), "shape of y0"),
    ],
)
def test_uncompiled_refusals(monkeypatch, func, message):
    monkeypatch.setattr("bridge.torch.survey.MOST_WITH_JUMPS", 0)
    with pytest.raises(de.BridgeError, match=message):
        odeint(func, torch.ones(9, requires_grad=True), torch.arange(2.0), rtol=1e-4)


@pytest.mark.usefixtures("uncompiled")
def test_one_fast_row_among_many_uncompiled_ones():
    y0 = torch.ones(40_000, 1)
    y0[7] = 50
    y = odeint(lambda t, y: -((y - 1) ** 2), y0, torch.arange(2.0), rtol=1e-5)
    assert y[1, 7].item() == pytest.approx(1 + 49 / 50, rel=2e-4)


def test_softplus_has_no_switch():
    """Reverse mode would close in on each one, as it must on a kink."""
    rhs = program_of(lambda t, y: F.softplus(y), (0.0, 1.0), torch.ones(1, 1))[0].rhs
    assert not {"lt", "le"} & {node.op for node in nodes.ordered(rhs)}


def test_a_deep_softplus_network_has_a_gradient():
    layers = nn.Linear(2, 40), nn.Softplus(), nn.Linear(40, 40), nn.Softplus(), nn.Linear(40, 2)
    check(Field(*layers), 0.5 * torch.randn(1, 2))


def test_a_flow_with_its_divergence():
    net = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 2))

    @torch.enable_grad()
    def func(t, y):
        z = (y if y.requires_grad else y.requires_grad_())[:, :2]
        dz = net(z)
        parts = (torch.autograd.grad(dz[:, k].sum(), z, create_graph=True)[0][:, k] for k in (0, 1))
        return torch.cat([dz, -sum(parts)[:, None]], 1)

    check(func, torch.randn(3, 3), net.parameters())
    assert rows_of(func, torch.randn(3, 3)) == 3


def test_a_recurrent_cell():
    cell = nn.GRUCell(2, 2)
    check(lambda t, y: cell(torch.ones_like(y), y) - y, torch.randn(3, 2), cell.parameters())


def test_a_function_with_no_translation_is_stepped_in_torch():
    layers = nn.Linear(2, 6), nn.GroupNorm(2, 6), nn.LogSigmoid(), nn.Linear(6, 2)
    for _ in range(2):
        check(Field(*layers), 0.5 * torch.randn(3, 2))


def test_only_a_rough_gradient_across_many_kinks_is_not_compiled(monkeypatch):
    def compiled(*args):
        raise InterruptedError

    func, y0, t = Field(nn.Linear(2, 30), nn.ReLU(), nn.Linear(30, 2)), torch.rand(200, 2), [0, 0.5]
    monkeypatch.setattr("bridge.torch.program._built", compiled)
    paths = odeint(func, y0, torch.tensor(t)), by_small_steps(func, y0, t, 400)
    found = (flat(torch.autograd.grad(y.square().mean(), func.parameters())) for y in paths)
    np.testing.assert_allclose(*found, atol=1e-4)
    with pytest.raises(InterruptedError):
        odeint_adjoint(func, y0, torch.tensor(t), adjoint_rtol=1e-8)
    with pytest.raises(InterruptedError), torch.no_grad():
        odeint(func, y0, torch.tensor(t))


@pytest.mark.usefixtures("uncompiled")
def test_uncompiled_fixed_steps_call_func_no_more_than_they_must():
    times = []
    odeint(lambda t, y: times.append(t) or -y, torch.ones(2), torch.arange(4.0), method="rk4")
    assert len(times) == 3 * 4


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("solve", [odeint, odeint_adjoint])
@pytest.mark.parametrize(
    "fast", [[[-60, 0], [0, -20]], [[0, 1], [-225, 0]]], ids=["damped", "spring"]
)
def test_uncompiled_derivatives_along_fast_modes_that_the_state_lacks(solve, fast):
    matrix = torch.block_diag(-torch.eye(1), torch.tensor(fast)).requires_grad_()
    y0 = torch.eye(3)[0].requires_grad_()
    ends = solve(lambda t, y: matrix @ y, y0, torch.tensor([0.0, 1]))[1], matrix.matrix_exp() @ y0
    ours, exact = (torch.autograd.grad(x.sum(), [y0, matrix]) for x in ends)
    torch.testing.assert_close(ours, exact, rtol=1e-3, atol=1e-6)


def test_softplus_on_the_way_to_overflow():
    y0 = torch.tensor([100.0], requires_grad=True)
    odeint(lambda t, y: F.softplus(y), y0, torch.tensor([0.0, 3]))[1].backward()
    np.testing.assert_allclose(y0.grad, np.exp(3), rtol=1e-6)


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("on_time", [False, True])
def test_uncompiled_derivatives_across_a_steep_rise(on_time):
    def slope(width, dtype):
        level, y0 = torch.tensor(1.1, dtype=dtype, requires_grad=True), torch.ones(2, dtype=dtype)

        def func(t, y):
            rise = torch.tanh(((t if on_time else y[0] - 1) - level) / width)
            return torch.stack([torch.ones_like(rise), rise])

        return torch.autograd.grad(odeint(func, y0, torch.tensor([0.0, 3]))[1, 1], level)[0].item()

    assert slope(1e-7, torch.float64) == pytest.approx(-2, rel=2e-3)
    assert slope(1e-2, torch.float32) == pytest.approx(-2, rel=2e-3)
    with pytest.raises(de.BridgeError, match="too steeply"):
        slope(1e-7, torch.float32)


@pytest.mark.parametrize("solve", [odeint, odeint_adjoint])
def test_kinks_that_meet_at_rest_have_the_slope_of_both_sides(uncompiled, solve):
    def func(t, y):
        gap = y[1] - y[2]
        flux = gap.clamp(min=0) + gap.clamp(max=0)
        return torch.stack([F.relu(-y[0]) - F.relu(y[0]), -flux, flux])

    y0 = torch.tensor([0.0, 1, 1], requires_grad=True)
    y = solve(func, y0, torch.tensor([0.0, 1]))[-1]
    y[:2].sum().backward()
    assert y.tolist() == [0, 1, 1]
    fade = np.exp(-2)
    np.testing.assert_allclose(y0.grad, [np.exp(-1), (1 + fade) / 2, (1 - fade) / 2], rtol=1e-4)


def test_the_gradient_of_a_hard_contact(uncompiled):
    """The ball is in contact for pi / sqrt(k), and leaves as fast as it came."""
    k = torch.tensor(1e4, requires_grad=True)
    y0, t = torch.tensor([0.5, -1.0]), torch.tensor([0.0, 1])
    odeint(lambda t, y: torch.stack([y[1], k * F.relu(-y[0])]), y0, t)[-1, 0].backward()
    np.testing.assert_allclose(k.grad, np.pi / 2 * 1e-6, rtol=5e-3)
