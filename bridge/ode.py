"""The same names as `de`. diffeqpy has this module for OrdinaryDiffEq alone."""

from bridge import de as _de
from bridge.de import *  # noqa: F403
from bridge.sciml.namespaces import proxied

__all__ = _de.__all__
__getattr__, __dir__ = proxied(__name__)
