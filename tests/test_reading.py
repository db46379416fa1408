"""Labels, blanks, masks, text and units, wherever a value can enter.

The model is a tank, u' = inflow - leak * u, whose level at t = 1 has a closed form.
"""

import datetime
import io
from collections import namedtuple
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bridge import de

pd = pytest.importorskip("pandas")

TIGHT = {"reltol": 1e-9, "abstol": 1e-9}
Tank = namedtuple("Tank", "leak inflow")
Reversed = namedtuple("Reversed", "inflow leak")


@dataclass
class Vessel:
    leak: float
    inflow: float


def tank(u, p, t):
    leak, inflow = (p["leak"], p["inflow"]) if isinstance(p, dict) else (p.leak, p.inflow)
    return inflow - leak * u


def unpacking(u, p, t):
    leak, inflow = p
    return inflow - leak * u


def level(leak, inflow, u0=1.0, t=1.0):
    return np.asarray(inflow / leak + (u0 - inflow / leak) * np.exp(-leak * t))


PROB = de.ODEProblem(tank, 1.0, 1, {"leak": 1.0, "inflow": 0.0})
VECTOR = de.ODEProblem(lambda u, p, t: -p * u, [1.0, 2.0], 5, np.array([1.0, 2.0]))
TABLE = pd.DataFrame({"inflow": [4.0, 5.0, 9.0], "leak": [1.0, 2.0, 0.5]}, index=["c", "a", "b"])
LEVELS = level(TABLE.leak, TABLE.inflow)


def finals(prob=PROB, *prob_func, count=None, batch_size=None, **arrays):
    ensemble = de.EnsembleProblem(prob, *prob_func, **arrays)
    return de.solve(ensemble, trajectories=count, batch_size=batch_size, **TIGHT).final


ROWS = {
    "Series": lambda k: TABLE.iloc[k],
    "namedtuple": lambda k: Reversed(*TABLE.iloc[k]),
    "record": lambda k: TABLE.to_records(index=False)[k],
    "DataArray": lambda k: pytest.importorskip("xarray").DataArray(TABLE.iloc[k]),
}
BASES = [Tank(1.0, 0.0), Vessel(1.0, 0.0), PROB.p, pd.Series(PROB.p)]


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
@pytest.mark.parametrize("p", BASES, ids=lambda p: type(p).__name__)
def test_a_row_is_matched_by_its_labels(p, row):
    prob = de.remake(PROB, p=p)
    assert_allclose(finals(prob, p=[row(k) for k in range(3)]), LEVELS, 1e-7)
    by_function = finals(prob, lambda x, i, _: de.remake(x, p=row(i - 1)), count=3)
    assert_allclose(by_function, LEVELS, 1e-7)


@pytest.mark.parametrize("jit", [lambda prob: prob, de.jit])
@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
@pytest.mark.parametrize("p", [Tank(1.0, 0.0), pd.Series(PROB.p)], ids=["Tank", "Series"])
def test_remake_matches_labels_for_a_model_that_unpacks(p, row, jit):
    prob = jit(de.ODEProblem(unpacking, 1.0, 1, p))
    assert_allclose(de.solve(de.remake(prob, p=row(1)), **TIGHT).final, LEVELS[1], 1e-7)
    assert_allclose(warm(prob, **TIGHT)(p=row(2)).final, LEVELS[2], 1e-7)


def test_a_series_without_names_goes_by_position_and_wrong_names_are_refused():
    prob = de.ODEProblem(unpacking, 1.0, 1, Tank(1.0, 0.0))
    assert_allclose(finals(prob, p=[pd.Series([2.0, 5.0])]), [level(2, 5)], 1e-7)
    with pytest.raises(de.BridgeError, match=r"lacks \['leak'\] and adds \['loss'\]"):
        finals(prob, p=[pd.Series({"loss": 2.0, "inflow": 5.0})])
    with pytest.raises(de.BridgeError, match="only once"):
        finals(prob, p=[pd.Series([1.0, 2, 3], ["leak", "inflow", "leak"])])


