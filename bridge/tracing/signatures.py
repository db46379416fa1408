"""Telling f(u, p, t) from f(du, u, p, t) by the arguments that it takes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import NamedTuple

from bridge.errors import BridgeError, BridgeTypeError, describe
from bridge.tracing import reports
from bridge.tracing.user_code import python_function

TIMES = {"t", "time", "times", "tt", "t0"}
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Signature(NamedTuple):
    """The positional names, how many are required, and whether any number more is taken."""

    names: list[str]
    required: int
    open_ended: bool

    @classmethod
    def of(cls, f: Callable[..., object]) -> Signature:
        if not callable(f):
            raise BridgeTypeError(
                f"f must be a function f(u, p, t) or f(du, u, p, t); got {describe(f)}."
            )
        f = python_function(f)
        try:
            # A decorator's own signature counts, unless it only passes its arguments on.
            given = inspect.signature(f, follow_wrapped=False).parameters.values()
            if any(x.kind is x.VAR_POSITIONAL for x in given):
                given = inspect.signature(f).parameters.values()
        except ValueError:
            return cls([], 0, True)
        positional = [x for x in given if x.kind in _POSITIONAL]
        required = sum(x.default is x.empty for x in positional)
        open_ended = any(x.kind is x.VAR_POSITIONAL for x in given)
        return cls([x.name for x in positional], required, open_ended)

    def name(self, position: int) -> str:
        return self.names[position].strip("_") if position < len(self.names) else ""

    @property
    def in_place(self) -> bool:
        times = [k for k in range(len(self.names)) if self.name(k) in TIMES]
        return self.required == 4 or (self.required < 4 and times == [3])

    @property
    def ends_with_time(self) -> bool:
        return self.name(2 + self.in_place) in TIMES

    @property
    def early_time(self) -> int | None:
        """Which of the first two arguments is named like the time, if the last is not."""
        return next((k for k in (0, 1) if self.name(k) in TIMES and not self.ends_with_time), None)

    @property
    def fits(self) -> bool:
        if self.in_place:
            return self.ends_with_time or self.name(2) not in TIMES or self.early_time is not None
        return self.required < 4 and (len(self.names) >= 3 or self.open_ended)


def fills(f: Callable[..., object], arguments: str) -> bool:
    """Whether a function of four `arguments` has the array to fill before them."""
    names, required, open_ended = Signature.of(f)
    if required > 5 or (len(names) < 4 and not open_ended):
        raise BridgeTypeError(
            f"f must take ({arguments}), or before those an array to fill; "
            f"got ({', '.join(names)})."
        )
    return required == 5


def is_in_place(f: Callable[..., object]) -> bool:
    """Whether f is f(du, u, p, t). It raises for a function that is neither that nor f(u, p, t)."""
    signature = Signature.of(f)
    if signature.early_time is not None:
        raise written_for_scipy(f, signature.early_time)
    if not signature.fits:
        raise BridgeTypeError(
            f"f must take (u, p, t) or (du, u, p, t); got ({', '.join(signature.names)})."
            f"{reports.shown(reports.definition(f))}"
            "For a function written for solve_ivp, pass `lambda u, p, t: f(t, u, *p)`; "
            "for odeint, `lambda u, p, t: f(u, t, *p)`."
        )
    return signature.in_place


def written_for_scipy(f: Callable[..., object], time_at: int, sign: str = "") -> BridgeError:
    """`sign` is what gave it away, where f could also be a correct model."""
    names, required, open_ended = Signature.of(f)
    name = getattr(f, "__name__", "f")
    rest = ", *p" if required > 3 or open_ended else ", p" * (len(names) > 2)
    call = f"{name if name.isidentifier() else 'f'}({('t, u', 'u, t')[time_at]}{rest})"
    verdict = f"and {sign}, so it seems to have" if sign else "which is"
    return BridgeTypeError(
        f"f takes ({', '.join(names)}), {verdict} the order of SciPy's "
        f"{('solve_ivp', 'odeint')[time_at]}; here it must take (u, p, t)."
        f"{reports.shown(reports.definition(f))}Pass `lambda u, p, t: {call}` in its place."
        + " If its order is (u, p, t) already, call its third argument t."
        * bool(sign)
    )
