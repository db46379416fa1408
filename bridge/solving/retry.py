"""de.retry: solving an ensemble's failed members again."""

from __future__ import annotations

import json
import os
import pickle
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from bridge import progress
from bridge.engines.interface import CODE, Result, TracedProblem
from bridge.ensemble.tally import Tally
from bridge.errors import BridgeTypeError, BridgeValueError, describe
from bridge.problems.algorithms import Algorithm, DynamicSS
from bridge.problems.implicit_and_delay import MethodOfSteps
from bridge.problems.jump_problems import SimpleExplicitTauLeaping
from bridge.problems.keywords import DEFAULTS, Keywords, Tolerance, read_keywords
from bridge.results import labelled
from bridge.results.compact import Compact
from bridge.results.ensembles import EnsembleSolution
from bridge.results.run import Failures, Run, Settings
from bridge.solving import tolerances
from bridge.solving.arguments import Arguments
from bridge.solving.equations import Equations
from bridge.solving.job import Job
from bridge.solving.plan import check_watched, make_plan

if TYPE_CHECKING:
    from xarray import Dataset


def retry(
    result: EnsembleSolution | Dataset | str | os.PathLike[str],
    alg: Algorithm | DynamicSS | None = None,
    *,
    reltol: Tolerance | None = None,
    abstol: Tolerance | None = None,
    adaptive: bool | None = None,
    dt: float | None = None,
    dtmin: float | None = None,
    dtmax: float | None = None,
    maxiters: int | None = None,
) -> Any:
    """Solve the members that failed again, with other settings, and merge them with the rest.

    They have the inputs and the noise that they had. What is not given stays as it last was,
    except that a method that is named adapts its steps if it can.

    Parameters
    ----------
    result
        An ensemble's solution, or a store: its path, or the Dataset that reads it.
    alg, reltol, abstol, adaptive, dt, dtmin, dtmax, maxiters
        As in `solve`.

    Returns
    -------
    EnsembleSolution or Dataset
        A solution is a new one. A store is changed in place, and opened again.

    Examples
    --------
    >>> import warnings
    >>> from bridge import de
    >>> prob = de.ODEProblem(lambda u, p, t: p * (1 - u), 0.0, (0, 1), 1.0)
    >>> with warnings.catch_warnings(action="ignore"):
    ...     sol = de.solve(de.EnsembleProblem(prob, p=[1, 1e7]), de.Tsit5(), maxiters=1000)
    >>> sol.success, de.retry(sol, de.Rodas5P()).final.round(3)
    (array([ True, False]), array([0.632, 1.   ]))
    """
    alg = alg.alg if isinstance(alg, DynamicSS | MethodOfSteps) else alg
    if not isinstance(alg, Algorithm | None):
        raise BridgeTypeError(f"alg must be a method, like de.Rodas5P(); got {describe(alg)}.")
    given = {"reltol": reltol, "abstol": abstol, "adaptive": adaptive, "maxiters": maxiters}
    changes = read_keywords("retry", given | {"dt": dt, "dtmin": dtmin, "dtmax": dtmax})
    if not (alg or changes):
        raise BridgeTypeError("retry needs a method or a setting: the same ones would fail again.")
    if isinstance(result, EnsembleSolution):
        return _in_memory(result, alg, changes)
    path = getattr(result, "encoding", {}).get("source", result)
    if not isinstance(path, str | os.PathLike):
        raise BridgeTypeError(
            "retry takes an ensemble's solution that kept its members, or a store's folder or "
            f"Dataset; got {describe(result)}."
        )
    return _in_store(Path(path).expanduser().resolve(), alg, changes)


def _solved(
    failed: Failures, alg: Algorithm | None, changes: Keywords
) -> tuple[Failures, Result, Settings]:
    """The same members as they have now been solved, their result, and the settings."""
    job, batch = Job(failed.request, failed.engine, len(failed.batch)), failed.batch
    before = failed.variants or (failed.request.model,)
    used, inverse = np.unique(batch.variants, return_inverse=True)
    requests = [job.request_of(before[k]) for k in used]
    last, options = requests[0], requests[0].options
    # Another method brings its own kind of steps, and the limit on steps follows the kind.
    stepping = changes.get("adaptive", alg.adaptive if alg else options.adaptive)
    kept = {name: getattr(options, name) for name in ("dt", "dtmin", "dtmax")}
    kept["adaptive"] = stepping
    kept |= {"maxiters": options.maxiters} if stepping == options.adaptive else {}
    state, span = failed.state, (0.0, options.span)
    base = TracedProblem(
        last.model, state, state, last.dtype, batch.u0[0], batch.p[0], span, last.noise
    )
    keywords = cast(Keywords, DEFAULTS | kept | changes)
    plan = make_plan(
        Equations(base, {}),
        Arguments(alg or last.algorithm, None, None, keywords, "memory", False, False),
    )
    names = {*kept, *changes, "maxiters"} - {"abstol"}
    names |= {"reltol"} if isinstance(alg, SimpleExplicitTauLeaping) else set()  # its epsilon
    new = {name: getattr(plan.request.options, name) for name in names}
    ordinary = min(options.default_abstol, plan.request.options.default_abstol)
    options = replace(options, **new, default_abstol=ordinary)
    check_watched(last.model, last.events, options)
    listed = failed.request.options.maxiters  # A periodic callback lists no more times than that.
    if last.events and options.maxiters > listed and batch.stops.shape[1] >= listed:
        raise BridgeValueError(
            f"The callbacks' times were listed for maxiters={listed:,}, and may go on beyond "
            "that. Solve the ensemble again with the higher maxiters."
        )
    if plan.abstol is not None:
        batch = replace(batch, abstol=tolerances.absolute(plan.abstol, batch.u0))
    elif options.default_abstol and "reltol" in changes:
        following = tolerances.absolute(None, batch.u0, ordinary, options.saving.steady)
        batch = replace(batch, abstol=np.minimum(batch.abstol, following))
    retried = [replace(x, algorithm=plan.request.algorithm, options=options) for x in requests]
    batch = replace(batch, variants=(len(before) + inverse).astype(np.int32))
    job = replace(job, variants=(*before, *retried))
    result = job.solve(batch)
    settings = replace(job, request=retried[0]).settings(batch.abstol[0])
    return replace(failed, variants=job.variants, batch=batch), result, settings


