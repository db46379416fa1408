"""bridge beside each installed peer, at matched error.

python benchmarks/peers.py [--cores 1] [--gpu] [--only lorenz32 ...] [--solvers ...] [--plot FILE]
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import warnings
from dataclasses import replace
from functools import partial
from itertools import product
from statistics import median
from typing import Any


def arguments() -> Any:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cores", type=int, default=1, help="that every solver may use")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--only", nargs="+", help="workloads")
    parser.add_argument("--solvers", nargs="+")
    parser.add_argument("--plot", help="where to draw work against precision")
    return parser.parse_args()


def sweep(workload: Any, name: str, solver: Any, exact: Any) -> list[Any]:
    """A curve for each of the solver's settings."""
    import numpy as np
    from measure import TOLERANCES, curve, error_of, has_its_moments
    from solvers import fitting
    from workloads import SAMPLE

    count = workload.count
    if count > 100:
        count = max(count // solver.fraction, 2**13 if workload.noise else SAMPLE)
    rows, sample = workload.rows(count), workload.sample(count)
    make = partial(fitting, solver.make) if workload.fit else solver.make

    def measure(found: Any) -> float:
        if workload.noise:  # The same steps have the same error.
            return workload.error if has_its_moments(workload, found) else np.inf
        return error_of(workload, found.reshape(count, -1)[sample], exact)

    loosest = workload.loosest or 1e3 * workload.error
    floor = max(1e-4 * workload.error, 5 * np.finfo(rows.dtype).eps)
    tolerances = [x for x in TOLERANCES.tolist() if floor <= x <= loosest]
    tolerances = tolerances[:1] if workload.noise else tolerances
    # bridge goes further, to meet a peer that has no coarse run.
    errors = 100 * workload.error, workload.error / (20 if name == "bridge" else 2)
    curves = []
    for setting, abstol in product(solver.settings(workload), workload.abstols):
        try:
            run = make(replace(workload, abstol=abstol), rows, setting)
        except NotImplementedError as reason:
            print(f"  {name} {setting}: {reason}")
            continue
        label = f"{setting}" + f", abstol {abstol:g} of reltol" * (abstol != 1)
        curves.append(curve(run, measure, label, count, tolerances, errors))
    accurate = [found for found in curves if found.around(workload.error)]
    if curves and not accurate:
        print(f"{workload.name:<15} {name:<11} does not reach the error")
    return accurate


def compare(workload: Any, solvers: dict[str, Any]) -> dict[str, tuple[Any, float]]:
    """Each solver's best curve, and its time over bridge's."""
    import numpy as np
    from measure import in_turns, reference

    if workload.published:
        final = reference(workload, np.ones((1, 1))).ravel()
        np.testing.assert_allclose(final, workload.published, rtol=1e-8)
    exact = reference(workload, workload.rows(workload.count)[workload.sample(workload.count)])
    found = {name: sweep(workload, name, solver, exact) for name, solver in solvers.items()}

    def pair(theirs: Any) -> list[tuple[Any, float]]:
        error = theirs.matched(workload.error)
        return [(theirs, error), (min(found["bridge"], key=lambda x: x.time_at(error)), error)]

    def ratio(curves: list[tuple[Any, float]]) -> float:
        theirs, ours = (x.time_at(error) for x, error in curves)
        return float(theirs / ours)

    def closest(curves: list[Any]) -> list[Any]:
        """A slow spell of the machine must not choose the setting: a close second is timed too."""
        ranked = sorted(curves, key=lambda x: ratio(pair(x)))[:2]
        return [x for x in ranked if ratio(pair(x)) <= 1.4 * ratio(pair(ranked[0]))]

    found = {name: closest(curves) for name, curves in found.items()}
    in_turns(
        (x, theirs.matched(workload.error))
        for curves in found.values()
        for theirs in curves
        for x in (theirs, *found["bridge"])
    )
    best = {}
    for name, curves in found.items():
        if curves:
            chosen = min(map(pair, curves), key=ratio)
            theirs, error = chosen[0]
            best[name] = theirs, ratio(chosen)
            print(
                f"{workload.name:<15} {name:<11} {1e6 * theirs.time_at(error):12.4f} us each "
                f"{ratio(chosen):8.2f}x at {error:.0e}   first call {theirs.first_call:4.1f} s"
                f"   {theirs.setting}",
                flush=True,
            )
    return best


def draw(results: dict[str, dict[str, Any]], path: str) -> None:
    from matplotlib import pyplot
    from workloads import WORKLOADS

    columns = min(len(results), 4)
    rows = -(-len(results) // columns)
    figure, axes = pyplot.subplots(
        rows,
        columns,
        figsize=(3.2 * columns, 2.6 * rows + 0.4),
        layout="constrained",
        squeeze=False,
    )
    names = list(dict.fromkeys(name for found in results.values() for name in found))
    lines = {}
    for ax, (title, found) in zip(axes.flat, results.items(), strict=False):
        for name, (best, _) in found.items():
            errors, micro = [x.error for x in best.points], [1e6 * x.time for x in best.points]
            style = {
                "color": f"C{names.index(name)}",
                "linewidth": 2.5 if name == "bridge" else 1.2,
            }
            (lines[name],) = ax.loglog(errors, micro, "o-", markersize=4, **style)
        ax.axvline(WORKLOADS[title].error, color="0.8", zorder=0)
        ax.set(title=title, xlabel="error", ylabel="\N{MICRO SIGN}s per trajectory")
    for ax in axes.flat[len(results) :]:
        ax.remove()
    figure.legend(
        lines.values(), lines, loc="outside upper center", ncols=len(lines), frameon=False
    )
    figure.savefig(path, dpi=90)


def main() -> None:
    options = arguments()
    if not options.gpu:
        # Before any library counts the cores.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.cores])
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
    from solvers import CPU_SOLVERS, GPU_SOLVERS
    from workloads import WORKLOADS

    warnings.simplefilter("ignore")  # loose tolerances fail now and then, and count as inaccurate
    solvers = {
        name: solver
        for name, solver in (GPU_SOLVERS if options.gpu else CPU_SOLVERS).items()
        if name in ["bridge", *(options.solvers or [name])]
        and importlib.util.find_spec(solver.module)
    }
    workloads = WORKLOADS
    if options.gpu:
        workloads = {
            name: replace(x, count=max(x.count, 2**15 if x.saves else 2**16))
            for name, x in WORKLOADS.items()
            if x.count > 100 and not (x.dose or x.noise)
        }
    results = {name: compare(workloads[name], solvers) for name in options.only or workloads}
    peers = solvers.keys() - {"bridge", "yardstick"}
    rivals = ([found[name][1] for name in peers & found.keys()] for found in results.values())
    if leads := [min(ratios) for ratios in rivals if ratios]:
        print(f"Fastest peers: {min(leads):.2f}x to {max(leads):.1f}x, median {median(leads):.1f}x")
    if options.plot:
        draw(results, options.plot)


if __name__ == "__main__":
    main()
