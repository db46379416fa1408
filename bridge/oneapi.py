"""DiffEqGPU's names, for Intel's GPUs. They run on the Julia engine."""

from bridge import cuda as _cuda
from bridge.cuda import *  # noqa: F403
from bridge.problems.foreign import oneAPIBackend as oneAPIBackend
from bridge.sciml.namespaces import proxied

__all__ = [*_cuda.__all__, "oneAPIBackend"]
__getattr__, __dir__ = proxied(__name__)