def _in_memory(sol: EnsembleSolution, alg: Algorithm | None, changes: Keywords) -> EnsembleSolution:
    run, rows = sol._run, np.flatnonzero(~sol.success)
    if not rows.size:
        return sol
    with progress.watched() as clock:
        progress.expect(rows.size)
        failed, part, settings = _solved(Failures.of(run, rows), alg, changes)
    result = run.result.like(len(sol))
    result.put(slice(None), run.result)
    result.ragged = run.result.ragged
    result.put(rows, part)
    plain = Compact.of(run.batch)
    whole = plain.rest if isinstance(plain, Compact) else plain
    own = {name: np.array(getattr(whole, name)) for name in ("abstol", "variants")}
    for name, values in own.items():
        values[rows] = getattr(failed.batch, name)
    whole = replace(whole, **own)
    known = {x.name: getattr(run, x.name) for x in fields(Run) if x.init}
    known |= {
        "job": Job(run.job.request, run.engine, len(sol), failed.variants),
        "batch": replace(plain, rest=whole) if isinstance(plain, Compact) else whole,
        "result": result,
        "history": (*(run.history or [(run.settings()[0], ())]), (settings, rows)),
    }
    merged = EnsembleSolution(Run(**known), sol._axes)
    merged.device, merged.timing = sol.device, clock.seconds()
    Tally.of(part.counts[:, CODE], rows).warn_of_failures()
    return merged


def _in_store(path: Path, alg: Algorithm | None, changes: Keywords) -> Dataset:
    """Return codes go in last, so a retry that is stopped leaves its members marked as failed."""
    from bridge.results import stores
    from bridge.solving.store import locked

    if not (path / stores.JOURNAL).is_file():
        raise BridgeValueError(
            f"{path} is not the folder of a finished store of format 2 or later. Only those hold "
            "what a retry needs."
        )
    tally = Tally()
    with locked(path):
        group = stores.zarr.open_group(path, mode="r+", zarr_format=3)
        retries = json.loads(group.attrs.get("retries", "[]"))
        codes, attempt = stores.writable(path / "retcode"), len(retries) + 1
        for file in sorted((path / stores.NOTES).glob("failed-*.pickle")):
            if not file.stat().st_size:
                raise BridgeValueError(
                    f"The problem of {path} would not pickle, so it is not kept."
                )
            failed, result, settings = _solved(pickle.loads(file.read_bytes()), alg, changes)
            if len(retries) < attempt:
                retries.append(settings)
                group.attrs["retries"] = json.dumps(retries)
            if not (path / "attempt/zarr.json").exists():
                dims = json.loads((path / stores.STAMP).read_text())["dimension_names"]
                stores.create(path / "attempt", dims, codes.shape, np.dtype(np.int16), codes.chunks)
            outputs = {"attempt": np.full(len(failed.batch), attempt, np.int16)}
            outputs |= labelled.flat_outputs(result, failed.request.keep)
            try:
                os.utime(path / stores.STAMP)  # What was opened before this raises from now on.
                for name, values in outputs.items():
                    stores.put_members(
                        path / name, np.unravel_index(failed.numbers, codes.shape), values
                    )
            finally:
                os.utime(path / stores.STAMP)
            if (still := np.flatnonzero(~result.success)).size:
                left = replace(failed, numbers=failed.numbers[still], batch=failed.batch[still])
                file.with_suffix(".partial").write_bytes(pickle.dumps(left))
                file.with_suffix(".partial").replace(file)
            else:
                file.unlink()
            tally.add(Tally.of(result.counts[:, CODE], failed.numbers))
    tally.warn_of_failures()
    return stores.open_folder(path)
