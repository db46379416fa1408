"""The way to give up on a trace."""

from __future__ import annotations

Place = tuple[str, int]  # a file and a line


class Untraceable(BaseException):
    """Why the code cannot be compiled, and the way out. It reaches users as a TraceError.

    Not an Exception, so that no `except Exception` in a library turns it into a fallback value.
    """

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason)
        self.reason, self.remedy = reason, remedy
        self.place: Place | None = None


class Retrace(BaseException):
    """The trace has found a loop that must stay a loop, and starts again."""


def unsupported(name: str) -> Untraceable:
    return Untraceable(
        f"{name} is not supported on values that depend on the state or the time",
        "Write it with arithmetic and NumPy's elementary functions, or tabulate it beforehand "
        "and use np.interp.",
    )


def traced_shape() -> Untraceable:
    return Untraceable(
        "the number of entries here depends on the state or the time",
        "Keep every entry and use np.where(condition, value, 0) to switch some off.",
    )
