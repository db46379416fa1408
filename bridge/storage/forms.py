"""The plain form of problems and results: each object is `restore(version, kind, fields)`.

The kinds and fields that are spelled out here are the file format, whatever the classes are called
or hold. To change them, raise FORMAT, and let `restore` bring the fields of older ones up to date.
"""

from __future__ import annotations

import copyreg
from collections import namedtuple
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from bridge.codes import ReturnCode
from bridge.engines import interface
from bridge.engines.interface import Batch, Request, Result, distinct, spread
from bridge.errors import BridgeValueError
from bridge.gradients import Gradient
from bridge.graph import nodes
from bridge.graph.model import Model, from_listing
from bridge.problems import (
    algorithms,
    callbacks,
    foreign,
    implicit_and_delay,
    keep,
    problems,
    second_order,
)
from bridge.problems import callback_library as library
from bridge.problems import jump_problems as jumps
from bridge.problems.ensembles import EnsembleProblem
from bridge.problems.grids import Axis, Grid
from bridge.problems.layout import Layout
from bridge.problems.scipy_function import ArgsType, SciPyFunction, args_type
from bridge.results import FORMAT, analysis, summaries
from bridge.results.compact import Compact, Varied
from bridge.results.ensembles import EnsembleSolution, Trajectories
from bridge.results.inputs import NO_LABELS, Labels
from bridge.results.run import Failures, Run, Variant
from bridge.results.sampled import Partitions
from bridge.results.solutions import Solution, Stats
from bridge.structure import ArrayPartition, Structure, fields, to_numpy

Fields: TypeAlias = dict[str, Any]
FUNCTIONS = {"terminate_b": callbacks.terminate_b, "no_effect": callbacks.no_effect}

_builders: dict[str, Callable[..., object]] = {"function": lambda name: FUNCTIONS[name]}
_readers: dict[type, Callable[[Any], Form]] = {}


def restore(version: int, kind: str, fields: Fields) -> object:
    check_format(version)
    return _builders[kind](**{name: _built(value) for name, value in fields.items()})


def _built(value: object) -> object:
    """`copy.copy` hands the fields over as they are, with forms still among them."""
    if type(value) is tuple:
        return tuple(map(_built, value))
    return restore(*value.__reduce__()[1]) if isinstance(value, Form) else value


restore.__module__ = "bridge.storage"


def check_format(version: int) -> None:
    if version > FORMAT:
        raise BridgeValueError(
            f"This was stored in format {version}, by a newer bridge; this one reads formats up to "
            f"{FORMAT}. Upgrade bridge."
        )


@dataclass
class Form:
    """Pickles as the object that it describes."""

    kind: str
    fields: Fields

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (FORMAT, self.kind, {k: _plain(x) for k, x in self.fields.items()})


class Missing:
    """Its subclasses stand for functions and classes that a file names and this process lacks."""

    def __new__(cls, *arguments: object, **keywords: object) -> Missing:
        raise BridgeValueError(
            f"The file refers to {cls.__module__}.{cls.__name__}, which was not found when it was "
            "loaded. Define or install that before de.load."
        )


def _plain(value: object) -> object:
    if type(value) is tuple:
        return tuple(map(_plain, value))
    for name, function in FUNCTIONS.items():
        if value is function:
            return Form("function", {"name": name})
    # Public objects are left to pickle itself, which keeps one that occurs twice as one.
    internal = type(value) in _readers and type(value) not in copyreg.dispatch_table
    return _readers[type(value)](value) if internal else value


def _internal(kind: str, cls: type, read: str | Callable[[Any], Fields], build: Any = None) -> None:
    """`read` gives an object's fields, or lists its attributes. `build` takes them as keywords."""

    def form(value: object) -> Form:
        if isinstance(read, str):
            return Form(kind, {name: getattr(value, name) for name in read.split()})
        return Form(kind, read(value))

    _readers[cls], _builders[kind] = form, build or cls


def _public(kind: str, cls: type, read: str | Callable[[Any], Fields], build: Any = None) -> None:
    """These have their plain form wherever they occur. Internal ones still go whole to workers."""
    _internal(kind, cls, read, build)
    copyreg.pickle(cls, lambda value: _readers[cls](value).__reduce__())  # type: ignore[arg-type]


