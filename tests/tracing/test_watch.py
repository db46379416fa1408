"""A watch holds for as long as a trace does, and never longer."""

import numpy as np
import pytest
from tracing.changes import IN_P, SEEN, UNSEEN, model
from tracing.harness import Compiled

from bridge.tracing import watch_settings, watching

CHANGES = SEEN | IN_P | UNSEEN


@pytest.fixture(autouse=True)
def _restore_environment(monkeypatch):
    monkeypatch.setenv("RATE", "")


def watched(f, u0, p=None):
    with watching() as watch:
        return watch, Compiled(f, u0, p)


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_noticed(name, tmp_path):
    f, p, change = model(*CHANGES[name], tmp_path / "rate")
    # The first call may fill a cache, which is a change too.
    Compiled(f, 0.0, p)
    watch, traced = watched(f, 0.0, p)
    assert traced([0.0]) == pytest.approx(1)
    assert watch.unchanged() or name in UNSEEN
    settings_hold = watch_settings(traced.parameters) or (lambda: True)
    assert settings_hold()
    change()
    assert not watch.unchanged()
    assert settings_hold() == (name not in IN_P)
    assert Compiled(f, 0.0, p)([0.0]) == pytest.approx(2)


class Tank:
    def __init__(self):
        self.outflow, self.history, self.file = 0.5, [], open  # not all of it can be watched

    def rate(self, u, p, t):
        return -self.outflow * np.sqrt(u)


def test_what_the_model_does_not_read_may_change():
    tank = Tank()
    watch, _ = watched(tank.rate, 1.0)
    tank.history.append(1.0)
    tank.solution = object()
    assert watch.unchanged()


def test_a_model_that_changes_what_another_has_read_is_traced_again():
    gain = [1.0]

    def meddles(u, p, t):
        gain[0] = 2.0
        return u

    with watching() as watch:
        Compiled(lambda u, p, t: gain[0] * u, 1.0)
        Compiled(meddles, 1.0)
    assert not watch.unchanged()


def test_an_outer_watch_sees_what_an_inner_one_does_and_what_it_is_given():
    gain, times = [1.0], np.arange(3.0)
    with watching() as outer:
        inner, _ = watched(lambda u, p, t: gain[0] * u, 1.0)
        inner.include(times)
    times[0] = 0.5
    assert outer.unchanged() and not inner.unchanged()
    gain[0] = 2.0
    assert not outer.unchanged()
