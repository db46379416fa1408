"""Columns and axes for a field from which a constructor computes another."""

from dataclasses import dataclass, field

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bridge import de


class Tank:
    def __init__(self, flow=1.0, volume=1.0, rate=None):
        assert volume > 0
        self.flow, self.volume, self.leak = flow, volume, float(2 * flow)
        time = volume / flow
        self.rate = 1 / time if rate is None else rate


@dataclass(frozen=True)
class Frozen:
    flow: float = 1.0
    volume: float = 1.0
    leak: float = field(init=False)
    rate: float = field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "leak", 2 * self.flow)
        object.__setattr__(self, "rate", self.flow / self.volume)


class Methods:
    def __init__(self):
        self.flow, self.volume = 1.0, 1.0
        self.update()

    @property
    def time(self):
        return self.volume / self.flow

    def update(self):
        self.leak = 2 * self.flow
        self.rate = 1 / self.time


class Converted:
    def __init__(self, flow=60.0, volume=1.0, rate=3.0):
        self.flow, self.volume = flow / 60, volume
        self.leak = 2 * self.flow
        self.rate = rate
        self.rate /= volume


class Filled:
    def __init__(self, **given):
        self.flow = given.get("flow", 1.0)
        self.volume = given.get("volume", 1.0)
        self.leak = 2 * self.flow
        rates = np.zeros(1)
        rates[0] = self.flow / self.volume
        self.rate = rates


class Renamed:
    def __init__(self, q=1.0, litres=1.0):
        self.flow, self.volume = q, float(litres)
        self.leak, self.rate = 2 * q, q / litres


class Helped:
    def __init__(self):
        self.flow, self.volume = 1.0, 1.0
        self.leak, self.rate = 2 * self.flow, ratio(self)


def ratio(tank):
    return tank.flow / tank.volume


CLASSES = [Tank, Frozen, Methods, Converted, Filled, Renamed, Helped]


def inflow(u, p, t):
    return np.sum(p.rate) + p.flow / p.volume


def solve(base, f=inflow, **members):
    return de.solve(de.EnsembleProblem(de.ODEProblem(f, 0.0, 1, base), **members)).final


@pytest.mark.parametrize("cls", CLASSES)
def test_an_attribute_that_would_be_stale_is_refused(cls):
    records = np.array([(1.0,), (2.0,)], [("volume", float)])
    for members in {"p": {"volume": [2]}}, {"p": records}, {"prob_func": de.grid(volume=[1, 2])}:
        with pytest.raises(de.BridgeError, match=r"computes p\.rate from p\.volume"):
            solve(cls(), **members)


@pytest.mark.parametrize("cls", CLASSES)
def test_attributes_that_are_unread_or_computed_from_others_do_no_harm(cls):
    got = solve(cls(), lambda u, p, t: p.leak / p.volume, p={"volume": [1, 2], "flow": [1, 1]})
    assert_allclose(got, [2, 1])


def test_what_a_property_has_kept_is_stale_too():
    class Lazy:
        def __init__(self):
            self.flow, self.volume, self.kept = 1.0, 1.0, None

        @property
        def rate(self):
            if self.kept is None:
                self.kept = self.flow / self.volume
            return self.kept

    base = Lazy()
    assert base.rate == 1
    with pytest.raises(de.BridgeError, match=r"computes p\.kept from p\.volume"):
        solve(base, p={"volume": [1, 2]})


def test_attributes_from_one_argument_are_independent():
    class Unpacked:
        def __init__(self, given, pair, both):
            self.flow, self.volume = given["flow"], given.get("volume")
            self.a, self.b = pair
            self.rate = self.leak = both

    def f(u, p, t):
        return p.flow + p.volume + p.a + p.b + p.rate + p.leak

    base = Unpacked({"flow": 1.0, "volume": 1.0}, (1.0, 1.0), 1.0)
    for name in vars(base):
        assert_allclose(solve(base, f, p={name: [1, 2]}), [6, 7])


def check(model):
    assert len(model.rates) == len(model.doses)


def test_what_only_reads_attributes_computes_none():
    class Checked:
        def __init__(self, **given):
            self.rates, self.doses = np.array(given["rates"]), np.array(given["doses"])
            self.flow, self.weight = given["flow"], given["weight"]
            check(self)

        @property
        def scaled(self):
            flow = self.flow * self.weight
            return flow + self.rates @ self.doses

    base = Checked(rates=[1.0], doses=[1.0], flow=1.0, weight=1.0)
    for columns in {"weight": [1, 2]}, {"doses": [[1], [2]]}:
        assert_allclose(solve(base, lambda u, p, t: p.scaled, p=columns), [2, 3])


def test_an_attribute_of_a_dict_cannot_vary():
    class Scaled(dict):
        def __init__(self, entries, scale=1.0):
            super().__init__(entries)
            self.scale = scale

    members = [Scaled({"k": 1.0}), Scaled({"k": 2.0}), Scaled({"k": 2.0}, 3.0)]
    assert_allclose(solve(members[0], lambda u, p, t: p["k"] * p.scale, p=members[:2]), [1, 2])
    with pytest.raises(de.BridgeError, match=r"p\.scale is an attribute"):
        solve(members[0], lambda u, p, t: p["k"] * p.scale, p=members)


def test_an_attribute_that_is_given_keeps_its_value():
    assert_allclose(solve(Tank(), p={"volume": [1, 2], "rate": 3}), [4, 3.5])
    assert_allclose(solve(Tank(rate=3.0), p={"volume": [1, 2]}), [4, 3.5])


