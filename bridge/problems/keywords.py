"""The keywords of a solve: one table of their types, defaults, checks and meanings."""

import copy
import inspect
import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, TypeAlias, TypedDict, TypeVar, cast

import numpy as np

from bridge import checks
from bridge.errors import BridgeTypeError, describe
from bridge.problems.callbacks import Callback, CallbackSet, check_function, flattened
from bridge.problems.keep import Keep
from bridge.structure import ArrayPartition
from bridge.structure.arrays import is_foreign, to_numpy

F = TypeVar("F", bound=Callable[..., object])
Numbers: TypeAlias = Sequence[float] | np.ndarray
Times: TypeAlias = Numbers | Callable[[Any], Numbers]  # a function of p gives each member its own
Tolerance: TypeAlias = float | Numbers | Mapping[str, float | Numbers] | ArrayPartition
# SciML's "stratonovich" is no mere hint: it asks for another equation.
HINTS = {"auto", "stiff", "nonstiff", "interpolant", "memorybound", "additive", "commutative"}
MOST_STEPS = 2**31 - 1  # kernels count them in 32 bits


@dataclass(frozen=True)
class Keyword:
    """`read(name, value)` checks a value, and gives a form that shares nothing with the user's."""

    meaning: str
    read: Callable[[str, Any], object]
    default: object = None  # None where it follows from the problem or from other keywords
    ensembles_only: bool = False


def _copied(name: str, value: object) -> object:
    """For what can be checked only beside the problem, or beside the file system."""
    value = to_numpy(value) if is_foreign(value) else value
    return copy.deepcopy(value) if isinstance(value, Sized) else value


def _step(name: str, value: object) -> float:
    """Its sign says nothing that tspan does not."""
    return checks.positive(name, abs(checks.as_float(value, f"{name} must be a number", value)))


def _step_count(name: str, value: object) -> int:
    return MOST_STEPS if checks.same(value, math.inf) else checks.whole(name, value)


def read_times(name: str, value: object) -> Times:
    return value if callable(value) else checks.times(name, value)


def read_saveat(name: str, value: object) -> float | Times:
    listed = callable(value) or getattr(value, "ndim", hasattr(value, "__len__"))
    return read_times(name, value) if listed else checks.positive(name, value)


def _keep(name: str, value: object) -> Keep:
    if not isinstance(value, Keep):
        raise BridgeTypeError(
            "keep must be de.AcrossTrajectories(), de.OverTime(...) or de.AtEvents(...); "
            f"got {describe(value)}."
        )
    return value


def _function(name: str, value: object) -> object:
    check_function(name, value, " of (u, p, t)")
    return value


def _inputs(name: str, value: Any) -> str | tuple[str | int, ...]:
    if isinstance(value, str):
        return value
    if type(value) in (list, tuple) and value and {str, int}.issuperset(map(type, value)):
        return tuple(value)  # as below, in a tenth of the time
    # A set has no order to give the columns.
    listed = isinstance(value, Iterable) and not isinstance(value, set | frozenset)
    keys = [x.item() if isinstance(x, np.generic) else x for x in (value if listed else [value])]
    if not keys or not all(isinstance(x, str) or type(x) is int for x in keys):
        raise BridgeTypeError(
            f'{name} must be "p", "u0", or a list of names or of positions in p; '
            f"got {describe(value)}."
        )
    return tuple(keys)


def _hints(name: str, value: Any) -> tuple[str, ...]:
    listed = value if isinstance(value, list | tuple | set) else [value]
    hints = tuple(str(x).removeprefix(":") for x in listed)
    if not HINTS.issuperset(hints):
        raise BridgeTypeError(f"{name} may hold {', '.join(sorted(HINTS))}; got {describe(value)}.")
    return hints


_for_ensembles = partial(Keyword, ensembles_only=True)


