"""Settings in p that refer back to what they are in: parents, closures, methods and partials."""

import copy
import pickle
import weakref
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from bridge import de

RATES = np.array([0.5, 2.0, 3.0])


class Part:
    def __init__(self, parent):
        self.parent = parent

    def __call__(self, u):
        return self.parent.k * u


def loss(owner, u):
    return owner.k * u


class Tank:
    def __init__(self, kind, k):
        self.k, self.inflow = k, 0.0
        self.rate = getattr(self, f"by_{kind}")()

    def drain(self, u):
        return self.k * u

    def by_parent(self):
        return Part(self)

    def by_closure(self):
        return lambda u: self.k * u

    def by_default(self):
        return lambda u, *, owner=self: owner.k * u

    def by_partial(self):
        return partial(loss, self)

    def by_method(self):
        return np.vectorize(self.drain)

    def by_weakref(self):
        owner = weakref.ref(self)
        return lambda u: owner().k * u

    def by_proxy(self):
        return Part(weakref.proxy(self))

    def by_tuple(self):
        self.terms = (lambda u: self.k * u / 2, {"other": lambda u: self.drain(u) / 2})
        return lambda u: self.terms[0](u) + self.terms[1]["other"](u)


KINDS = [name[3:] for name in vars(Tank) if name.startswith("by_")]


def tank(u, p, t):
    return p.inflow - p.rate(u)


def in_place(prob, i, repeat):
    prob.p.k = RATES[i - 1]
    return prob


@pytest.mark.parametrize("kind", KINDS)
def test_a_reference_to_self_reads_each_member(kind):
    prob = de.ODEProblem(tank, 1.0, (0, 1), Tank(kind, 1.0))
    for members in [
        {"p": {"k": RATES}},
        {"p": [Tank(kind, k) for k in RATES]},
        {"prob_func": in_place},
    ]:
        sol = de.solve(de.EnsembleProblem(prob, **members), trajectories=3)
        np.testing.assert_allclose(sol.final, np.exp(-RATES), rtol=1e-5)
        assert sol[1].p.rate(1.0) == RATES[1]
    solver = de.prepare(prob)
    assert de.value_and_grad(lambda u, p: u[-1], prob)[1].p.k == pytest.approx(-np.exp(-1), 1e-5)
    prob.p.k = 2.0
    assert solver(p=prob.p).final == pytest.approx(np.exp(-2), 1e-5)
    assert solver().final == pytest.approx(np.exp(-1), 1e-5)


def test_a_part_of_p_is_no_key_of_a_dict_outside_it():
    small, large = Tank("closure", 1.0), Tank("closure", 2.0)
    inflows = {large: 5.0}
    prob = de.ODEProblem(lambda u, p, t: inflows.get(p, 0.0) - p.k * u, 1.0, (0, 1), small)
    with pytest.raises(de.BridgeError, match="p holds copies"):
        de.solve(de.EnsembleProblem(prob, p=[small, large]))


SHARED = {"k": 1.0, "doses": [1.0], "rate": lambda u: SHARED["k"] * u}


def test_a_function_that_names_its_dict_reads_each_member():
    prob = de.ODEProblem(lambda u, p, t: -p["rate"](u) * sum(p["doses"]), 1.0, (0, 1), SHARED)
    columns = {"k": RATES, "doses": [[1.0], [0.5, 0.25], [0.1, 0.1, 0.1]]}
    sol = de.solve(de.EnsembleProblem(prob, p=columns))
    np.testing.assert_allclose(sol.final, np.exp(-RATES * [1, 0.75, 0.3]), rtol=1e-5)
    with pytest.raises(de.BridgeError, match=r"p\['rate'\] refers back to another object"):
        de.solve(de.EnsembleProblem(prob, p=[SHARED | {"k": k} for k in RATES]))


def test_a_kept_solver_tells_a_dict_from_its_shallow_copy():
    def slope(p):
        prob = de.ODEProblem(lambda u, p, t: -p["rate"](u), 1.0, (0, 1), p)
        return de.value_and_grad(lambda u, p: u[-1], prob)[1].p["k"]

    assert slope(dict(SHARED)) == 0  # Its function reads the original.
    assert slope(SHARED) == pytest.approx(-np.exp(-1), 1e-5)


