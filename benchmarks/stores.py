"""A stored study, over the slower of solving it and of writing its bytes with Zarr alone."""

from __future__ import annotations

import tempfile
from functools import partial
from typing import Any

import numpy as np
import zarr
from measure import best_time
from workloads import lorenz

from bridge import de


def ratio(count: int, **keywords: Any) -> float:
    prob = de.ODEProblem(lambda u, p, t: lorenz(u, (10, p[0], 8 / 3), t), [1, 0, 0], 1, [28.0])
    ensemble = de.EnsembleProblem(de.jit(prob), p=np.linspace(0, 28, count)[:, None])
    with tempfile.TemporaryDirectory() as folder:
        study = f"{folder}/study.zarr"
        stored = best_time(partial(de.solve, ensemble, store=study, overwrite=True, **keywords))
        arrays = [(name, x.chunks, x[...]) for name, x in zarr.open_group(study).arrays()]

        def write() -> None:
            for name, chunks, values in arrays:
                zarr.create_array(f"{folder}/{name}", data=values, chunks=chunks, overwrite=True)

        written = best_time(write)
    return stored / max(written, best_time(lambda: de.solve(ensemble, **keywords).array))


if __name__ == "__main__":
    print(f"200,000 paths of 51 times: {ratio(200_000, saveat=0.02):.2f}")
    for count in (2_000_000, 8_000_000):
        print(f"the ends of {count:,} paths: {ratio(count):.2f}")