def test_a_closure_over_an_argument_is_stale_too():
    class Pump:
        def __init__(self, flow):
            self.flow = flow
            self.at = lambda t: flow * t

    with pytest.raises(de.BridgeError, match=r"computes p\.at from p\.flow"):
        solve(Pump(1.0), lambda u, p, t: p.at(t) + p.flow, p={"flow": [1, 2]})


def test_a_repeated_solve_checks_its_own_columns():
    solver = de.prepare(de.EnsembleProblem(de.ODEProblem(inflow, 0.0, 1, Tank()), p=[Tank()]))
    for members in [Tank(1, 1), Tank(1, 2)], {"volume": [1, 2], "rate": [1, 0.5]}:
        assert_allclose(solver(p=members).final, [2, 1])
    with pytest.raises(de.BridgeError, match="computes"):
        solver(p={"volume": [1, 2]})


def test_what_is_computed_from_a_shared_object_is_stale_too():
    class Outlet:
        def __init__(self, tank):
            self.tank, self.rate = tank, 2 * tank.flow

    site = {"tank": (tank := Tank()), "outlet": Outlet(tank)}
    got = solve(site, lambda u, p, t: p["outlet"].rate / p["tank"].volume, p={"volume": [1, 2]})
    assert_allclose(got, [2, 1])
    with pytest.raises(de.BridgeError, match="Outlet computes"):
        solve(site, lambda u, p, t: p["outlet"].rate, p={"flow": [1, 2]})


def test_functions_that_are_not_traced_count_if_they_name_the_attribute():
    prob = de.ODEProblem(lambda u, p, t: 1 / p.volume, 0.0, 1, Tank())
    ensemble = de.EnsembleProblem(prob, p={"volume": [1, 2]})
    assert_allclose(de.solve(ensemble, saveat=lambda p: [p.flow]).final, [1, 0.5])
    with pytest.raises(de.BridgeError, match="computes"):
        de.solve(ensemble, saveat=lambda p: [p.rate])
    with pytest.raises(de.BridgeError, match="computes"):
        solve(Tank(), prob.f, p={"volume": [1, 2]}, output_func=lambda s, i: (s.p.rate, False))


def test_a_string_may_be_the_cause_or_the_result():
    class Pipe:
        def __init__(self, metal="iron", speed=1.0):
            self.metal, self.speed = metal, speed
            self.roughness = {"iron": 2.0, "copper": 1.0}[metal]
            self.flow = "turbulent" if speed > 2 else "laminar"

    prob = de.ODEProblem(lambda u, p, t: p.roughness * (p.flow == "laminar"), 0.0, 1, Pipe())
    for columns in ({"metal": ["iron", "copper"]}, {"speed": [1, 3]}):
        with pytest.raises(de.BridgeError, match="Pipe computes"):
            de.solve(de.EnsembleProblem(prob, p=columns))


@dataclass
class Ramp:
    slope: float
    grip: float = 0.5

    def __post_init__(self):
        self.slope, self.grip = np.radians(self.slope), min(float(self.grip), 1)


@pytest.mark.parametrize("slope", [0, 30])
def test_a_field_that_is_converted_is_refused_but_not_one_that_is_bounded(slope):
    def f(u, p, t):
        return np.sin(p.slope) + p.grip

    for members in {"p": {"slope": [30, 90]}}, {"prob_func": de.grid(slope=[30, 90])}:
        with pytest.raises(de.BridgeError, match=r"Ramp converts p\.slope"):
            solve(Ramp(slope), f, **members)
    assert_allclose(solve(Ramp(slope), f, p=[Ramp(30), Ramp(90)]), [1, 1.5])
    assert_allclose(solve(Ramp(slope), f, p={"grip": [0, 1]}), slope / 60 + np.arange(2))


def test_a_derivative_that_would_leave_out_a_computed_attribute():
    prob = de.ODEProblem(lambda u, p, t: p.rate + p.volume, 0.0, 1, Tank())
    for call in de.solve, lambda *args, wrt: de.value_and_grad(lambda u, p: u[-1], *args, wrt=wrt):
        with pytest.raises(de.BridgeError, match=r"computes p\.rate from p\.volume"):
            call(prob, wrt=["volume"])
    assert_allclose(de.solve(prob, wrt=["volume", "rate"]).jacobian[-1], [1, 1])
    with pytest.warns(de.SolveWarning, match=r"computes p\.rate from p\.flow"):
        grad = de.value_and_grad(lambda u, p: u[-1], prob)[1].p
    assert_allclose([grad.flow, grad.volume, grad.rate, grad.leak], [np.nan, np.nan, 1, 0])


def test_a_field_that_is_read_from_the_original_p():
    own = {"feed": 1.0, "rate": 1.0, "id": 0}
    prob = de.ODEProblem(lambda u, p, t: p["feed"] * own["rate"], 0.0, 1, own)
    assert_allclose(solve(own, prob.f, p={"feed": [1, 2], "id": [7, 8]}), [1, 2])
    with pytest.warns(de.SolveWarning, match=r"varies p\[.rate.\], which the model never reads"):
        solve(own, prob.f, p={"feed": [1, 2], "rate": [1, 2]})
    with pytest.warns(de.SolveWarning, match="from a global or from self"):
        de.solve(prob, wrt=["feed", "rate"])
    assert_allclose(de.solve(prob, wrt=["feed", "id"]).jacobian[-1], [1, 0])


def test_a_count_of_an_array_leaves_its_derivative_whole():
    class Bank:
        def __init__(self, rates, gain):
            self.rates, self.scale, self.count = rates, gain, len(rates)

    prob = de.ODEProblem(lambda u, p, t: p.rates.sum() / p.count, 0.0, 1, Bank(np.ones(2), 1.0))
    assert_allclose(de.solve(prob, wrt=["rates"]).jacobian[-1], [0.5, 0.5])
