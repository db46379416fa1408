"""A workload's equations as text, for the peers that compile a language of their own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

from workloads import Workload

Lines = list[tuple[str, str]]  # names, and their expressions


def _operator(form: str) -> Callable[[Term, Term | float], Term]:
    def apply(self: Term, other: Term | float) -> Term:
        operand = other if isinstance(other, Term) else f"({other!r})"
        term = Term(f"({form.format(self, operand)})", self.lines)
        return term.named() if "/" in form else term

    return apply


@dataclass
class Term:
    """Quotients and calls get names, so that no peer has to notice that they repeat."""

    text: str
    lines: Lines

    __add__, __sub__, __mul__, __truediv__ = (_operator(f"{{0}} {x} {{1}}") for x in "+-*/")
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_operator(f"{{1}} {x} {{0}}") for x in "+-*/")

    def __neg__(self) -> Term:
        return Term(f"(-{self})", self.lines)

    def __pow__(self, power: int) -> Term:
        return self if power == 1 else self * self ** (power - 1)

    def __str__(self) -> str:
        return self.text

    def named(self, function: str = "") -> Term:
        self.lines.append((f"w{len(self.lines)}", f"{function}({self})"))
        return Term(self.lines[-1][0], self.lines)


def names(letter: str, count: int) -> str:
    return ", ".join(f"{letter}{k}" for k in range(count))


def written(workload: Workload) -> tuple[Lines, list[str]]:
    """What to compute first, and then each slope. They read x0, x1, ... and p0, p1, ..."""
    lines: Lines = []
    u = [Term(f"x{k}", lines) for k in range(len(workload.u0))]
    p = [Term(f"p{k}", lines) for k in range(workload.rows(1).size)]
    maths = SimpleNamespace(exp=lambda x: x.named("exp"), sqrt=lambda x: x.named("sqrt"))
    return lines, list(map(str, workload.f(u, p, None, maths)))
