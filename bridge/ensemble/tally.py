"""How an ensemble's trajectories ended, in constant memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from bridge.codes import TERMINATED, ReturnCode
from bridge.engines.interface import Array, distinct
from bridge.errors import warn

FAILURES_NAMED = 5
_SUCCESS = int(ReturnCode.Success)


class Tally:
    def __init__(self) -> None:
        self.counts: dict[int, int] = defaultdict(int)
        self.first_failed: list[int] = []

    @classmethod
    def of(cls, codes: Array, numbers: Sequence[int] | Array) -> Tally:
        tally = cls()
        tally.counts[_SUCCESS] = len(codes)
        # A GPU whose trajectories all succeeded gives a broadcast view.
        if np.count_nonzero(distinct(codes) != _SUCCESS):
            others = np.flatnonzero(codes != _SUCCESS)
            tally.counts.update(enumerate(np.bincount(codes[others]).tolist()))
            tally.counts[_SUCCESS] = len(codes) - len(others)
            failed = others[codes[others] != TERMINATED]
            tally.first_failed = [int(numbers[k]) for k in failed[:FAILURES_NAMED]]
        return tally

    def add(self, other: Tally) -> None:
        for code, count in other.counts.items():
            self.counts[code] += count
        self.first_failed = sorted(self.first_failed + other.first_failed)[:FAILURES_NAMED]

    def by_code(self) -> dict[ReturnCode, int]:
        return {ReturnCode(code): count for code, count in sorted(self.counts.items()) if count}

    def warn_of_failures(self) -> None:
        if self.first_failed:
            failed = {code: count for code, count in self.by_code().items() if not code.successful}
            first = ", ".join(f"sol[{k}]" for k in self.first_failed)
            causes = "; ".join(
                f"{count:,} {code} ({code.remedy})" for code, count in failed.items()
            )
            warn(
                f"{sum(failed.values()):,} of {sum(self.counts.values()):,} trajectories failed, "
                f"first {first}: {causes}."
            )
