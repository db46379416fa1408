import pickle
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from bridge.ensemble.derived import assignments
from bridge.errors import BridgeError
from bridge.structure import ArrayPartition, parameter_structure, state_structure

Pair = namedtuple("Pair", "a b")


@dataclass
class Drug:
    ka: float
    doses: int
    route: str
    organ: dict


def drug(**changes):
    fields = {"ka": 1.5, "doses": 3, "route": "oral", "organ": {"cl": 2.0, "v": np.ones(2)}}
    return Drug(**fields | changes)


def test_slots_names_and_the_way_back():
    structure = pickle.loads(pickle.dumps(parameter_structure(drug())))
    assert structure.names == [
        *("p.ka", "p.doses", "p.organ['cl']", "p.organ['v'][0]", "p.organ['v'][1]")
    ]
    row = structure.flatten(drug(organ={"v": (4, 5), "cl": np.float32(7)}))
    assert row.tolist() == [1.5, 3, 7, 4, 5]
    back = structure.unflatten(row)
    assert (type(back), type(back.doses), back.route, back.organ["cl"]) == (Drug, int, "oral", 7)
    assert structure.unflatten(np.zeros((6, 5))).organ["v"].shape == (6, 2)


def test_a_complex_state_is_interleaved_and_viewed_without_a_copy():
    structure = state_structure(np.array([[1 + 2j, 3]], np.complex64))
    assert (structure.size, structure.shape, structure.single) == (4, (1, 2), True)
    rows = structure.rows(np.array([[[1 + 2j, 3]], [[4, 5j]]]), np.zeros(4), np.float32)
    assert rows.tolist() == [[1, 2, 3, 0], [4, 0, 0, 5]]
    view = structure.view(rows)
    assert view.dtype == np.complex64 and np.shares_memory(view, rows) and view[1, 0, 1] == 5j


def test_a_partition_acts_as_one_vector():
    u = ArrayPartition([1.0, 2.0], np.eye(2))
    v = 2 * u + u
    v[2] = -1
    assert_array_equal(v.x[1], [[-1, 0], [0, 3]])
    assert (len(u), u[1], list(u)) == (6, 2, [1, 2, 1, 0, 0, 1])
    assert state_structure(u).unflatten(np.zeros((5, 6))).x[1].shape == (5, 2, 2)


@pytest.mark.parametrize("u0", ["1.0", None, [], [[1, 2], [3]], [1, None], {}, {"x": "a"}, len])
def test_a_bad_state_is_named(u0):
    with pytest.raises(BridgeError, match="u0"):
        state_structure(u0)


@pytest.mark.parametrize("base", [[1.0, 2], (1.0, 2), np.array([1.0, 2]), Pair(1.0, 2)])
def test_the_writer_takes_any_sequence_and_loses_nothing(base):
    rows = np.zeros((4, 2))
    write = parameter_structure(base).writer(rows)
    for k, value in enumerate([[1, 2.5], (np.float32(3), True), np.array([5, 6]), Pair(7, 8)]):
        write(k, value)
    assert rows.tolist() == [[1, 2.5], [3, 1], [5, 6], [7, 8]]
    bad = [[1], [1, 2, 3], 1.0, np.ones(1), np.ones((2, 1)), ["1", 2], [np.str_("1"), 2], "12"]
    for value in [*bad, [None, 1], [np.complex128(1j), 2], np.array([1j, 2]), {0: 1, 1: 2}]:
        with pytest.raises(BridgeError, match="p"):
            write(0, value)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (drug(route="iv"), r"p\.route.*'oral'.*'iv'"),
        (drug(organ={"cl": 1, "v": [1, 2, 3]}), r"p\.organ\['v'\].*\(2,\).*\(3,\)"),
        (drug(organ={"cl": 1, "w": 1}), r"lacks \['v'\] and adds \['w'\]"),
        ([1, 2, 3, 4, 5], "must be a Drug"),
    ],
)
def test_a_value_that_differs_is_named(value, words):
    with pytest.raises(BridgeError, match=words):
        parameter_structure(drug()).flatten(value)


def test_the_writer_matches_a_dict_by_key():
    rows = np.zeros((1, 2))
    write = parameter_structure({"a": 1.0, "b": 2.0}).writer(rows)
    write(0, {"b": 4, "a": 3})
    assert rows.tolist() == [[3, 4]]
    with pytest.raises(BridgeError, match="adds"):
        write(0, {"a": 1, "b": 2, "c": 3})


def test_a_copy_shares_no_numbers():
    base = drug()
    copy = parameter_structure(base).copy(base)
    copy.organ["v"][0] = copy.organ["cl"] = copy.ka = 9
    assert parameter_structure(base).flatten(base).tolist() == [1.5, 3, 2, 1, 1]
    state = state_structure([1, 0]).copy([1, 0])
    state[0] = 0.5
    assert state.tolist() == [0.5, 0]


def test_columns_match_fields_by_name():
    structure = parameter_structure(drug())
    base = structure.flatten(drug())
    columns = {"cl": [7, 8], "organ.v": [[1, 2], [3, 4]], "route": ["oral", "oral"], "ka": 9}
    assert structure.rows(columns, base, float).tolist() == [[9, 3, 7, 1, 2], [9, 3, 8, 3, 4]]
    for bad, words in [
        ({"kaa": [1]}, "Did you mean 'ka'"),
        ({"ka": [1], "cl": [1, 2]}, "one length"),
        ({"route": ["oral", "iv"]}, r"sol\[1\].*p\.route"),
        (np.ones((2, 4)), r"\(trajectories, 5\).*\(2, 4\)"),
    ]:
        with pytest.raises(BridgeError, match=words):
            structure.rows(bad, base, float)


def test_a_dataframe_is_a_batch_for_a_series():
    pd = pytest.importorskip("pandas")
    structure = parameter_structure(pd.Series({"a": 1.0, "b": 2.0}))
    rows = structure.rows(pd.DataFrame({"b": [5, 6]}, index=[9, 3]), np.array([1, 2]), float)
    assert rows.tolist() == [[1, 5], [1, 6]]
    assert structure.unflatten(rows[1]).b == 6


def test_rows_are_a_fresh_array_of_the_asked_type():
    batch = np.arange(3.0)
    rows = parameter_structure([1.0]).rows(batch, np.ones(1), np.float64)
    assert rows.shape == (3, 1) and not np.shares_memory(rows, batch)
    listed = parameter_structure(drug()).rows([drug(), drug(ka=4)], np.zeros(5), np.float32)
    assert listed.dtype == np.float32 and listed[:, 0].tolist() == [1.5, 4]


def test_what_a_constructor_computes_each_attribute_from():
    class Model:
        def __init__(self, a, b, c):
            assert a > 0
            self.a, self.b, self.c = a / 60, b, c
            self.chosen = a if b > 1 else 0
            self.listed = [c * k for k in range(3)]
            self.filled = [0, 0]
            for k in range(2):
                self.filled[k] = b
            self.closure = lambda t: a * t
            self.helped = self.helper(c)

        def helper(self, x):
            return x * self.b

    found = assignments(Model, frozenset("abc"))
    expected = {"a": "a", "b": "b", "chosen": "ab", "listed": "c", "filled": "b", "closure": "a"}
    for name, origins in (expected | {"helped": "bc"}).items():
        assert found[name] & set("abc") == set(origins), name
