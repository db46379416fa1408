"""DiffEqGPU's names, for AMD's GPUs. They run on the Julia engine."""

from bridge import cuda as _cuda
from bridge.cuda import *  # noqa: F403
from bridge.problems.foreign import ROCBackend as ROCBackend
from bridge.sciml.namespaces import proxied

__all__ = [*_cuda.__all__, "ROCBackend"]
__getattr__, __dir__ = proxied(__name__)
