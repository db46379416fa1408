"""diffsol, which compiles a model and its derivatives from its own language, DiffSL."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from scipy import sparse
from text import written
from workloads import CELLS, Run, Workload, fisher, laplacian, second_differences


def settings(workload: Workload) -> list[tuple[str, str, str]]:
    if workload.noise:
        return []
    if workload.band:
        return [("bdf", "faer_sparse", "lu")]  # with KLU, pydiffsol 0.6.2 crashes on these
    methods = ["bdf", "esdirk34"] if workload.stiff else ["tsit45"]
    return [(method, "nalgebra_dense", "default") for method in methods]


def _tensor(name: str, entries: Any) -> str:
    return f"{name} {{ {', '.join(entries)} }}"


def _matrix(name: str, matrix: Any) -> str:
    found = sparse.csr_array(matrix).sorted_indices().tocoo()
    entries = zip(found.row, found.col, found.data, strict=True)
    return _tensor(name, (f"({i}, {j}): {x}" for i, j, x in entries))


def _mesh(workload: Workload) -> list[str]:
    """In tensors, as diffsol's own examples have it. The Brusselator's species lie apart."""
    if workload.f is fisher:
        return [
            _matrix("L_ij", laplacian()),
            _tensor("u_i", map(str, workload.u0)),
            "spread_i { L_ij * u_j }",
            "F_i { p0 * spread_i + 5 * u_i * (1 - u_i) }",
        ]
    return [
        _matrix("L_ij", second_differences(CELLS)),
        _tensor("edge_i", ["1", *["0"] * (CELLS - 2), "1"]),
        _tensor("first_i", map(str, workload.u0[::2])),
        f"u_i {{ (0:{CELLS}): x = first_i, ({CELLS}:{2 * CELLS}): y = 3 }}",
        f"rate {{ p0 * {(CELLS + 1) ** 2} }} dx_i {{ L_ij * x_j }} dy_i {{ L_ij * y_j }}",
        "F_i { 1 + x_i * x_i * y_i - 4 * x_i + rate * (dx_i + edge_i),",
        "3 * x_i - x_i * x_i * y_i + rate * (dy_i + 3 * edge_i) }",
    ]


def _small(workload: Workload) -> list[str]:
    lines, slopes = written(workload)
    text = [
        _tensor("u_i", (f"x{k} = {x}" for k, x in enumerate(workload.u0))),
        *(_tensor(name, [x]) for name, x in lines),
        _tensor("F_i", slopes),
    ]
    if workload.dose:
        after = [f"x0 + {workload.dose}", *(f"x{k}" for k in range(1, len(slopes)))]
        text += [_tensor("stop_i", (f"t - {t}" for t in workload.times[1:-1]))]
        text += [_tensor("reset_i", after)]
    return text


def make(workload: Workload, rows: Any, setting: tuple[str, str, str]) -> Run:
    import pydiffsol

    method, matrix, linear = (getattr(pydiffsol, name) for name in setting)
    inputs = _tensor("in_i", (f"p{k} = 1" for k in range(rows.shape[1])))
    text = "\n".join([inputs, *(_mesh if workload.band else _small)(workload)])
    times, rows, n = workload.times, rows.astype(float, copy=False), len(workload.u0)
    order = np.arange(n).reshape(2, -1).T.ravel() if workload.band == 2 else slice(None)

    @cache
    def compiled(tolerance: float) -> Any:
        """One for each, since one that has panicked stays locked."""
        ode = pydiffsol.Ode(text, matrix_type=matrix, linear_solver=linear, ode_solver=method)
        ode.rtol, ode.atol = tolerance, tolerance * workload.abstol
        return ode

    def run(tolerance: float) -> Any:
        ode = compiled(tolerance)
        if workload.fit:
            sol = ode.solve_fwd_sens(rows[0], times)
            return sol.ys.T, np.array(sol.sens).T
        try:
            return np.array([ode.solve_dense(p, times).ys[order].T for p in rows])
        except BaseException as error:  # as a panic in Rust is, at some loose tolerances
            if type(error).__name__ not in ("RuntimeError", "PanicException"):
                raise
            return np.full((len(rows), len(times), n), np.nan)

    return run
