"""How threads share out trajectories, and how they are told to stop."""

from __future__ import annotations

from bridge.engines.builtin.language import (
    I32,
    Buffer,
    Value,
    Var,
    argument,
    each_lane,
    when,
    worker,
)

# The entries of the `shared` buffer.
ENTRIES = 5
CANCEL, CLAIMED, ROWS, UNSUCCESSFUL, PAUSED = range(ENTRIES)
# The values of its CANCEL entry.
INTERRUPTED, OUT_OF_PATIENCE, OUT_OF_ROOM = 2, 3, 4
SOME_UNSUCCESSFUL = 1  # the outcome on a GPU, where reading the codes takes a copy
ROWS_PER_COUNT = 256  # so that threads seldom touch the counter that they share


class Queue:
    """Each thread starts with its own block of `grain` trajectories, then claims further blocks.

    A kernel ends in its main loop, which tests a Var. All that lasts from one round to the next is
    declared before that Var, so that a GPU can pause between rounds.
    """

    def __init__(self) -> None:
        self.shared = Buffer("shared", I32, 1, output=True)
        self.count, self.grain = argument("count", I32), argument("grain", I32)
        self.workers, self.room = argument("workers", I32), argument("room", I32)
        self.patience = Var("steps_left", I32, argument("patience", I32), uniform=True, cold=True)
        self.next = Var("next", I32, worker() * self.grain, uniform=True, cold=True)
        self.limit = Var("limit", I32, self.next + self.grain, uniform=True, cold=True)
        self.rows = Var("uncounted_rows", I32, 0, uniform=True)

    def claim(self) -> Value:
        """The next trajectory for each active lane; `count` or more once there is none."""
        claimed = Var("claimed", I32)
        with each_lane():
            with when(self.next.eq(self.limit) & (self.next < self.count)):
                self.next.set(self.workers * self.grain)
                with when(self.next < self.count):
                    self.next.set(self.next + self.shared.fetch_add(CLAIMED, self.grain))
                self.limit.set(self.next + self.grain)
            claimed.set(self.next)
            self.next.set(self.next + (self.next < self.count).to(I32))
        return claimed.get()

    def spend_row(self) -> None:
        """Inside each_lane: count a ragged row against the budget of `room` counts."""
        self.rows.set(self.rows + 1)
        with when(self.rows.eq(ROWS_PER_COUNT)):
            self.rows.set(0)
            with when(self.shared.fetch_add(ROWS, Value("", I32, True, 1)) >= self.room):
                self.shared[CANCEL] = OUT_OF_ROOM

    def note_unsuccessful(self) -> None:
        """Inside each_lane. It reads first, so that threads seldom write to what they share."""
        with when(self.shared.poll(UNSUCCESSFUL).eq(0)):
            self.shared[UNSUCCESSFUL] = 1

    def may_go_on(self, steps: Value) -> Value:
        """A negative patience has no end."""
        with when(self.patience >= 0):
            self.patience.set(self.patience - steps)
            with when(self.patience < 0):
                self.shared[CANCEL] = OUT_OF_PATIENCE
        return self.shared.poll(CANCEL).eq(0)
