"""Python functions to graph nodes."""

from bridge.tracing.ode import is_in_place, ode_outputs
from bridge.tracing.trace import Input, Traced, trace

__all__ = ["Input", "Traced", "is_in_place", "ode_outputs", "trace"]
