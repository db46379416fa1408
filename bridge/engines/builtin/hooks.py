"""The points of a trajectory's life at which saving and summaries attach."""

from __future__ import annotations

from bridge.engines.builtin.language import Value
from bridge.engines.builtin.methods.base import Step
from bridge.engines.interface import Event


class Hook:
    # A power of two. One attempt in so many is on the beat, and so is the first after a stop. It
    # is the same one for all lanes, so that what is done only then is not done at every step.
    bar = 1

    def start(self) -> None:
        """The lane holds its initial state."""

    def accepted(self, step: Step) -> None:
        """The lane still holds the start of the step."""

    def judged(self, accepted: Value, on_beat: Value) -> None:
        """An attempt has been accepted or rejected."""

    def before_effect(self, number: int, event: Event) -> None:
        """A callback is about to fire."""

    def after_effect(self, number: int, event: Event) -> None:
        """It has fired."""

    def finish(self) -> None:
        """The lane holds its last good state, and its code."""