@pytest.mark.parametrize("batch_size", [None, 2])
def test_rows_are_matched_by_their_indexes(batch_size, tmp_path):
    starts, ends = pd.Series({"a": 2.0, "b": 3.0, "c": 4.0}), {"b": 1.0, "c": 2.0, "a": 3.0}
    ensemble = de.EnsembleProblem(
        PROB,
        u0=starts,
        p={"leak": TABLE.leak, "inflow": TABLE.inflow.sort_values(ascending=False)},
        tspan=pd.Series({name: (0, end) for name, end in ends.items()}),
        output_func=lambda sol, i: (sol.final, False),
    )
    expected = level(TABLE.leak, TABLE.inflow, np.array([4, 2, 3]), np.array([2, 3, 1]))
    assert_allclose(de.solve(ensemble, batch_size=batch_size, **TIGHT).u, expected, 1e-7)


def test_the_coordinates_of_xarray_are_labels_too():
    pytest.importorskip("xarray")
    columns = {"leak": TABLE.leak.to_xarray(), "inflow": TABLE.inflow.sort_index().to_xarray()}
    assert_allclose(finals(p=columns), LEVELS, 1e-7)


def test_a_matrix_of_xarray_is_matched_by_its_rows_and_columns():
    xr = pytest.importorskip("xarray")
    starts = xr.DataArray([[2.0], [3], [4]], {"site": ["a", "b", "c"]}, ["site", "state"])
    expected = level(TABLE.leak, TABLE.inflow, np.array([4, 2, 3]))
    for table in (TABLE, TABLE.iloc[:, ::-1]):
        assert_allclose(finals(p=xr.DataArray(table), u0=starts), expected, 1e-7)


def test_float32_times_reach_the_ends_of_the_span():
    times = np.linspace(0.7, 2.4, 5, dtype=np.float32)  # both ends round outwards
    for span in ((0.7, 2.4), (2.4, 0.7)):
        assert tuple(de.solve(de.remake(PROB, tspan=span), saveat=times).t[[0, -1]]) == span
    for end, time in ((1 - 1e-8, 1.0), (2.4, 2.4000001), (2.4, np.float32(2.40001))):
        with pytest.raises(de.BridgeError, match="within tspan"):
            de.solve(de.remake(PROB, tspan=end), saveat=[time])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"p": TABLE, "u0": pd.Series([1.0, 2, 3], ["a", "b", "d"])}, r"\['c', 'd'\].*to_numpy"),
        (
            {"p": TABLE, "u0": pd.Series([1.0, 2, 3], ["a", "b", "c"]), "tspan": [(0, 1)] * 3},
            "plain",
        ),
        ({"p": TABLE.set_axis([0, 0, 1]), "u0": pd.Series([1.0, 2, 3], [0, 1, 0])}, "repeat"),
    ],
)
def test_indexes_that_cannot_be_matched(arrays, message):
    with pytest.raises(de.BridgeError, match=message):
        finals(**arrays)


def test_tables_as_they_come_from_files():
    assert_allclose(finals(p=TABLE.set_index("leak")), LEVELS, 1e-7)
    assert_allclose(finals(p=pd.read_csv(io.StringIO("leak,inflow,\n2,5,"))), [level(2, 5)], 1e-7)
    for text, message in [("id;leak\na;2", "no columns.*sep="), ("id,LEAK\na,2", "mean 'leak'")]:
        with pytest.raises(de.BridgeError, match=message):
            finals(p=pd.read_csv(io.StringIO(text), index_col=0))
    assert_allclose(finals(p=pd.read_csv(io.StringIO("leak, inflow\n2, 5"))), [level(2, 5)], 1e-7)


