"""Reading a constructor's bytecode, which differs in every version of Python."""

import pytest
from test_derived import Converted, Filled, Methods, Tank

from bridge.ensemble.derived import assignments


@pytest.mark.parametrize("cls", [Tank, Methods, Converted, Filled])
def test_each_attribute_has_the_fields_that_it_is_computed_from(cls):
    found = assignments(cls, frozenset({"flow", "volume", "leak"}))
    assert "volume" in found["rate"]
    assert "flow" in found["leak"] and "volume" not in found["leak"]