def test_a_shallow_copy_is_refused_in_a_sweep_and_is_as_in_python_alone():
    prob = de.jit(de.ODEProblem(tank, 1.0, (0, 1), Tank("parent", 1.0)))
    shallow, deep = copy.copy(prob.p), copy.deepcopy(prob.p)
    shallow.k = deep.k = 2.0
    with pytest.raises(de.BridgeError, match=r"p\.rate\.parent refers back"):
        de.prepare(prob)(p=shallow)
    assert de.solve(de.remake(prob, p=shallow)).final == pytest.approx(np.exp(-1), 1e-5)
    sol = pickle.loads(pickle.dumps(de.solve(de.remake(prob, p=deep))))
    assert sol.final == pytest.approx(np.exp(-2), 1e-5)
    assert sol.p.rate.parent.k == 2


def test_a_reference_to_a_nominal_part_stays():
    plant = {"k": 1.0}
    p = {"plant": plant, "law": lambda u: plant["k"] * u}
    prob = de.ODEProblem(lambda u, p, t: -p["plant"]["k"] * u - p["law"](u), 1.0, (0, 1), p)
    sol = de.solve(de.EnsembleProblem(prob, p={"k": RATES}))
    np.testing.assert_allclose(sol.final, np.exp(-RATES - 1), rtol=1e-5)


def test_an_effect_changes_what_a_closure_reads():
    def double(integrator):
        integrator.p.k *= 2

    prob = de.ODEProblem(tank, 1.0, (0, 1), Tank("closure", 1.0))
    sol = de.solve(prob, callback=de.PresetTimeCallback([0.5], double))
    assert sol.final == pytest.approx(np.exp(-1.5), 1e-5)


def test_a_gradient_has_no_copy_of_a_matrix_that_is_compiled_in():
    p = {"k": 1.0, "A": sparse.eye(2, format="csr"), "name": "decay"}
    prob = de.ODEProblem(lambda u, p, t: -p["k"] * (p["A"] @ u), [1.0, 2.0], (0, 1), p)
    grad = de.value_and_grad(lambda u, p: u[-1, 0], prob)[1].p
    assert grad["k"] == pytest.approx(-np.exp(-1), 1e-5)
    assert np.isnan(grad["A"])
    assert grad["name"] == "decay"


SUN = Part(None)


@pytest.mark.parametrize(
    ("rate", "p", "message"),
    [
        (lambda p: {SUN: 2.0}.get(p["body"], 1.0), {"body": SUN}, "p holds copies"),
        (
            lambda p: p["k"] * (1 + (p.index.name == "north")),
            pd.Series({"k": 1.0}).rename_axis("north"),
            "a copy of p",
        ),
    ],
    ids=["key", "name"],
)
def test_a_model_that_tells_p_from_its_copy_is_refused(rate, p, message):
    prob = de.ODEProblem(lambda u, p, t: -rate(p) * u, 0.0, (0, 1), p)
    with pytest.raises(de.BridgeError, match=message):
        de.solve(prob, engine="builtin")


class Vessel:
    def __init__(self, k):
        self.k, self.level, self.neighbours = k, 0.0, []


class Network:
    """Its pipes come before its vessels, and each of those refers to all the others."""

    def __init__(self, k=1.0, count=2):
        vessels = [Vessel(k) for _ in range(count)]
        self.pipes, self.vessels = [{"from": vessels[0], "to": vessels[1]}], vessels
        for vessel in vessels:
            vessel.neighbours = [x for x in vessels if x is not vessel]


def drain(u, p, t):
    p.vessels[0].level = u
    source = p.pipes[0]["from"]
    return -source.k * source.neighbours[0].neighbours[0].level


