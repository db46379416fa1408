"""Python functions to graph nodes.

`interpreter` runs the user's bytecode, `values` are what it computes with, and `library` has
the traced forms of Python's, NumPy's and SciPy's functions.
"""

from bridge.tracing.inputs import Input
from bridge.tracing.ode import ode_outputs
from bridge.tracing.signatures import is_in_place
from bridge.tracing.trace import trace
from bridge.tracing.watch import watch_settings, watching

__all__ = ["Input", "is_in_place", "ode_outputs", "trace", "watch_settings", "watching"]
