"""Calls to anything that is not the user's own Python code."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from types import MethodDescriptorType, WrapperDescriptorType

import numpy as np

from bridge.structure.arrays import is_pandas
from bridge.structure.discover import is_record
from bridge.tracing.interpreter import calls
from bridge.tracing.interpreter.heap import heap, owner_of
from bridge.tracing.interpreter.locations import Attribute, writable
from bridge.tracing.library import (  # noqa: F401 (these register their functions)
    bessel,
    containers,
    creation,
    foreign,
    fourier,
    labelled,
    linear,
    linear_maps,
    maths,
    matrices,
    python,
    reductions,
    rotations,
    searches,
    special,
    surfaces,
    tables,
    ufuncs,
)
from bridge.tracing.library.registry import ALWAYS, FUNCTIONS, UFUNCS, identify, public_name
from bridge.tracing.refusals import Untraceable, traced_shape, unsupported
from bridge.tracing.session import session
from bridge.tracing.values import Function, Keywords, Value
from bridge.tracing.values.arrays import (
    Array,
    Masked,
    as_array,
    concrete,
    counted,
    has_bools,
    is_traced,
    number,
    objects,
    type_of,
    wrapped,
)
from bridge.tracing.values.matrix import Matrix
from bridge.tracing.values.scalars import Real
from bridge.tracing.values.sparse import Sparse, is_sparse

_WRITE_TO_FIRST = {
    *("numpy.copyto", "numpy.put", "numpy.place", "numpy.putmask", "numpy.fill_diagonal"),
    *("numpy.put_along_axis", "numpy.ufunc.at", "heapq.heappush", "heapq.heappop"),
    *("bisect.insort_right", "bisect.insort_left"),
}
_WRITING_METHODS = {"fill", "sort", "put", "partition", "resize", "__setitem__"}
_GENERATORS = {"Random", "SystemRandom", "RandomState", "Generator"}
_RANDOM = ("torch.rand", "torch.normal", "cupy.random.", "secrets.", "posix.urandom", "nt.urandom")
_COPIES = ("builtins.list", "builtins.dict", "builtins.set", "collections.", "copy.", "numpy.")
_NO_ARRAY = np.empty(0)


def call_library(function: Function, args: Sequence[Value], keywords: Keywords) -> Value:
    # The commonest call by far, in loops over states.
    is_unary = type(function) is np.ufunc and len(args) == function.nin == 1 and not keywords
    if is_unary and type(args[0]) is Real and function.__name__ in UFUNCS:
        return UFUNCS[function.__name__](number(args[0]))
    if isinstance(function, MethodDescriptorType | WrapperDescriptorType) and args:
        if function is object.__setattr__:
            return Attribute(*args[:2]).assign(args[2])
        function, args = function.__get__(args[0]), args[1:]
    names, owner = identify(function)
    if isinstance(owner, list | dict | set | deque) and owner is not function:
        return containers.call_method(owner, function.__name__, args, keywords)
    selves = () if owner is None else (owner,)
    if always := next((ALWAYS[name] for name in names if name in ALWAYS), None):
        return always(*selves, *args, **keywords)
    if substitute := foreign.equivalent(names[0]):
        return substitute(*args, **keywords)
    _refuse_randomness(names[0], owner)

    args = [heap().resolve_deep(x) for x in args]
    keywords = {key: heap().resolve_deep(x) for key, x in keywords.items()}
    for x in args:
        calls.require_own_iterator(x)
    traced = is_traced((*args, *keywords.values()))
    package, _, short = names[0].rpartition(".")
    passes_on = (
        package == "numpy"
        and short in labelled.SKIP_NAN
        and any(is_pandas(x, "Series") for x in args[:1])
    )
    form = (passes_on or package.startswith("pandas")) and labelled.FORMS.get(short)
    if form and (traced or is_traced(owner)):
        return _attempt(partial(form, *selves), True, function, names[0], args, keywords)
    if isinstance(owner, np.matrix) and traced:
        return getattr(Matrix(owner), function.__name__)(*args)
    if isinstance(owner, np.ndarray):
        written = function.__name__ in _WRITING_METHODS
        owner = writable(owner, traced) if written else heap().resolve(owner)
        function = getattr(as_array(owner) if traced and written else owner, function.__name__)
        if traced and not written and hasattr(np, function.__name__) and "shape" not in names[0]:
            return call_library(getattr(np, function.__name__), [owner, *args], keywords)
    _prepare_outputs(function, names[0], args, keywords, traced)

    if is_traced((*args, *keywords.values())):
        result = _with_traced(function, names, owner, args, keywords)
    else:
        result = _natively(function, names[0], args, keywords)
    return _noted(result, names[0], [owner, *args, *keywords.values()])


def _refuse_randomness(name: str, owner: object) -> None:
    drawn = type(owner).__name__ in _GENERATORS and id(owner) not in session().tree.current.born
    if drawn or name.startswith(_RANDOM) or name.endswith(".rvs"):
        raise Untraceable(
            "this draws a random number, so the result is no function of the state and the time",
            "Draw it beforehand and pass it in p, or write the model as a stochastic equation.",
        )


def _prepare_outputs(
    function: Function, name: str, args: list[Value], keywords: dict[str, Value], traced: bool
) -> None:
    """Swap the arrays that the call writes to for ones that can take what it writes."""
    if name in _WRITE_TO_FIRST:
        args[0] = writable(args[0], traced)
    if isinstance(function, np.ufunc) and len(args) == function.nin + 1:
        keywords["out"] = args.pop()
    for key in ("out", "output"):
        target = keywords.get(key)
        target = target[0] if type(target) is tuple and len(target) == 1 else target
        if isinstance(target, np.ndarray):
            keywords[key] = writable(target, traced)


def _noted(result: object, name: str, inputs: list[Value]) -> Value:
    """Mark the result as new, where it certainly is."""
    seeded = type(result).__name__ in _GENERATORS and any(isinstance(x, int) for x in inputs)
    if seeded or name == "types.SimpleNamespace" or (name == "copy.copy" and is_record(result)):
        return session().tree.created(result)
    makes = isinstance(result, Iterator | np.ndarray) or name.startswith(_COPIES)
    makes = makes or name.endswith(".tolist")
    if makes and not any(owner_of(x) is owner_of(result) for x in inputs):
        calls.note_created(result)
        joined = type(result) is Array and name.startswith("numpy.") and is_traced(inputs)
        if joined and has_bools(result) and type_of(result) is not bool:
            objects(result).flat[:] = list(map(counted, objects(result).flat))
    return result


def _natively(function: Function, name: str, args: Sequence[Value], keywords: Keywords) -> Value:
    try:
        return wrapped(function(*args, **keywords))
    except Untraceable as refusal:
        # Such as a root finder, whose callback closes over the state.
        if refusal.place or not name.startswith("scipy."):
            raise
        raise unsupported(name) from None


def _with_traced(
    function: Value, names: list[str], owner: Value, args: list[Value], keywords: dict[str, Value]
) -> Value:
    if isinstance(function, np.ufunc):
        return ufuncs.apply(function, "__call__", args, keywords)
    if isinstance(owner, np.ufunc):
        return ufuncs.apply(owner, function.__name__, args, keywords)
    if is_sparse(owner) or type(owner) is Sparse:
        others = [Sparse.of(x) if is_sparse(x) else x for x in args]
        return getattr(Sparse.of(owner), function.__name__)(*others)
    for name in names:
        if name in FUNCTIONS:
            form = FUNCTIONS[name] if owner is None else partial(FUNCTIONS[name], owner)
            return _attempt(form, True, function, names[0], args, keywords)
    return _attempt(function, False, function, names[0], args, keywords)


def apply_function(function: Function, args: Sequence[Value], keywords: Keywords) -> Value:
    """A NumPy function that was given a traced value by code that runs natively.

    That code may go on to write to the result, as `np.roll` does to its `empty_like`.
    """

    def default(*args: object, **keywords: object) -> Value:
        if Masked in map(type, args):
            raise NotImplementedError
        return _NO_ARRAY.__array_function__(function, (np.ndarray,), args, keywords)

    name = public_name(function)
    form = FUNCTIONS.get(name, default)
    result = _attempt(form, name in FUNCTIONS, function, name, args, keywords)
    return _noted(result, name, [*args, *keywords.values()])


def _attempt(
    traced_form: Function,
    ours: bool,
    function: Function,
    name: str,
    args: Sequence[Value],
    keywords: Keywords,
) -> Value:
    """The traced form; failing that, the function itself, if its arguments can be frozen.

    A form that is not `ours` is the library's own code, run on traced values in the hope that it
    only does arithmetic on them.
    """
    try:
        if ours and "out" in keywords:
            rest = {key: x for key, x in keywords.items() if key != "out"}
            return ufuncs.store(traced_form(*args, **rest), keywords["out"])
        return wrapped(traced_form(*args, **keywords))
    except Untraceable as refusal:
        if ours or name.startswith(("builtins.", "bridge.")) or refusal.place:
            raise
    except Exception as error:
        if ours and not isinstance(error, TypeError | NotImplementedError):
            raise
    try:
        known = concrete(list(args), name), {k: concrete(x, name) for k, x in keywords.items()}
    except Untraceable:
        if any(Masked in map(type, x if type(x) in (list, tuple) else [x]) for x in args):
            raise traced_shape() from None
        raise unsupported(name.removeprefix("builtins.")) from None
    result = function(*known[0], **known[1])
    target = keywords.get("out", keywords.get("output"))
    return ufuncs.store(result, target) if isinstance(target, np.ndarray) else result
