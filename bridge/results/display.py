"""The short summary that a solution prints."""

from __future__ import annotations

from collections.abc import Mapping
from html import escape
from types import MappingProxyType

from bridge.codes import ReturnCode


class Summarised:
    engine: str
    device: str
    settings: Mapping[str, object] = MappingProxyType({})  # the method, tolerances and so on
    timing: tuple[float, float] | None = None  # seconds of compiling, and of running

    def _facts(self) -> dict[str, str]:
        raise NotImplementedError

    def _all_facts(self) -> dict[str, str]:
        facts = {**self._facts(), "engine": f"{self.engine} on {self.device}"}
        if self.timing:
            facts["time"] = "{:.3g} s compiling, {:.3g} s running".format(*self.timing)
        return facts

    def __repr__(self) -> str:
        lines = (f"  {name:<13} {fact}" for name, fact in self._all_facts().items())
        return "\n".join([type(self).__name__, *lines])

    def _repr_html_(self) -> str:
        cell = '<td style="text-align:left">{}</td>'.format
        rows = "".join(
            f"<tr><th>{escape(name)}</th>{cell(escape(fact))}</tr>"
            for name, fact in self._all_facts().items()
        )
        return f"<table><caption>{type(self).__name__}</caption>{rows}</table>"


def codes(counts: Mapping[ReturnCode, int]) -> str:
    return ", ".join(f"{count:,} {code}" for code, count in counts.items())
