"""bridge.scipy, against closed forms and against SciPy."""

import inspect
import logging
import pickle
import warnings
from collections import deque
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate
from scipy.spatial.transform import Rotation

from bridge import de
from bridge.scipy import compiled, odeint, problem, solve_ivp

TIGHT = {"rtol": 1e-9, "atol": 1e-11}
RATE = 1.0


def spring(t, y, omega):
    return [y[1], -(omega**2) * y[0]]


def decay(y, t, rate):
    return -rate * y


def event(function, **attributes):
    vars(function).update(attributes)
    return function


@pytest.mark.parametrize("ours", [solve_ivp, odeint], ids=lambda x: x.__name__)
def test_the_signatures_are_scipys(ours):
    def listed(function):
        return [
            (x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()
        ]

    assert listed(ours) == listed(getattr(integrate, ours.__name__))


@pytest.mark.parametrize("method", ["RK45", "DOP853", "BDF", integrate.LSODA], ids=str)
def test_a_result_has_scipys_fields_and_shapes(method):
    for end, omega in ((3, 2.0), (-3, 1.5)):
        t = np.linspace(0, end, 7)
        call = spring, (0, end), [1, 0], method, t, True
        ours, theirs = (x(*call, args=(omega,), **TIGHT) for x in (solve_ivp, integrate.solve_ivp))
        assert {k: np.shape(x) for k, x in ours.items()} == {
            k: np.shape(x) for k, x in theirs.items()
        }
        assert (ours.status, ours.message) == (theirs.status, theirs.message)
        assert_allclose(ours.y[0], np.cos(omega * t), atol=1e-7)
        assert_allclose(ours.sol(t[::-1]), ours.y[:, ::-1], atol=1e-12)
        assert_allclose(ours.sol(1.0001 * end)[0], np.cos(1.0001 * omega * end), atol=1e-7)


@pytest.mark.parametrize("t_eval", [None, np.linspace(0, 20, 41)], ids=["steps", "t_eval"])
def test_events_fire_as_in_scipy_at_the_start_too(t_eval):
    events = [
        event(lambda t, y, omega: y[0], terminal=3),
        event(lambda t, y, omega: y[1], direction=-1),
        lambda t, y, omega: y[0] - 5,
    ]
    for y0 in ([1, 0], [-1, 0], [0, 1]):
        call = {"t_eval": t_eval, "events": events, "args": (1.0,), **TIGHT}
        ours, theirs = (x(spring, (0, 20), y0, **call) for x in (solve_ivp, integrate.solve_ivp))
        for name in ("t_events", "y_events"):
            for found, expected in zip(ours[name], theirs[name], strict=True):
                assert found.shape == expected.shape
                assert_allclose(found, expected, atol=1e-7)
        assert ours.status == 1 and (np.diff(ours.t) > 0).all()
        assert_allclose(ours.t[-1], theirs.t[-1])
        assert_allclose(ours.y[0], y0[0] * np.cos(ours.t) + y0[1] * np.sin(ours.t), atol=1e-7)


def test_a_complex_vectorized_model():
    sol = solve_ivp(lambda t, y: 1j * y[:1, :], (0, 1), [1j], vectorized=True, dense_output=True)
    assert_allclose(sol.y[0], 1j * np.exp(1j * sol.t), rtol=1e-3)
    assert_array_equal(sol.sol(sol.t), sol.y)


def test_odeint_takes_repeated_times_and_gives_an_account():
    t = np.array([0, 0, 1, 1, 3])
    y, info = odeint(decay, 2, t, args=(0.5,), full_output=True)
    assert_allclose(y, 2 * np.exp(-0.5 * t)[:, None], rtol=1e-7)
    theirs = integrate.odeint(decay, 2, t, args=(0.5,), full_output=True)[1]
    assert {k: np.shape(x) for k, x in info.items()} == {k: np.shape(x) for k, x in theirs.items()}
    assert info["message"] == theirs["message"] and (info["tcur"] >= t[1:]).all()


def test_the_default_atol_does_not_drown_a_small_state():
    t = np.linspace(0, 5, 6)
    assert_allclose(odeint(decay, 1e-12, t, (0.5,))[:, 0], 1e-12 * np.exp(-0.5 * t), rtol=1e-4)


def test_nothing_is_stale_and_a_closure_is_traced_once(monkeypatch):
    def end(rate, scales):
        return odeint(lambda y, t: -RATE * rate * scales[0] * y, 1.0, [0, 1])[-1, 0]

    scales = np.ones(1)
    assert_allclose(end(1.0, scales), np.exp(-1), rtol=1e-7)
    monkeypatch.setitem(globals(), "RATE", 0.5)
    assert_allclose(end(1.0, scales), np.exp(-0.5), rtol=1e-7)
    monkeypatch.setattr(compiled, "SolverCore", None)
    scales[0] = 3
    assert_allclose(end(2.0, scales), np.exp(-3), rtol=1e-6)


def slope(y):
    return -RATE * y


def stop_at_a_level(t, y):
    return y[0] - np.exp(-RATE)


@dataclass(frozen=True)
class Decay:
    rate: float

    def __call__(self, t, y):
        return -self.rate * y


class Tank:
    def __init__(self):
        self.valve, self.log = SimpleNamespace(opening=np.zeros(1)), []

    def opened(self, rate):
        self.valve.opening[0], self.last = rate, object()
        self.log.append(rate)
        return self.outflow

    def outflow(self, t, y):
        return -self.valve.opening[0] * y


def with_global(rate):
    globals()["RATE"] = rate
    return lambda t, y: slope(y)


def with_entry(rate, table={"name": "first order"}):  # noqa: B006
    table["rates"] = [rate]
    return lambda t, y: -table["rates"][0] * y


def with_table(rate):
    times, rates = np.linspace(0, 9, 100), np.full(100, rate)
    return lambda t, y: -np.interp(t, times, rates) * y


class Rotor:
    def __init__(self, rate):
        self.rate, self.torques = rate, [self.drag]

    def drag(self, y):
        return Rotation.from_rotvec([0, 0, np.pi]).apply([self.rate * y[0], 0, 0])[:1]

    def slope(self, t, y):
        return Rotor.total(self.torques, y)

    @staticmethod
    def total(torques, y):
        return sum(torque(y) for torque in torques)

    def shake(self):
        self.rate += np.random.default_rng().normal()


WAYS = {
    "float32": lambda rate: partial(lambda t, y, rate: -rate * y, rate=np.float32(rate)),
    "integer": lambda rate: partial(lambda t, y, n: -n / 4 * y, n=int(4 * rate)),
    "table": with_table,
    "cycle": lambda rate: Rotor(rate).slope,
    "global": with_global,
    "entry": with_entry,
    "default": lambda rate: lambda t, y, rate=rate: -rate * y,
    "partial": lambda rate: partial(lambda t, y, rate: -rate * y, rate=rate),
    "instance": Decay,
    "attribute": Tank().opened,
    "event": with_global,
}


@pytest.mark.parametrize("way", WAYS)
def test_numbers_change_with_no_new_trace_wherever_a_script_keeps_them(way, monkeypatch):
    monkeypatch.setitem(globals(), "RATE", 1.0)
    events = event(stop_at_a_level, terminal=True) if way == "event" else None
    for call, rate in enumerate([1.0, 2.0, 0.5, 3.0, 0.25]):
        if call == 2 + (way in ("integer", "table")):
            monkeypatch.setattr(compiled, "SolverCore", None)
        start, end = call, call + (5 if events else 1)
        sol = solve_ivp(WAYS[way](rate), (start, end), [1.0], events=events, **TIGHT)
        assert_allclose([sol.t[-1], sol.y[0, -1]], [start + 1, np.exp(-rate)], rtol=1e-7)


def test_an_object_is_still_itself_when_its_numbers_change():
    class Body:
        def __init__(self, mass):
            self.mass = mass

    def pull(t, y, me):
        return -y * sum(x.mass for x in bodies if x is not me)

    bodies = deque([Body(1.0), Body(2.0)])
    for me, others in [(Body(4.0), 3), (Body(5.0), 3), (Body(6.0), 3), (bodies[0], 2)]:
        sol = solve_ivp(partial(pull, me=me), (0, 1), [1.0], **TIGHT)
        assert_allclose(sol.y[0, -1], np.exp(-others), rtol=1e-7)


class Mass:
    def __init__(self, mass):
        self.mass = mass


MASSES = [Mass(1.0), Mass(2.0)]
ROWS = [np.ones(1), np.full(1, 2.0)]
OTHERS = {
    "is": (MASSES, lambda t, y, me, every: -y * sum(x.mass for x in every if x is not me)),
    "!=": (MASSES, lambda t, y, me, every: -y * sum(x.mass for x in MASSES if x != me)),
    "in": (MASSES, lambda t, y, me, every: -y * (2 if me in MASSES[:1] else 1)),
    "get": (MASSES, lambda t, y, me, every: -y * {MASSES[0]: 2}.get(me, 1)),
    "arrays": (ROWS, lambda t, y, me, every: -y * sum(x for x in every if x is not me)),
}


@pytest.mark.parametrize("way", OTHERS)
def test_an_object_in_args_is_itself(way):
    every, pull = OTHERS[way]
    for me, others in 2 * list(zip(every, [2, 1], strict=True)):
        sol = solve_ivp(pull, (0, 1), [1.0], args=(me, every), **TIGHT)
        assert_allclose(sol.y[0, -1], np.exp(-others), rtol=1e-7)


@pytest.mark.parametrize("way", ["is", "!=", "in"])
def test_a_problem_refuses_to_take_its_copy_for_another_object(way):
    with pytest.raises(de.BridgeError, match="p holds copies"):
        de.solve(problem(OTHERS[way][1], (0, 1), [1.0], args=(MASSES[0], MASSES)))


def test_a_function_in_args_reads_any_attribute_and_changes_with_no_new_trace(monkeypatch):
    class Plant:
        gain = 1.0

        def slope(self, t, y, control):
            return -self.rate * control(self) * y

    plant = Plant()
    plant.gain = 0.5
    for call, plant.rate in enumerate([1.0, 2.0, 3.0, 0.5]):
        if call == 2:
            monkeypatch.setattr(compiled, "SolverCore", None)
        control = (lambda x, more=call / 2: x.gain + more,)
        sol = solve_ivp(plant.slope, (0, 1), [1.0], args=control, **TIGHT)
        assert_allclose(sol.y[0, -1], np.exp(-plant.rate * (call + 1) / 2), rtol=1e-7)


def test_a_dict_of_the_users_keeps_its_attributes():
    class Rates(dict):
        def __init__(self, *entries):
            super().__init__(*entries)
            self.unit = "hour"

    rates = Rates({"decay": 1.0})
    rates.unit = "half hour"
    prob = de.ODEProblem(lambda u, p, t: -u * p["decay"] * len(p.unit.split()), 1.0, 1, rates)
    assert_allclose(de.solve(prob).final, np.exp(-2), rtol=1e-4)


def test_a_view_of_y_may_be_given_a_shape():
    def fun(t, y):
        square = y[:4]
        square.shape = 2, 2
        return -square.T.ravel()

    sol = solve_ivp(fun, (0, 1), [0, 1.0, 0, 0], **TIGHT)
    assert_allclose(sol.y[1:3, -1], [np.cosh(1), -np.sinh(1)], rtol=1e-7)


def test_a_short_solve_that_would_always_be_traced_runs_on_scipy():
    def fun(t, y, omega):
        logging.getLogger(__name__).debug("at %s", t)
        return spring(t, y, omega)

    with pytest.warns(de.SolveWarning, match="traced at every call"):
        for call in [(fun, (0, 1), [1, 0]), (fun, (0, 500), [1, 0])]:
            ours, theirs = (x(*call, args=(1.0,)) for x in (solve_ivp, integrate.solve_ivp))
            assert_array_equal(ours.y, theirs.y)
    sol = solve_ivp(fun, (0, 100), [1, 0], args=(1.0,), **TIGHT)
    assert_allclose(sol.y[0, -1], np.cos(100), rtol=1e-6)


def test_dense_output_pickles_without_its_model():
    sol = solve_ivp(lambda t, y: [y[1], -y[0]], (0, 3), [1, 0], dense_output=True, **TIGHT)
    assert_allclose(pickle.loads(pickle.dumps(sol)).sol([1, 3])[0], np.cos([1, 3]), rtol=1e-7)


def test_a_number_that_stands_for_none_is_recognised():
    def leak(t, y, rate=RATE):
        return -y * (2.0 if rate is RATE else rate)

    for fun, rate in [(leak, 2), *[(partial(leak, rate=x), x) for x in (3.0, 4.0, 5.0)], (leak, 2)]:
        assert_allclose(solve_ivp(fun, (0, 1), [1.0], **TIGHT).y[0, -1], np.exp(-rate), rtol=1e-7)


def test_a_repeat_reads_its_times_its_start_and_its_nested_args_afresh():
    def fun(t, y, rates, more):
        return -rates * more["gain"] * more["factors"][1] * y

    t, rates, more = np.array([0.5, 1.0]), np.ones(2), {"gain": 1.0, "factors": [0.0, 1.0]}
    for t[0], end, start, rates[1], more["factors"][1] in [
        *[(0.5, 1, 1.0, 1.0, 1.0)] * 3,
        (0.2, 1, 1.0, 2.0, 1.0),
        (0.2, 2, 3.0, 2.0, 4.0),
        (0.2, 2, 1e-12, 2.0, 4.0),  # It needs a lower atol than the one before.
    ]:
        sol = solve_ivp(fun, (0, end), [start] * 2, t_eval=t, args=(rates, more), rtol=1e-6)
        exact = start * np.exp(-np.outer(rates * more["factors"][1], t))
        assert_allclose(sol.y, exact, rtol=0, atol=1e-5 * start)
        assert_array_equal(sol.t, t)
        sol.t[:] = sol.y[:] = np.nan
    t[0] = 1.0
    with pytest.raises(ValueError, match="not properly sorted"):
        solve_ivp(fun, (0, end), [start] * 2, t_eval=t, args=(rates, more), rtol=1e-6)


def test_what_a_kernel_cannot_do_runs_on_scipy_with_one_warning():
    log = []

    def logs(t, y):
        log.append(t)
        return -y

    def resets(t, y):
        if y[0] > 1:
            y[0] = 0
        return [1.0]

    def compiled_elsewhere(t, y):
        return [-np.random.default_rng(int(t)).random()]

    for fun in (logs, resets, compiled_elsewhere):
        expected, calls = integrate.solve_ivp(fun, (0, 3), [0.5], max_step=0.1), log.copy()
        with warnings.catch_warnings(record=True, action="always") as caught:
            for _ in range(2):
                log.clear()
                assert_array_equal(solve_ivp(fun, (0, 3), [0.5], max_step=0.1).y, expected.y)
                assert log == calls
        log.clear()
        (warning,) = caught
        assert warning.filename == __file__ and f'"{__file__}", line' in str(warning.message)


def test_errors_and_failures_are_scipys():
    with pytest.raises(ValueError, match="not properly sorted"):
        solve_ivp(spring, (0, 1), [1, 0], t_eval=[0.5, 0.1], args=(1.0,))
    with pytest.raises(ValueError, match="`atol` has wrong shape"):
        solve_ivp(spring, (0, 1), [1, 0], args=(1.0,), atol=[1e-6] * 3)
    with pytest.raises(ZeroDivisionError):
        odeint(lambda y, t: 1 / 0, 1.0, [0, 1])
    sol = solve_ivp(lambda t, y: y**2, (0, 2), [1.0])
    assert sol.status == -1 and abs(sol.t[-1] - 1) < 1e-2


def test_a_problem_sweeps_by_name_or_by_position_and_pickles():
    prob = pickle.loads(pickle.dumps(problem(spring, (0, 1), [1, 0], args=(1,))))
    assert prob.p == (1,)
    for p in ({"omega": [1.5, 2.0]}, [(1.5,), (2.0,)], de.grid(omega=[1.5, 2.0])):
        sol = pickle.loads(pickle.dumps(de.solve(de.EnsembleProblem(prob, p=p))))
        assert_allclose(sol.final[:, 0], np.cos([1.5, 2]), atol=1e-5)
    other = problem(decay, (0, 1), np.float32(1), args=(2.0,), tfirst=False)
    assert_allclose(de.solve(de.remake(other, p={"rate": 1.0})).final, [np.exp(-1)], rtol=1e-5)


def test_dense_output_after_a_high_order_method_has_turned_stiff():
    call = {"method": "LSODA", "dense_output": True, "rtol": 1e-11, "atol": 1e-13}
    sol = solve_ivp(lambda t, y: -1e5 * (y - np.cos(t)) - np.sin(t), (0, 10), [1.0], **call)
    assert_allclose(sol.sol([1, 5])[0], np.cos([1, 5]), rtol=1e-8)


@pytest.mark.parametrize(
    "change",
    [
        lambda y: np.roll(y, 1),
        lambda y: np.linspace(y[0], y[1], 3),
        lambda y: np.linalg.cholesky(np.eye(3) + np.outer(y, y))[2],
    ],
    ids=["roll", "linspace", "cholesky"],
)
def test_a_library_function_that_fills_an_array_of_its_own_is_compiled(change):
    given = lambda t, y: change(y) - y, (0, 1), [1.0, 2.0, 3.0]
    found, right = (solve(*given, **TIGHT).y[:, -1] for solve in (solve_ivp, integrate.solve_ivp))
    assert_allclose(found, right, rtol=1e-7)
