"""torchdiffeq's `odeint` and `odeint_adjoint`, compiled.

`record` notes the operations of one call of the function, `operations` replays them on graph nodes,
and `program` checks and caches the result. `solver` runs it, and `odeint` is the autograd function.
"""

from bridge.errors import require

require("torch", "torch")

from bridge.torch.odeint import odeint, odeint_adjoint  # noqa: E402

__all__ = ["odeint", "odeint_adjoint"]
