"""What every solve goes through, under `de.prepare` and under each front."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bridge import progress
from bridge.engines.interface import Result, TracedProblem
from bridge.ensemble.members import members_of
from bridge.ensemble.ragged import Shapes
from bridge.ensemble.sharing import narrowed
from bridge.ensemble.sources import Alone, Fixed, Source, source_of
from bridge.errors import BridgeError, BridgeValueError, warn
from bridge.problems.ensembles import EnsembleProblem
from bridge.problems.keywords import read_keywords
from bridge.problems.problems import Problem, remake
from bridge.results.ensembles import EnsembleSolution
from bridge.results.run import Run
from bridge.results.solutions import Solution
from bridge.results.summaries import AcrossSolution, OutputSolution, ReducedSolution
from bridge.solving import saved_values
from bridge.solving.arguments import AnyProblem, Arguments, base_problem
from bridge.solving.equations import Equations, equations_of
from bridge.solving.float32 import check_range
from bridge.solving.model import fitted, traced, with_values
from bridge.solving.observed import Wrt, inputs_named
from bridge.solving.outputs import reduced
from bridge.solving.plan import Plan, make_plan
from bridge.solving.store import write_store
from bridge.solving.study import Study
from bridge.solving.variants import Variants
from bridge.solving.workspace import NO_ARRAYS, Unbuilt, Workspace, is_worthwhile
from bridge.structure import tables
from bridge.structure.arrays import Structured
from bridge.tracing import watch_settings, watching
from bridge.tracing.watch import settings_in

Fingerprint = Callable[[Plan], object]  # of what else a prob_func must not change
MOST_WORKSPACES = 8  # for threads, and for sizes of ensemble; each may hold a few MiB


class SolverCore:
    """A problem's functions, traced, with its method and its keywords. It is given the values.

    One that is `pinned` keeps its functions as they were traced, whatever changes later.
    """

    def __init__(
        self, prob: Problem, arguments: Arguments, *, pinned: bool = False, compiled: bool = False
    ) -> None:
        self.arguments, self._pinned = arguments, pinned
        with watching() as self._watch:
            self._watch.include(getattr(prob.f, "mass_matrix", None))
            self.equations = equations_of(prob, arguments, compiled=compiled)
            if not pinned:  # They are called in place of a later call's functions.
                self._watch.include(*filter(callable, self.equations.stops.values()))
        base, jitted = self.equations.base, prob.definition.traced
        self.settings_hold = watch_settings(base.parameters)
        self._guards = [self.settings_hold] if self.settings_hold else []
        if not (jitted and jitted.base.model is base.model and "tstops" not in arguments.keywords):
            self._guards.append(self._watch.unchanged)
        self._could_tell = pinned and self.unchanged()
        self._variants = Variants()
        # The trace from `jit`, until the first variant has shown that f still gives it.
        self._unconfirmed = jitted.base if jitted and jitted.base.state is base.state else None
        self._planned: tuple[Hashable, Plan | None] = None, None
        # Workspaces, by the names and lengths of an ensemble's arrays.
        self.alike: list[Workspace | Unbuilt] = []  # for solves with no arrays
        self._idle: dict[Hashable, list[Workspace | Unbuilt]] = {(): self.alike}

    def unchanged(self) -> bool:
        """Whether all that the traced functions read is still as it was."""
        for holds in self._guards:  # noqa: SIM110, since `all` takes as long as a guard
            if not holds():
                return False
        return True

    def fitted(self, prob: Problem) -> TracedProblem | None:
        """With the problem's values, if those are laid out as they were traced."""
        return fitted(self.equations.base, prob)

    def repeat(
        self,
        u0: Structured,
        p: Structured,
        tspan: object,
        saveat: object,
        seed: int | None,
        arrays: Mapping[str, tables.Table] = NO_ARRAYS,
        bare: bool = False,
    ) -> Any:
        """`Workspace.solve` in one that a solve like it has left, or None."""
        try:
            workspace = (self._idle[_shape(arrays)] if arrays else self.alike).pop()
        except LookupError:
            return None
        return workspace.solve(u0, p, tspan, saveat, seed, arrays, bare)

    def solve(
        self,
        prob: AnyProblem,
        saveat: object = None,
        seed: int | None = None,
        watched: Fingerprint = lambda plan: None,
        *,
        base: TracedProblem | None = None,
        quiet: bool = False,
    ) -> Any:
        """The problem's values and members, with the functions as they were traced."""
        with progress.watched() as clock:
            study = self.study(prob, saveat, seed, watched, base=base, sharing=True)
            sol = self._sunk(prob, study)
            if self.arguments.sink != "store":
                sol.engine, sol.device = study.runner.engine, ", ".join(sorted(study.devices))
                sol.timing = clock.seconds()
            if isinstance(sol, AcrossSolution | ReducedSolution):
                sol.settings = study.settings()
        if isinstance(prob, EnsembleProblem) and not quiet:
            # These functions see each p, but cannot make up for members that are all the same.
            seen = (prob.output_func or prob.reduction) and study.variation.apart
            study.warn(range(study.plan.base.parameters.size) if seen else ())
        elif isinstance(prob, Problem) and not (quiet or sol.success):
            live = not (self._pinned or prob.definition.traced or self.equations.whole)
            if live and not sol.stats.naccept:
                traced(prob)  # If f raises at these values, that is the cause to show.
            code = sol.retcode
            warn(f"The solve failed at t={sol.t_final:g} with {code} ({code.remedy}).")
        return sol

    def study(
        self,
        prob: AnyProblem,
        saveat: object = None,
        seed: int | None = None,
        watched: Fingerprint = lambda plan: None,
        *,
        base: TracedProblem | None = None,
        sharing: bool = False,
        wrt: Wrt | None = None,
    ) -> Study:
        """`base` is from `fitted`. With `sharing`, p may omit shared arrays outside `wrt`."""
        single, given = base_problem(prob), read_keywords("", {"saveat": saveat, "seed": seed})
        arguments, shapes = self.arguments.with_keywords(given) if given else self.arguments, None
        try:
            base = base or with_values(self.equations.base, single)
        except BridgeError:
            if prob is not single:
                raise
            base = self.equations.base
            # Like a member of an ensemble, it may have lists of other lengths.
            shapes = Shapes(base.parameters, base.p)
            shapes.add(0, single.p)
            base = with_values(base, remake(single, p=base.parameters.unflatten(base.p)))
        if self.equations.checks_range:
            check_range(base)
        if sharing and not self.equations.whole and isinstance(prob, EnsembleProblem):
            wrt = wrt or arguments.keywords.get("wrt")
            own = partial(inputs_named, base, wrt) if wrt else list
            base = narrowed(base, prob, arguments.keywords.get("trajectories"), own)
        equations = replace(self.equations, base=base, prob=remake(single))
        plan, keywords = self._plan(equations, arguments), arguments.keywords
        source: Source = Alone(base, shapes)
        fixed = None
        if isinstance(prob, EnsembleProblem):
            if prob.prob_func or prob.output_func or prob.reduction:
                classes = [getattr(x, "cls", None) for x in base.parameters.root.within()]
                parts = single.definition.entries(), settings_in(base.parameters.root), *{*classes}
                fixed = Fixed(
                    lambda: (equations.fingerprint(single, plan.saveat), watched(plan)),
                    [*parts, watched, saveat, keywords],
                )
            source = source_of(prob, base, keywords.get("trajectories"), fixed)
            if arguments.sink in ("memory", "output_func"):
                plan.check_room(source.count, 1)
            progress.expect(source.count if keywords["progress"] else 0)
        assign = partial(self._variants.assigned, trace=partial(self._variant, single))
        study = Study(arguments, equations, plan, source, assign, fixed)
        if source.by_name:
            study.check_columns(getattr(prob, "output_func", None))
        return study

    def _plan(self, equations: Equations, arguments: Arguments) -> Plan:
        """The last call's, where this one differs only in u0, p and its members."""
        base, keywords, (known, last) = equations.base, arguments.keywords, self._planned
        saveat, seed = keywords.get("saveat"), keywords.get("seed")
        listed = saveat.tobytes() if isinstance(saveat, np.ndarray) else saveat
        # Fresh noise needs a new key, and a function of p is checked at each p.
        fresh = (base.noise and seed is None) or (callable(saveat) and equations.observing)
        if (key := (base.model, base.tspan, listed, seed)) != known or fresh or not last:
            self._planned = key, (last := make_plan(equations, arguments))
        plan = object.__new__(Plan)  # `replace` would drop its cached properties
        vars(plan).update(vars(last), base=base)
        return plan

    def _variant(self, prob: Problem, p: Structured) -> Equations:
        if then := self._unconfirmed:
            now = traced(remake(prob, p=then.parameters.unflatten(then.p)))
            self._unconfirmed = None if now.model.content == then.model.content else then
        if self._unconfirmed or (self._could_tell and not self.unchanged()):
            raise BridgeValueError(
                "New strings or lengths in p need a new trace, but something that f or a callback "
                "reads has changed since de.prepare or de.jit. Prepare the solver again, or jit "
                "the problem again."
            )
        with watching() as watch:
            equations = self.equations.on(traced(remake(prob, p=p)))
        own, usual = equations.layout, self.equations.layout
        if own and usual and (own.inputs, own.shown.size) != (usual.inputs, usual.shown.size):
            raise BridgeValueError(
                "wrt or the result of observe has a list of p whose length differs between "
                "trajectories. All must have the same inputs and outputs."
            )
        if not self._pinned:
            self._guards.append(watch.unchanged)
        return equations

    def compile(self, prob: AnyProblem) -> None:
        """Check the times, and get the built-in engine's kernel by solving over no time."""
        study = self.study(prob)
        plan, numbers = study.plan, range(min(study.source.count, 2))
        try:
            batch = plan.batch(members_of(plan.base, ()))[np.zeros(len(numbers), int)]
        except BridgeError:
            if isinstance(prob, EnsembleProblem) and (prob.prob_func or prob.arrays):
                return  # Its members may have times that the base problem does not.
            raise
        if study.runner.engine == "builtin" and not study.workers.slots:
            never = {name: getattr(batch, name) * np.nan for name in ("grid", "stops")}
            batch = replace(batch, tspan=batch.tspan[:, :1].repeat(2, axis=1), **never)
            study.job.solve(batch)

    def _sunk(self, prob: AnyProblem, study: Study) -> Any:
        plan, sink, keywords = study.plan, self.arguments.sink, self.arguments.keywords
        if sink == "store":
            return write_store(study, keywords["store"], keywords.get("overwrite", False))
        if sink == "AcrossTrajectories":
            times, moments = study.moments()
            return AcrossSolution(times, *moments.statistics(), plan.layout, study.tally.by_code())
        if isinstance(prob, EnsembleProblem) and sink == "reduction":
            return ReducedSolution(*reduced(prob, study, None), study.tally.by_code())
        if isinstance(prob, EnsembleProblem) and sink == "output_func":
            endings = Result.empty(plan.request, study.source.count, 0)
            values = reduced(prob, study, endings)[0]
            return OutputSolution(values, study.tally.by_code(), endings, plan.base.state)
        run = study.in_memory(on_device=sink == "on_device")
        for saver, earlier in self.equations.savers:
            saved_values.fill(saver, earlier, plan, run)
        as_traced = plan.base.parameters is self.equations.base.parameters
        if as_traced and not self.equations.savers and is_worthwhile(study, run):
            self._leave_workspace(prob, study, run)
        alone = isinstance(prob, Problem)
        return Solution(run) if alone else EnsembleSolution(run, study.source.axes)

    def _leave_workspace(self, prob: AnyProblem, study: Study, run: Run) -> None:
        arrays = prob.arrays if isinstance(prob, EnsembleProblem) else NO_ARRAYS
        if isinstance(prob, EnsembleProblem) and (prob.prob_func or prob.grid or "tspan" in arrays):
            return
        if len(self._idle) >= MOST_WORKSPACES:
            self._idle = {(): self.alike}
        if len(idle := self._idle.setdefault(_shape(arrays), [])) < MOST_WORKSPACES:
            given = study, run, tuple(arrays), self.equations, self.arguments.keywords, idle
            idle.append(Unbuilt(Workspace, *given))


def _shape(arrays: Mapping[str, tables.Table]) -> Hashable:
    return tuple([(k, tables.length(k, x), tables.has_columns(x)) for k, x in arrays.items()])
