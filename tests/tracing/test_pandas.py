"""Series and DataFrames in a model, against pandas on plain numbers."""

import numpy as np
import pytest
from scipy import sparse
from tracing.harness import Compiled, flat_function

from bridge.errors import TraceError

pd = pytest.importorskip("pandas")

U, AGES = np.array([1.0, 2.0, 0.5]), ["young", "adult", "old"]
NAMES = {
    **{"np": np, "pd": pd, "sparse": sparse},
    "doses": pd.DataFrame(
        {"time": [0, 0.3, 0.6], "amount": [10, 20, 5.0], "drug": list("aba")}, [4, 0, 9]
    ),
    "visits": pd.DataFrame({"time": [0, 0.3, 0.6], "amount": [5, np.nan, 15]}),
    "size": pd.Series([10, 20, 30.0], AGES),
    "contacts": pd.DataFrame(np.arange(9.0).reshape(3, 3), AGES, AGES),
}

# The base problem has p = 0, so the check of the trace sees no term that p multiplies.
PROGRAMS = """
du = (p * size[::-1] * u[0] + size * u).sort_index()
du = p * (contacts @ (size * u)[::-1]).values + p * ((size * u)[::-1] @ contacts)["old"]
du = p * (contacts * (size * u)[::-1]).loc["old"].sort_index() + 1
du = p * (contacts * u).sum().to_numpy(float) + p * (contacts * u).max(axis=1).values
du = p * np.maximum(size[::-1] * u[0], size * u)["young"] * u + p * (doses.amount * u)[0]
du = (contacts * p if t > 0.5 else contacts).dot(u) + sparse.eye(3) @ (size * u)
du = p * pd.isna(np.sqrt(u[0] - 0.9)) + p * pd.Series(np.sqrt(u - 0.9)).fillna(7).values
du = p * doses.amount.reset_index(drop=True).get(int(5 * t), 0) - u
du = (doses.time <= t).sum() + (doses.time <= t).cumsum().values + (doses.time > t).any()
du = (t - doses.time).clip(lower=0).astype(float) + doses.time.searchsorted(t, side="right")
du = doses.loc[(doses.time <= t) & (t < doses.time + 0.2), "amount"].sum() - u
du = doses.amount[doses.time <= t].values[-1] - u[doses.time <= t].sum() * u
du = doses[doses.time <= t].iloc[-1].amount + len(doses[doses.time > t]) - u
du = -u if doses[doses.time > t].empty else doses[doses.time > t]["amount"].min() * u
du = sum(x.amount for x in doses[doses.time <= t].itertuples() if x.drug == "a") - u
du = size[::-1][size * u > 15].sum() * p - u
du = p * (contacts * u).round().sum() + p * (doses.time * u).round().isin([0]).values
x = np.log(size * u - 15); du = p * (x.sum() + np.sum(x) + x.dropna().sum()) - u
du = doses.amount[4 if t < 0.5 else 9] + doses.loc[9 * int(t > 0.5)].time - u
du = doses.amount[(doses.time <= t) & (t < doses.time + [0.3, 0.3, 1])].item() - u
du = p * (doses.iloc[int(3 * t)].drug == "a") + p * (doses.drug.values[int(3 * t)] == "b") * u
du = p * doses.amount[(doses.time - t).abs().idxmin()] - u
du = p * doses.set_index("time").amount.asof(t) - u
x = visits[visits.time <= t].amount; du = p * (x.sum() + x.count() + len(x) + (x * u[0]).mean()) - u
x = visits.amount[visits.time <= t]; du = p * (np.max(x) + np.isnan(x.values.sum())) - u
du = p * ((visits.amount - 20 * t).abs().argmin() + (visits.amount * (t - 0.5)).argmax()) - u
du = size * u; du[du < 12] *= p; du["old"] = t
"""


@pytest.mark.parametrize("program", PROGRAMS.strip().splitlines())
def test_labels_and_masks_mean_what_they_do_in_pandas(program):
    exec(f"def f(u, p, t): {program}; return du", names := dict(NAMES))
    compiled, python = Compiled(names["f"], U, 0.0), flat_function(names["f"], U, 2.0)
    rng = np.random.default_rng(0)
    for t, u in zip(np.linspace(0.05, 0.95, 7), rng.uniform(0.2, 2, (7, 3)), strict=True):
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(compiled(u, t, p=[2.0]), python(t, u))


def test_rows_that_p_alone_selects_are_a_table():
    doses = NAMES["doses"]

    def f(u, p, t):
        return doses[doses.time < p].groupby("drug").amount.max().sum() - u

    compiled = Compiled(f, U, 0.5)
    compiled.assert_agrees()
    assert compiled.frozen == {0: 0.5}


def test_a_label_that_repeats_cannot_be_computed():
    amounts = pd.Series([1.0, 2.0, 4.0], [0, 7, 7])
    with pytest.raises(TraceError, match="number of entries"):
        Compiled(lambda u, p, t: np.sum(amounts.loc[int(t)]) - u, U)


@pytest.mark.parametrize(
    "code",
    [
        "float(site.heat.interp(time=t)) * u + site.heat.interp(time=t, method='cubic').values",
        "site.rain.interp(time=t).values + site.rain.interp(time=t, depth=u[2]).item()",
        "site.interp(time=t)['rain'].to_numpy() * site.interp(time=t).heat.data",
        "site.sel(time=t, method='ffill').rain.data * site.sel(time=t, method='nearest').heat.data",
    ],
)
def test_xarray_is_interpolated(code):
    values = np.random.default_rng(0).random((3, 5))
    site = pytest.importorskip("xarray").Dataset(
        {"heat": ("time", values[0]), "rain": (("depth", "time"), values)},
        {"time": [0, 0.2, 0.3, 0.7, 1], "depth": [3, 1, -2]},
    )
    Compiled(eval(f"lambda u, p, t: {code}", {"site": site}), U).assert_agrees()


def test_a_masked_entry_is_not_selected_as_a_number():
    rain, days = np.ma.masked_values([1.0, -999, 2], -999), np.arange(3)
    with pytest.raises(TypeError, match="masked entry"):
        Compiled(lambda u, p, t: p * rain[days <= t].sum() - u, U, 0.0)


def test_the_label_of_a_row_in_p_is_not_taken_for_none():
    row = pd.Series({"k": 1.0}, name="treated")
    with pytest.raises(TraceError, match="Make the label a column"):
        Compiled(lambda u, p, t: p.k * (p.name == "treated"), 1.0, row)