def test_tolerances_are_matched_by_label():
    def f(u, p, t):
        return {"slow": -u["slow"], "fast": 40 * np.cos(40 * t)}

    def steps(abstol):
        prob = de.ODEProblem(f, {"slow": 1.0, "fast": 0.0}, 3)
        return de.solve(prob, de.Tsit5(), reltol=0, abstol=abstol).stats.naccept

    abstol = {"fast": 1e-10, "slow": 1e-2}
    assert steps(pd.Series(abstol)) == steps(abstol) == steps([1e-2, 1e-10])
    assert steps(abstol) > 3 * steps([1e-10, 1e-2])
    with pytest.raises(de.BridgeError, match=r"abstol.*lacks \['slow'\]"):
        steps(pd.Series({"fast": 1e-3, "other": 1e-3}))


def test_a_state_that_is_a_table_keeps_the_order_of_its_labels():
    prob = de.ODEProblem(lambda u, p, t: -u, TABLE, 1)
    assert_allclose(finals(prob, u0=[2 * TABLE])[0], 2 * TABLE / np.e, 1e-7)
    for other in (TABLE.sort_index(), TABLE[["leak", "inflow"]]):
        with pytest.raises(de.BridgeError, match=r"sol\[1\].*same order"):
            finals(prob, u0=[TABLE, other])


def test_a_mass_matrix_is_matched_by_label():
    mass = pd.DataFrame([[2, 0], [0, 1]], ["y", "x"], ["y", "x"])
    f = de.ODEFunction(lambda u, p, t: {"x": 1.0, "y": 1.0}, mass_matrix=mass)
    assert de.solve(de.ODEProblem(f, {"x": 0, "y": 0}, 1)).final == pytest.approx(
        {"x": 1, "y": 0.5}
    )


@pytest.mark.parametrize("tspan", [{5, 0}, {0: 3, 1: 5}])
def test_a_span_has_an_order(tspan):
    with pytest.raises(de.BridgeError, match="tspan must be two numbers"):
        de.ODEProblem(tank, 1.0, tspan)


@pytest.mark.parametrize(
    ("p", "key"), [({1: 0.0, 0: 1.0}, 1), (["text", 0.0, 1.0], 1), ([np.ones(2), 1.0, 0.0], -1)]
)
def test_an_axis_spans_the_entry_that_the_model_reads_by_that_key(p, key):
    prob = de.ODEProblem(lambda u, p, t: p[key], 0.0, 1, p)
    assert_allclose(finals(prob, de.grid(p={key: [3, 4]})), [3, 4])


def stop(integrator):
    de.terminate_b(integrator)


def warm(prob, **keywords):
    solver = de.prepare(prob, **keywords)
    solver()
    return solver


