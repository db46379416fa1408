"""Comparing a traced function with the Python function itself."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from bridge.graph.evaluate import evaluate
from bridge.graph.nodes import Node, inputs, ordered, substitute
from bridge.structure import Structure
from bridge.tracing.inputs import POINTS
from bridge.tracing.refusals import Untraceable
from bridge.tracing.session import Session

Points = Mapping[str, NDArray[np.float64]]

# Loose enough for a function that computes in Float32. A different model differs by far more.
TOLERANCE = 1e-5
MOST_ROUNDS = 2000  # of a loop, at a point that is checked


def impure() -> Untraceable:
    return Untraceable(
        "its result depends on earlier calls, or on something else beside its arguments",
        "A solver calls it out of order, and for steps that it then rejects. Keep what must be "
        "remembered in the state, or change p from a callback.",
    )


def endless(counts: Sequence[Node], points: Points) -> list[int]:
    """The points at which Python might never return, by the loops' counts of rounds."""
    found = evaluate(counts, points, most_rounds=MOST_ROUNDS)
    return np.flatnonzero(~(found <= MOST_ROUNDS).all(axis=-1)).tolist()


def reference(
    run: Callable[[int], NDArray[np.float64]], shape: tuple[int, int], skipped: Collection[int]
) -> NDArray[np.float64]:
    """The Python function's results at each point, with NaN where it raises.

    If it raises at all of the first, and not for the numbers' sake, so does this.
    """
    expected, errors, last = np.full(shape, np.nan), [], None
    with np.errstate(all="ignore"):
        for k in (k for k in range(len(expected)) if k not in skipped):
            try:
                expected[k] = run(k)
            except Exception as error:
                errors += [error] * (k < POINTS)
            else:
                last = k if k < POINTS else last
        if last is None:
            if errors and not _is_numerical(errors[0]):
                raise errors[0]
        elif not np.allclose(run(last), expected[last], rtol=1e-12, atol=0, equal_nan=True):
            raise impure()
    return expected


def _is_numerical(error: Exception) -> bool:
    """A domain error shows by the wordings of `math`, before Python 3.14 and since."""
    domain = isinstance(error, ValueError) and str(error).startswith(("math domain", "expected a"))
    return domain or isinstance(error, ArithmeticError)


def compare(
    roots: Sequence[Node],
    points: Points,
    expected: NDArray[np.float64],
    session: Session,
    structure: Structure,
) -> None:
    # NaN and inf are not compared: products here drop exact zeros, and Python's do not.
    kept, first = (np.isfinite(x).any(axis=-1) for x in (expected, expected[:POINTS]))
    points, expected = {name: x[kept] for name, x in points.items()}, expected[kept]
    got, finite = evaluate(roots, points, most_rounds=MOST_ROUNDS), np.isfinite(expected)
    with np.errstate(all="ignore"):
        miss = np.where(finite, np.abs(got - expected), 0)
        allowed = TOLERANCE * np.where(finite, np.abs(expected), 0)
        if (miss <= allowed).all():
            return
        allowed += _sensitivity(roots, points, got)
        for node in session.slack.keys() & set(ordered(roots)):
            moved = substitute(roots, {node: node + session.slack[node]})
            allowed += 2 * np.nan_to_num(abs(evaluate(moved, points, None, MOST_ROUNDS) - got))
    for k, slot in np.argwhere(~(miss <= allowed)):
        here = {name: x[k] for name, x in points.items()}
        failed = evaluate([session.failure], here, None, MOST_ROUNDS).any()
        for guard, error in session.accidents.items() if failed else ():
            in_loop = any(x.attr[0] not in here for x in inputs([guard]))
            if in_loop or evaluate([guard], here, None, MOST_ROUNDS).any():
                raise session.only_in_tracing(error)
        # A further point may lie beyond a function's range. A solve that gets there fails.
        if k >= first.sum() and not (failed or np.isfinite(got[k, slot])):
            continue
        at = ", ".join(f"{name} = {np.array2string(x, threshold=8)}" for name, x in here.items())
        raise Untraceable(
            f"its translation gives {got[k, slot]:.9g} for {structure.names[slot]} where Python "
            f"gives {expected[k, slot]:.9g}, at {at}",
            "Look for an array entry that is never set, an array of integers that is assigned a "
            "fraction, library code that changes its argument, or what a copy of p lacks.",
        )


def _sensitivity(
    roots: Sequence[Node], points: Points, got: NDArray[np.float64]
) -> NDArray[np.float64]:
    """How far rounding could move each result, through cancellation or across a jump."""
    # Enough draws that one is likely to cross a jump close by.
    draw = np.random.default_rng(0).uniform
    moved = {name: x * (1 + 1e-6 * draw(-1, 1, (8, *x.shape))) for name, x in points.items()}
    spread = np.fmax.reduce(np.abs(evaluate(roots, moved, None, MOST_ROUNDS) - got))
    # A transform's rounding errors are relative to its largest entry, even in one that is zero.
    # Those of a spline or a root that passes through zero are relative to its usual size.
    sizes = np.where(np.isfinite(got), np.abs(got), 0)
    floor = 1e-13 * sizes.max(axis=-1, keepdims=True) + 1e-9 * np.median(sizes, axis=0)
    return 2 * np.nan_to_num(spread, posinf=0) + floor
