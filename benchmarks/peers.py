"""bridge beside each installed peer, at matched error.

python benchmarks/peers.py [--cores 1] [--gpu] [--only lorenz32 ...] [--solvers ...] [--plot FILE]
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import warnings
from typing import Any


def arguments() -> Any:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cores", type=int, default=1, help="that every solver may use")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--only", nargs="+", help="workloads")
    parser.add_argument("--solvers", nargs="+")
    parser.add_argument("--plot", help="where to draw work against precision")
    return parser.parse_args()


def compare(workload: Any, solvers: dict[str, Any]) -> dict[str, list[Any]]:
    """Each solver's curves, the best at the workload's error first."""
    from measure import curve, reference
    from workloads import SAMPLE

    exact = reference(workload, workload.rows(workload.count)[workload.sample(workload.count)])
    found = {}
    for name, solver in solvers.items():
        count = (
            max(workload.count // solver.fraction, SAMPLE)
            if workload.count > 100
            else workload.count
        )
        rows = workload.rows(count)
        curves = []
        for setting in solver.settings(workload):
            try:
                curves.append(
                    curve(workload, solver.make(workload, rows, setting), setting, count, exact)
                )
            except NotImplementedError as reason:
                print(f"  {name} {setting}: {reason}")
        if curves:
            found[name] = sorted(curves, key=lambda x: x.time_at(workload.error))
            best, ours = (found[x][0].time_at(workload.error) for x in (name, "bridge"))
            print(
                f"{workload.name:<15} {name:<11} {1e6 * best:10.3f} us each {best / ours:8.1f}x"
                f"   first call {found[name][0].first_call:5.1f} s   {found[name][0].setting}",
                flush=True,
            )
    return found


def draw(results: dict[Any, dict[str, list[Any]]], path: str) -> None:
    from matplotlib import pyplot
    from workloads import WORKLOADS

    columns = min(len(results), 3)
    rows = -(-len(results) // columns)
    figure, axes = pyplot.subplots(
        rows,
        columns,
        figsize=(3.6 * columns, 2.9 * rows + 0.4),
        layout="constrained",
        squeeze=False,
    )
    names = list(dict.fromkeys(name for found in results.values() for name in found))
    lines = {}
    for ax, (title, found) in zip(axes.flat, results.items(), strict=False):
        for name, (best, *_) in found.items():
            micro = [1e6 * time for time in best.times]
            style = {
                "color": f"C{names.index(name)}",
                "linewidth": 2.5 if name == "bridge" else 1.2,
            }
            (lines[name],) = ax.loglog(best.errors, micro, "o-", markersize=4, **style)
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
    results = {name: compare(WORKLOADS[name], solvers) for name in options.only or WORKLOADS}
    if options.plot:
        draw(results, options.plot)


if __name__ == "__main__":
    main()