# Each takes two values, the second of them at fault.
PAIRS = {
    "u0": lambda x: de.solve(de.ODEProblem(VECTOR.f, x, 1, 1.0)),
    "in u0": lambda x: de.solve(de.ODEProblem(lambda u, p, t: u, {"x": x}, 1)),
    "partition": lambda x: de.solve(de.ODEProblem(lambda u, p, t: u, de.ArrayPartition(x, 1.0), 1)),
    "tspan": lambda x: de.ODEProblem(VECTOR.f, 1.0, x, 1.0),
    "remade u0": lambda x: de.solve(de.remake(de.jit(VECTOR), u0=x)),
    "remade tspan": lambda x: de.solve(de.remake(de.jit(VECTOR), tspan=x)),
    "saveat": lambda x: de.solve(VECTOR, saveat=x),
    "saveat(p)": lambda x: de.solve(VECTOR, saveat=lambda p: x),
    "solver(u0=)": lambda x: warm(VECTOR)(u0=x),
    "solver(p=)": lambda x: warm(VECTOR)(p=x),
    "solver(tspan=)": lambda x: warm(VECTOR)(tspan=x),
    "solver(saveat=)": lambda x: warm(VECTOR, saveat=[1, 2])(saveat=x),
    "gradient": lambda x: de.value_and_grad(lambda u, p: u[-1, 0], VECTOR, saveat=x),
    "tstops": lambda x: de.solve(VECTOR, tstops=x),
    "preset": lambda x: de.solve(VECTOR, callback=de.PresetTimeCallback(x, stop)),
    "window": lambda x: de.OverTime(window=x),
    "abstol": lambda x: de.solve(VECTOR, abstol=x),
    "sol(t)": lambda x: de.solve(VECTOR)(x),
    "axis": lambda x: de.grid(leak=x),
    "rows": lambda x: finals(u0=x),
    "list of rows": lambda x: finals(VECTOR, p=[[1, 2], x]),
    "column": lambda x: finals(p={"leak": x}),
    "spans": lambda x: finals(tspan=[(0, 1), x]),
    "returned p": lambda x: finals(VECTOR, lambda prob, i, _: de.remake(prob, p=x), count=1),
    "returned list": lambda x: finals(
        de.remake(PROB, f=unpacking, p=[1, 2]), lambda prob, i, _: de.remake(prob, p=x), count=1
    ),
    "returned tspan": lambda x: finals(PROB, lambda prob, i, _: de.remake(prob, tspan=x), count=1),
}
NUMBERS = {
    "u0": lambda x: de.solve(de.ODEProblem(tank, x, 1, PROB.p)),
    "in p": lambda x: de.solve(de.remake(PROB, p={"leak": x, "inflow": 0})),
    "end": lambda x: de.solve(de.remake(PROB, tspan=x)),
    "saveat": lambda x: de.solve(PROB, saveat=x),
    "dt": lambda x: de.solve(PROB, dt=x),
    "dtmax": lambda x: de.solve(PROB, dtmax=x),
    "reltol": lambda x: de.solve(PROB, reltol=x),
    "constant column": lambda x: finals(p={"leak": [1, 2], "inflow": x}),
    "returned": lambda x: finals(
        PROB, lambda prob, i, _: de.remake(prob, p={"leak": x, "inflow": 0}), count=1
    ),
}


@pytest.fixture(params=["pint", "astropy.units", "unyt"])
def minute(request):
    library = pytest.importorskip(request.param)
    return (library.get_application_registry() if request.param == "pint" else library).minute


@pytest.mark.parametrize("enter", PAIRS.values(), ids=PAIRS)
def test_units_are_refused_in_arrays(enter, minute):
    for value in (np.array([1.0, 2.0]) * minute, [1.0, 2.0 * minute]):
        with pytest.raises(de.BridgeError, match="a quantity in 'min"):
            enter(value)


@pytest.mark.parametrize("enter", NUMBERS.values(), ids=NUMBERS)
def test_units_are_refused_on_numbers(enter, minute):
    with pytest.raises(de.BridgeError, match="a quantity in 'min"):
        enter(0.5 * minute)


def test_a_unit_that_is_only_a_note_does_no_harm():
    times = pytest.importorskip("xarray").DataArray([0.5, 1.0], attrs={"units": "hours"})
    assert de.solve(PROB, saveat=times).t.tolist() == [0.5, 1]
    p = pd.Series({"leak": 2.0, "inflow": 5.0, "unit": 7.0})
    records = TABLE.assign(unit=1).to_records(index=False)
    assert_allclose(finals(de.remake(PROB, p=p), p=list(records)), LEVELS, 1e-7)
    assert_allclose(de.solve(de.remake(PROB, p=p), **TIGHT).final, level(2, 5), 1e-7)


FAULTS = {
    "masked": (np.ma.masked_equal([1.0, 2.0], 2), "masked"),
    "masked in a list": ([1.0, np.ma.masked], "masked"),
    "None": ([1.0, None], "None"),
    "NA": (pd.Series([1, None], dtype="Int64"), "(?i)blank|nan|<NA>"),
    "text": (["1", "n.d."], "the text"),
    "timedelta64": (np.array([1, 2], "m8[s]"), "duration"),
    "timedelta64 in a list": ([1.0, np.timedelta64(2, "s")], "duration"),
    "timedelta": ([1.0, datetime.timedelta(seconds=2)], "duration"),
    "dates": (pd.to_datetime(["2024-01-01", "2024-01-02"]).to_series(), "date"),
}


