"""The way to give up on a trace."""

from __future__ import annotations

from bridge.structure.arrays import Structured, masked_at

Place = tuple[str, int]  # a file and a line
TRACED_TEXT = "<traced>"  # what a traced number prints as


class Untraceable(BaseException):
    """Why the code cannot be compiled, and the way out. It reaches users as a TraceError.

    Not an Exception, so that no `except Exception` in a library turns it into a fallback value.
    """

    def __init__(self, reason: str, remedy: str, place: Place | None = None) -> None:
        super().__init__(reason)
        self.reason, self.remedy, self.place = reason, remedy, place


class Retrace(BaseException):
    """The trace has found a loop that must stay a loop, and starts again."""


def unsupported(name: str) -> Untraceable:
    return Untraceable(
        f"{name} is not supported on values that depend on the state or the time",
        "Write it with arithmetic and NumPy's elementary functions, or tabulate it beforehand "
        "and use np.interp.",
    )


def require_known_text(*values: object) -> None:
    """Text made from a traced value may be printed, but nothing may depend on it."""
    for value in values:
        if type(value) is tuple:
            require_known_text(*value)
        elif isinstance(value, str) and TRACED_TEXT in value:
            raise Untraceable(
                "this looks up or compares text that was made from the state, the time or p",
                "Use the number itself, as in `table[int(t)]` with whole numbers for keys.",
            )


def unmasked(array: Structured) -> Structured:
    if masked_at(array) is not None:
        raise Untraceable(
            "an array with a masked entry meets the state, the time or p, and would lose its mask",
            "Leave those entries out beforehand with .compressed(), or use .filled(value).",
        )
    return array


def traced_shape() -> Untraceable:
    return Untraceable(
        "the number of entries here depends on the state or the time",
        "Keep every entry and use np.where(condition, value, 0) to switch some off.",
    )
