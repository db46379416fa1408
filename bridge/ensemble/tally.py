"""How an ensemble's trajectories ended, in constant memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bridge.codes import ReturnCode
from bridge.engines.interface import Array
from bridge.errors import warn

FAILURES_NAMED = 5


class Tally:
    def __init__(self) -> None:
        self.counts = np.zeros(len(ReturnCode), np.int64)
        self.first_failed: list[int] = []

    @classmethod
    def of(cls, codes: Array, numbers: Sequence[int] | Array) -> Tally:
        tally = cls()
        # A GPU whose trajectories all succeeded gives a broadcast view.
        unusual = codes.strides[0] or (codes[:1] != ReturnCode.Success).any()
        others = np.flatnonzero(codes != ReturnCode.Success.value if unusual else ())
        tally.counts += np.bincount(codes[others], minlength=len(ReturnCode))
        tally.counts[ReturnCode.Success] = len(codes) - len(others)
        failed = others[codes[others] != ReturnCode.Terminated]
        tally.first_failed = [int(numbers[k]) for k in failed[:FAILURES_NAMED]]
        return tally

    def add(self, other: Tally) -> None:
        self.counts += other.counts
        self.first_failed = sorted(self.first_failed + other.first_failed)[:FAILURES_NAMED]

    def by_code(self) -> dict[ReturnCode, int]:
        return {ReturnCode(code): int(count) for code, count in enumerate(self.counts) if count}

    def warn_of_failures(self) -> None:
        failed = {code: count for code, count in self.by_code().items() if not code.successful}
        if failed:
            first = ", ".join(f"sol[{k}]" for k in self.first_failed)
            causes = "; ".join(
                f"{count:,} {code} ({code.remedy})" for code, count in failed.items()
            )
            warn(
                f"{sum(failed.values()):,} of {self.counts.sum():,} trajectories failed, first "
                f"{first}: {causes}."
            )