@pytest.mark.parametrize(("value", "message"), FAULTS.values(), ids=FAULTS)
@pytest.mark.parametrize("enter", PAIRS.values(), ids=PAIRS)
def test_what_is_not_a_number_never_becomes_one(enter, value, message):
    with pytest.raises(de.BridgeError, match=message):
        enter(value)


def test_a_duration_in_p_is_for_the_model_to_convert():
    p = {"half_life": datetime.timedelta(minutes=1)}
    prob = de.ODEProblem(lambda u, p, t: -np.log(2) / p["half_life"].total_seconds() * u, 1, 60, p)
    assert_allclose(de.solve(prob, **TIGHT).final, 0.5, 1e-7)


@pytest.mark.parametrize(
    "form", ["table", "columns", "rows", "prob_func", "alone", "prepared", "ragged"]
)
def test_a_blank_cell_is_named(form):
    """As NaN, this one would only ever make a comparison false."""
    table = pd.read_csv(io.StringIO("name,opens,flow\nx,0.5,1\ny,,1"), index_col="name")
    p = {"opens": 0.5, "flow": 1.0, "notes": [1.0]}
    prob = de.ODEProblem(lambda u, p, t: p["flow"] * (t > p["opens"]), 0.0, 1, table.iloc[0])
    solve = {
        "table": lambda: finals(prob, p=table),
        "columns": lambda: finals(prob, p={"opens": table.opens}),
        "rows": lambda: finals(prob, p=[row for _, row in table.iterrows()]),
        "prob_func": lambda: finals(
            prob, lambda x, i, _: de.remake(x, p=table.iloc[i - 1]), count=2
        ),
        "alone": lambda: de.solve(de.remake(prob, p=table.loc["y"])),
        "prepared": lambda: de.prepare(de.remake(prob, p=table.loc["y"])),
        "ragged": lambda: finals(de.remake(prob, p=p), p=table.assign(notes=[[1], [1, 2]])),
    }[form]
    row = " in row 'y'" * (form in ("table", "columns", "ragged"))
    with pytest.raises(de.BridgeError, match=rf"p\['opens'\].*blank cell \(NaN\){row}"):
        solve()


def test_a_nan_that_is_only_compared_gives_a_warning():
    rows = np.genfromtxt(io.StringIO("0.5,1\n,1"), delimiter=",")
    prob = de.ODEProblem(lambda u, p, t: p[1] if t > p[0] else 0.0, 0.0, 1, rows[0])
    with pytest.warns(de.SolveWarning, match=r"sol\[1\], p\[0\] is NaN"):
        finals(prob, p=rows)
    with pytest.warns(de.SolveWarning, match=r"p\[0\] is NaN"):
        warm(prob)(p=rows[1])
    aware = de.remake(prob, f=lambda u, p, t: 2.0 if np.isnan(p[0]) else p[1] * (t > p[0]))
    assert_allclose(finals(aware, p=rows), [0.5, 2])


@pytest.mark.parametrize(("cell", "shown"), [("BLQ", "'BLQ'"), ('"2,5"', "'2,5'")])
def test_text_among_numbers_is_shown_with_its_row(cell, shown):
    table = pd.read_csv(io.StringIO(f"leak\n1\n2\n{cell}\n4"))
    with pytest.raises(de.BridgeError, match=rf"p\['leak'\].*the text {shown} in row 2"):
        finals(p=table)


@pytest.mark.parametrize(
    "leak",
    [
        np.ma.masked_equal([1, 2], -999),
        pd.Series([1, 2], dtype="Int64"),
        pd.Series([1, 2], dtype="category"),
        pd.Series([1, 2.0], dtype=object),
        [Decimal(1), Fraction(2)],
    ],
)
def test_numbers_in_other_clothes(leak):
    expected = level(np.array([1, 2]), 0)
    assert_allclose(finals(p={"leak": leak}), expected, 1e-7)
    assert_allclose(finals(PROB, de.grid(leak=leak)), expected, 1e-7)