def test_an_object_in_several_places_is_one_object():
    def changed(prob, i, repeat):
        prob.p.vessels[0].k = RATES[i - 1]
        return prob

    def double(integrator):
        integrator.p.vessels[0].k *= 2

    prob = de.ODEProblem(drain, 1.0, (0, 1), Network())
    for members in [
        {"p": {"vessels.0.k": RATES}},
        {"p": [Network(k) for k in RATES]},
        {"prob_func": changed},
    ]:
        sol = de.solve(de.EnsembleProblem(prob, **members), trajectories=3)
        np.testing.assert_allclose(sol.final, np.exp(-RATES), rtol=1e-5)
    assert pickle.loads(pickle.dumps(sol))[1].p.pipes[0]["from"].k == RATES[1]
    sol = de.solve(de.remake(prob, p=Network(count=20)), callback=de.PeriodicCallback(double, 0.5))
    assert sol.final == pytest.approx(np.exp(-1.5), 1e-5)
    slopes = de.value_and_grad(lambda u, p: u[-1], prob)[1].p
    assert slopes.vessels[0].k == pytest.approx(-np.exp(-1), 1e-5)


def test_members_must_share_what_the_base_problem_shares():
    prob, other = de.ODEProblem(drain, 1.0, (0, 1), Network()), Network()
    other.pipes[0]["from"] = Vessel(2.0)
    with pytest.raises(de.BridgeError, match=r"same object as p\.vessels\[0\]"):
        de.solve(de.EnsembleProblem(prob, p=[Network(), other]))
    with pytest.raises(de.BridgeError, match="shares an object"):
        de.solve(de.EnsembleProblem(prob, p={"pipes": [other.pipes] * 2}))


def test_repeats_in_a_list_are_copies_that_cannot_be_written_to():
    def fill(u, p, t):
        p[0][0] = u
        return -p[1][0]

    cells = [{"inner": Vessel(1.0)}] * 2
    prob = de.ODEProblem(lambda u, p, t: p[0]["inner"].k - p[1]["inner"].k, 0.0, (0, 1), cells)
    sol = de.solve(de.EnsembleProblem(prob, p={"1.inner.k": RATES}))
    np.testing.assert_allclose(sol.final, 1 - RATES)
    whole = np.zeros(2)
    for p in [[0.0]] * 2, [whole, whole[:1]]:
        with pytest.raises(de.BridgeError, match=r"writes to p\[0\], which is in p twice"):
            de.solve(de.ODEProblem(fill, 1.0, (0, 1), p))


def test_a_method_of_another_part_reads_each_member():
    def site(k):
        return {"tank": (part := Tank("closure", k)), "outflow": part.drain}

    prob = de.ODEProblem(lambda u, p, t: -p["outflow"](u), 1.0, (0, 1), site(1.0))
    for members in {"k": RATES}, [site(k) for k in RATES]:
        sol = de.solve(de.EnsembleProblem(prob, p=members))
        np.testing.assert_allclose(sol.final, np.exp(-RATES), rtol=1e-5)


def test_a_change_to_p_that_is_read_from_the_original_is_refused():
    def double(integrator):
        integrator.p.k *= 2

    def stores(u, p, t):
        p.level = u
        return -own.level

    own, callback = Vessel(1.0), de.PresetTimeCallback([0.5], double)
    with pytest.raises(de.BridgeError, match="f reads the original"):
        de.solve(de.ODEProblem(lambda u, p, t: -own.k * u, 1.0, 1, own), callback=callback)
    with pytest.raises(de.BridgeError, match="a copy of p"):
        de.solve(de.ODEProblem(stores, 1.0, 1, own))
    sol = de.solve(
        de.ODEProblem(lambda u, p, t: own.level - p.k * u, 1.0, 1, own), callback=callback
    )
    assert sol.final == pytest.approx(np.exp(-1.5), 1e-5)
    assert (own.k, own.level) == (1, 0)


def test_members_may_share_objects_otherwise_if_nothing_writes_to_them():
    slow, fast = {"k": 1.0}, {"k": 2.0}
    uses = [[slow, slow], [slow, fast], [fast, fast, slow], [fast]]
    members = [{"usual": slow, "doses": [{"drug": x} for x in drugs]} for drugs in uses]
    prob = de.ODEProblem(
        lambda u, p, t: sum(x["drug"]["k"] for x in p["doses"]), 0.0, 1, members[0]
    )
    for ensemble in (
        de.EnsembleProblem(prob, p=members),
        de.EnsembleProblem(prob, lambda prob, i, _: de.remake(prob, p=members[i - 1])),
    ):
        np.testing.assert_allclose(de.solve(ensemble, trajectories=4).final, [2, 3, 5, 2])