class Keywords(TypedDict, total=False):
    """What `solve`, `prepare` and `value_and_grad` take. None stands for the default."""

    reltol: Annotated[
        Tolerance,
        Keyword("The relative tolerance: 1e-6, or 1e-4 in Float32, or 1e-3 for an SDE.", _copied),
    ]
    abstol: Annotated[
        Tolerance,
        Keyword("The absolute tolerance: 1e-6, or less for a component that is small.", _copied),
    ]
    adaptive: Annotated[bool, Keyword("False takes fixed steps of `dt`.", checks.flag)]
    dt: Annotated[float, Keyword("The size of the first step, or of each fixed one.", _step)]
    dtmin: Annotated[float, Keyword("The shortest step.", partial(checks.positive, zero=True), 0.0)]
    dtmax: Annotated[
        float, Keyword("The longest step.", partial(checks.positive, infinite=True), math.inf)
    ]
    maxiters: Annotated[
        int, Keyword("The most steps: a million adaptive ones, or 2**31 - 1 fixed.", _step_count)
    ]
    isoutofdomain: Annotated[
        Callable[[Any, Any, Any], object],
        Keyword(
            "A step is rejected if this function of `(u, p, t)` is true at its end.", _function
        ),
    ]
    alg_hints: Annotated[
        Sequence[str], Keyword('With no method named, ["stiff"] starts with a stiff one.', _hints)
    ]
    autodiff: Annotated[bool, Keyword("Has no effect: Jacobians are exact.", checks.flag)]
    tstops: Annotated[Times, Keyword("Times to step onto, or a function of `p`.", read_times)]
    saveat: Annotated[
        float | Times, Keyword("A spacing, a list of times, or a function of `p`.", read_saveat)
    ]
    save_everystep: Annotated[
        bool, Keyword("Whether to save each step. Otherwise it is the two ends.", checks.flag)
    ]
    save_start: Annotated[bool, Keyword("Add the start to what is saved, or drop it.", checks.flag)]
    save_end: Annotated[bool, Keyword("Add the end to what is saved, or drop it.", checks.flag)]
    save_idxs: Annotated[int | Sequence[int], Keyword("The components to save, from 1.", _copied)]
    observe: Annotated[
        Callable[[Any, Any, Any], object],
        Keyword("A function of `(u, p, t)` to save in place of the state.", _function),
    ]
    wrt: Annotated[
        str | Sequence[str | int],
        Keyword('For `sol.jacobian`: names, positions in `p` from 0, "p" or "u0".', _inputs),
    ]
    dense: Annotated[bool, Keyword("Has no effect: `sol(t)` always works.", checks.flag)]
    callback: Annotated[
        Callback | CallbackSet | Sequence[Callback],
        Keyword("The events.", lambda name, value: tuple(flattened(value))),
    ]
    keep: Annotated[Keep, Keyword("A summary to keep in place of whole paths.", _keep)]
    seed: Annotated[int, Keyword("Fixes the noise, or the jumps.", partial(checks.whole, least=0))]
    engine: Annotated[
        str, Keyword('"builtin" or "julia", in place of the variable BRIDGE_ENGINE.', _copied)
    ]
    threads: Annotated[int, Keyword("The most cores to use.", checks.whole)]
    progress: Annotated[bool, Keyword("Whether a long ensemble shows a bar.", checks.flag, True)]
    trajectories: Annotated[int, _for_ensembles("The size of an ensemble.", checks.whole)]
    batch_size: Annotated[int, _for_ensembles("The trajectories in a chunk.", checks.whole)]
    store: Annotated[str | os.PathLike[str], _for_ensembles("A Zarr store to stream to.", _copied)]
    overwrite: Annotated[bool, _for_ensembles("Replace a store that exists.", checks.flag)]
    on_device: Annotated[bool, _for_ensembles("Leave the result on the GPU.", checks.flag)]


KEYWORDS: dict[str, Keyword] = {k: x.__metadata__[0] for k, x in Keywords.__annotations__.items()}
DEFAULTS = cast(Keywords, {k: x.default for k, x in KEYWORDS.items() if x.default is not None})


def check_names(caller: str, given: Collection[str], also: Collection[str] = ()) -> None:
    if not all(map(KEYWORDS.__contains__, given)):
        checks.accepted_keywords(caller, given, {*KEYWORDS, *also})


def read_keywords(caller: str, given: Mapping[str, object]) -> Keywords:
    """Those that are not None, checked."""
    check_names(caller, given)
    return cast(Keywords, {k: KEYWORDS[k].read(k, x) for k, x in given.items() if x is not None})


def takes_keywords(function: F) -> F:
    """Spell out a function's `**keywords: Unpack[Keywords]` for `help` and `inspect`."""
    signature, lines = inspect.signature(function), []
    *parameters, _ = signature.parameters.values()
    for name, keyword in KEYWORDS.items():
        kind, hint = inspect.Parameter.KEYWORD_ONLY, Keywords.__annotations__[name].__origin__
        parameters.append(inspect.Parameter(name, kind, default=keyword.default, annotation=hint))
        lines += [name, f"    {keyword.meaning}"]
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    function.__doc__ = (inspect.getdoc(function) or "").replace("**keywords", "\n".join(lines))
    return function