def test_a_row_of_totals_is_named():
    text = "site,leak,inflow\nnorth,1,4\neast,2,5.5\nwest,3,1\n TOTAL:,6,10.5\n"
    prob = de.ODEProblem(lambda u, p, t: p.inflow - p.leak * u, 1.0, (0, 1), Tank(1.0, 0.0))
    labelled = pd.read_csv(io.StringIO(text), index_col=0)
    for table in (labelled, dict(labelled.items())):
        with pytest.raises(de.BridgeError, match="The row ' TOTAL:' of p"):
            de.solve(de.EnsembleProblem(prob, p=table))
    numbered = labelled.reset_index(drop=True)
    with pytest.warns(de.SolveWarning, match="The last row of p, 3, is the sum"):
        de.solve(de.EnsembleProblem(prob, p=numbered))
    design = pd.DataFrame({"leak": [0, 1, 0, 1], "inflow": [0, 0, 1, 1]})
    assert_allclose(de.solve(de.EnsembleProblem(prob, p=design)).final[[0, 2]], [1, 2])


@pytest.mark.parametrize("kind", [np.array, list, tuple])
def test_bools_take_no_other_numbers(kind):
    def f(u, p, t):
        return p["k"] * (np.array(p["on"]) + np.array(p["on"]))

    prob = de.ODEProblem(f, [0.0, 0.0], 1, {"k": 1.0, "on": kind([True, False])})
    other = {"k": 1.0, "on": kind([0.5, 2.0])}
    refused = pytest.raises(de.BridgeError, match=r"p\['on'\]\[0\] must be a bool.*got 0.5")
    for members in [
        {"p": {"on": [[1, 0], [0.5, 2]]}},
        {"p": np.array([[1, 1, 0], [1, 0.5, 2]])},
        {"p": [prob.p, other]},
        {"p": [prob.p, {"k": 1.0, "on": [0.5, 1, 1]}]},
        {"prob_func": lambda prob, i, repeat: de.remake(prob, p=other)},
    ]:
        with refused:
            de.solve(de.EnsembleProblem(prob, **members), trajectories=2)
    with refused:
        de.prepare(prob)(p=other)
    np.testing.assert_allclose(de.solve(de.remake(de.jit(prob), p=other)).final, [1, 4])
    masks = de.solve(de.EnsembleProblem(prob, p={"on": [[1, 0], [0, 1]]}))
    np.testing.assert_allclose(masks.final, np.eye(2))


def test_a_grid_gives_a_bool_no_other_numbers():
    prob = de.ODEProblem(lambda u, p, t: p["on"] + (u > -1), [0.0], 1, {"on": True})
    with pytest.raises(de.BridgeError, match="must be a bool"):
        de.solve(de.EnsembleProblem(prob, de.grid(on=[0, 0.5, 1])))
    np.testing.assert_allclose(de.solve(de.EnsembleProblem(prob, de.grid(on=[0, 1]))).final, 1)


def test_remake_takes_a_dict_by_name_at_any_depth():
    def f(u, p, t):
        (birth, death), scale = (x.values() if isinstance(x, dict) else x for x in p.values())
        return scale * (birth - death)

    prob = de.ODEProblem(f, 0.0, 1, {"rates": {"birth": 2.0, "death": 1.0}, "scale": 1.0})
    new = de.remake(prob, p={"scale": 2.0, "rates": {"death": 1.0, "birth": 5.0}})
    assert de.solve(new).final == pytest.approx(8)


def test_a_list_for_a_dict_state_is_the_fault_of_f():
    with pytest.raises(de.BridgeError, match="f must give a dict with the keys of u0"):
        de.solve(de.ODEProblem(lambda u, p, t: [-u["S"], u["S"]], {"S": 1.0, "I": 0.0}, 1))