def _by_attributes(names: str, *classes: type) -> None:
    """Public kinds, under their classes' names, that are not made through their constructors."""
    for cls in classes:
        _public(cls.__name__, cls, names, partial(_with_attributes, cls))


def _with_attributes(cls: type, **attributes: object) -> Any:
    value: object = object.__new__(cls)
    for name, attribute in attributes.items():
        object.__setattr__(value, name, attribute)
    return value


# The structures of u0 and p


def _container_fields(field: fields.Container) -> Fields:
    return {
        **{name: getattr(field, name) for name in ("path", "start", "size")},
        "cls": None if field.cls is ArrayPartition else field.cls,
        "children": tuple(field.children.items()),
        **({"default_factory": field.default_factory} if isinstance(field, fields.Keyed) else {}),
    }


def _container(kind: Any, cls: type | None, children: Any, **rest: object) -> object:
    children = dict(children)
    if cls and issubclass(cls, Missing):
        # The values of a result should not be lost for want of the class of its p.
        named = kind is fields.Items and all(isinstance(key, str) for key in children)
        like = {fields.Record: SimpleNamespace, fields.Items: tuple}.get(kind, dict)
        cls = namedtuple(cls.__name__, children, rename=True) if named else like  # type: ignore[misc]
    return kind(cls=cls or ArrayPartition, children=children, **rest)


_internal("Structure", Structure, "root")
_internal("Numbers", fields.Numbers, "path start size shape dtype labels matrix")
_internal("Setting", fields.Setting, "path start size value route")
for _kind, _cls in {
    "Items": fields.Items,
    "Keyed": fields.Keyed,
    "Labelled": fields.Labelled,
    "Record": fields.Record,
    "Partition": fields.Partition,
}.items():
    _internal(_kind, _cls, _container_fields, partial(_container, _cls))
_internal("Layout", Layout, "state columns scalar observed inputs")
_by_attributes("x", ArrayPartition, Partitions)


# Traced functions


def _model_fields(model: Model) -> Fields:
    rows, outputs = model.listing()
    plain = {name: getattr(model, name) for name in ("states", "parameters", "data", "frozen")}
    return {**plain, "rows": tuple(rows), "outputs": outputs}


_internal("Model", Model, _model_fields, from_listing)
_internal("Table", nodes.Table, "values")
_internal("Noise", interface.Noise, "kind processes")
_internal("TracedProblem", interface.TracedProblem, "model state parameters dtype u0 p tspan noise")


# Problems


def _definition(cls: type, more: str = "") -> None:
    """Of what `de.jit` left on it, only the trace is stored."""
    names = f"f keywords g noise noise_rate_prototype single {more}".split()

    def read(definition: problems.Definition) -> Fields:
        traced = definition.traced and definition.traced.base
        return {**{name: getattr(definition, name) for name in names}, "traced": traced}

    def build(traced: interface.TracedProblem | None, **rest: object) -> object:
        from bridge.solving.model import Jitted  # which brings the tracer with it

        return cls(traced=traced and Jitted(traced), **rest)

    _internal(cls.__name__, cls, read, build)


