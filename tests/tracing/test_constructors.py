"""Reading a constructor's bytecode, which differs in every version of Python."""

import pytest
from test_derived import Converted, Filled, Helped, Methods, Renamed, Tank

from bridge.ensemble.constructors import assignments, renamed


@pytest.mark.parametrize("cls", [Tank, Methods, Converted, Filled, Renamed, Helped])
def test_each_attribute_has_the_fields_that_it_is_computed_from(cls):
    found = assignments(cls, frozenset({"flow", "volume", "leak"}))
    assert "volume" in found["rate"]
    assert "flow" in found["leak"] and "volume" not in found["leak"]


def test_only_an_argument_that_is_passed_on_is_renamed():
    class Mixed:
        def __init__(self, a, b, c, pair, table):
            self.first, self.second = a, float(b)
            self.double, self.root = 2 * c, abs(c)
            self.left, self.right = pair
            self.entry = table["entry"]

    assert renamed(Mixed) == {"first": "a", "second": "b"}