_definition(problems.Definition)
_definition(implicit_and_delay.DAEDefinition, "du0 differential_vars")
_definition(implicit_and_delay.DDEDefinition, "h constant_lags dependent_lags")
_PROBLEM = "definition u0 p tspan"
_by_attributes(_PROBLEM, problems.ODEProblem, problems.SDEProblem, problems.SteadyStateProblem)
_by_attributes(_PROBLEM, implicit_and_delay.DAEProblem, implicit_and_delay.DDEProblem)
_by_attributes(_PROBLEM, jumps.DiscreteProblem, jumps.JumpProblem)
_by_attributes("rate affect_b", jumps.ConstantRateJump, jumps.VariableRateJump)
_by_attributes("", jumps.Direct, jumps.PureLeaping, jumps.SSAStepper, jumps.SimpleTauLeaping)
_by_attributes("rates param_idxs reactant_stoich net_stoich scale_rates", jumps.MassActionJump)
_by_attributes("rate c numjumps", jumps.RegularJump)
_by_attributes("jumps", jumps.JumpSet)
_by_attributes("epsilon", jumps.SimpleExplicitTauLeaping)
_public("ODEFunction", problems.ODEFunction, "f mass_matrix")
_public("SciPyFunction", SciPyFunction, "fun tfirst vectorized")
_public("ArgsType", ArgsType, lambda cls: {"names": cls._fields}, args_type)
_public("WienerProcess", problems.WienerProcess, "t0 W0 Z0")
_by_attributes("axes", Grid)
_public(
    "EnsembleProblem",
    EnsembleProblem,
    "prob prob_func grid arrays output_func reduction u_init",
    lambda arrays, **rest: EnsembleProblem(**arrays, **rest),
)
_public("DiscreteCallback", callbacks.DiscreteCallback, "condition affect_b save_positions")
_public(
    "ContinuousCallback",
    callbacks.ContinuousCallback,
    "condition affect_b affect_neg_b save_positions interp_points",
)
_public("PresetTimeCallback", callbacks.PresetTimeCallback, "tstops affect_b save_positions")
_by_attributes("callbacks", callbacks.CallbackSet, library.VectorContinuousCallback)
_by_attributes(
    "affect_b dt phase initial_affect final_affect save_positions", library.PeriodicCallback
)
_by_attributes("abstol reltol min_t", library.TerminateSteadyState)
_by_attributes("u save abstol scalefactor", library.PositiveDomain)
_by_attributes(
    "save_func saved_values saveat save_everystep save_start save_end tdir", library.SavingCallback
)
_by_attributes("t saveval", library.SavedValues)
for _class in (second_order.Dynamical, second_order.DynamicalInPlace):
    _public(_class.__name__, _class, "f1 f2")
_public("ConditionEntry", library.Entry, "condition size k")
_public("ToldEffect", library.Told, "affect crossed")
_public("AcrossTrajectories", keep.AcrossTrajectories, "")
_public("OverTime", keep.OverTime, "g window")
_public("AtEvents", keep.AtEvents, "callback last g")
_public("MethodOfSteps", implicit_and_delay.MethodOfSteps, "alg")
_public("DynamicSS", algorithms.DynamicSS, "alg")
for _name, _class in {**vars(algorithms), **vars(foreign)}.items():
    if isinstance(_class, type) and issubclass(_class, algorithms.Algorithm):
        _julia = issubclass(_class, foreign.JuliaAlgorithm)
        _names = "stiff" if issubclass(_class, algorithms.Automatic) else ""
        _public(_name, _class, "value name kind adaptive" if _julia else _names)
for _name in ("CPU", "CUDABackend", "EnsembleSerial", "EnsembleThreads"):
    _public(_name, getattr(algorithms, _name), "")
for _name in ("EnsembleGPUKernel", "EnsembleGPUArray"):
    _public(_name, getattr(algorithms, _name), "backend")


# Solved trajectories

_INPUTS = ("u0", "p", "tspan", "abstol", "grid", "stops", "labels", "numbers", "variants")


def _result_fields(result: Result) -> Fields:
    names = ("final", "t_final", "counts", "saved", "kept")
    ragged = result.ragged and result.ragged.compact(result.lengths)
    return {**{name: to_numpy(getattr(result, name)) for name in names}, "ragged": ragged}


def _run_form(run: Run, row: int | None = None) -> Form:
    """Of all trajectories, or of one with nothing of the others."""
    which = slice(None) if row is None else slice(row, row + 1)
    batch: Any = Compact.of(run.batch) if row is None else run.batch[which]
    models, variants = run.job.variants, run.variants
    labels, history = run.labels, run.history or ((run.settings()[0], ()),)
    if row is not None:
        labels, history = NO_LABELS, ((history[run.attempts(which)[0]][0], ()),)
    if row is not None and models:
        models = (models[batch.variants[0]],)
        batch = replace(batch, variants=np.zeros(1, np.int32))
        variants = variants and (replace(run.variant(row), rows=np.zeros(1, int)),)
    return Form(
        "Run",
        {
            "request": run.job.request,
            "models": models,
            "batch": batch,
            "result": run.result[which],
            "variants": variants,
            "labels": labels,
            "history": history,
            **{x: getattr(run, x) for x in ("layout", "parameters", "engine", "device", "kept")},
        },
    )


def _run(request: Request, models: tuple[Model | Request, ...], **rest: Any) -> Run:
    from bridge.solving.job import Job  # which brings the engines with it

    if "history" not in rest:  # Format 1. Its sol(t) must take the steps that its solve took.
        request = replace(request, options=replace(request.options, high_orders=False))
    run = Run(Job(request, rest["engine"], len(rest["batch"]), models), **rest)
    if not run.history:
        method = request.algorithm.name if request.algorithm else "default"
        run.history = ((run.settings()[0] | {"method": method, "bridge_version": "unknown"}, ()),)
    return run


_builders["Run"] = _run
# Where it ran is left out, so that a result from a GPU can be solved again without one.
_internal(
    "Request",
    Request,
    "model dtype algorithm options events noise keep alone whole",
    partial(Request, ensemble=None, threads=None),
)
_internal(
    "Options",
    interface.Options,
    "adaptive dt dtmin dtmax maxiters reltol saving seed span default_abstol high_orders",
)
_internal("NoiseKey", interface.NoiseKey, "seed", interface.NoiseKey.of)
_internal("Saving", interface.Saving, "start end grid steps effects steady columns")
_internal("Event", interface.Event, "kind save_before save_after up down")
_internal("Kept", interface.Kept, "kind size event window")
_internal("Whole", interface.Whole, "prob base callbacks reason")
_internal(
    "Batch",
    Batch,
    lambda batch: {"count": len(batch), **{x: distinct(getattr(batch, x)) for x in _INPUTS}},
    lambda count, **rows: Batch(**{name: spread(x, count) for name, x in rows.items()}),
)
_internal("Result", Result, _result_fields)
_internal("Ragged", interface.Ragged, "times rows starts")
_internal("Variant", Variant, "structure slots rows")
_internal("Compact", Compact, "rest p")
_internal("Varied", Varied, "first slots values")
_internal("Labels", Labels, "levels columns")
_public("Failures", Failures, "numbers request variants batch state engine")
_internal("Axis", Axis, "name place values")
_builders["Timing"] = lambda compiling, running: (compiling, running)


# Results


def _solution(kind: str, cls: type, read: Callable[[Any], Fields]) -> None:
    """`read` gives the arguments of `cls`."""

    def build(
        engine: str, device: str, timing: tuple[float, float] | None, **arguments: object
    ) -> object:
        settings = arguments.pop("settings", None)
        sol = cls(**arguments)
        sol.engine, sol.device, sol.timing = engine, device, timing
        if settings:
            sol.settings = settings
        return sol

    def fields(sol: Any) -> Fields:
        own = {} if hasattr(sol, "_run") else {"settings": dict(sol.settings)}
        return read(sol) | own | {x: getattr(sol, x) for x in ("engine", "device", "timing")}

    _public(kind, cls, fields, build)


_solution("Solution", Solution, lambda sol: {"run": _run_form(sol._run, sol._row), "index": 0})
_solution(
    "EnsembleSolution",
    EnsembleSolution,
    lambda sol: {"run": _run_form(sol._run), "axes": tuple(sol._axes)},
)
_solution(
    "AcrossSolution",
    summaries.AcrossSolution,
    lambda sol: {
        **{name: getattr(sol, name) for name in ("t", "count", "tally")},
        "flat": list(sol._flat.values()),
        "layout": sol._layout,
    },
)
_solution(
    "ReducedSolution",
    summaries.ReducedSolution,
    lambda sol: {"u": sol.u, "converged": sol.converged, "tally": sol.tally},
)
_solution(
    "OutputSolution",
    summaries.OutputSolution,
    lambda sol: {"u": sol.u, "tally": sol.tally, "result": sol._result, "state": sol._state},
)
_public("Trajectories", Trajectories, lambda paths: {"run": _run_form(paths._run)})
_public("ReturnCode", ReturnCode, "value")
_public("Stats", Stats, "naccept nreject nf")
_public("Gradient", Gradient, "u0 p retcodes success mode engine device")
_public("Series", analysis.Series, "t u")
_by_attributes("t num_monte u v med qlow qhigh", analysis.EnsembleSummary)
