"""torchdiffeq's `odeint` and `odeint_adjoint`, compiled.

`record` notes the operations of one call of the function, `replay` turns them into graph nodes,
and `program` checks the result and caches it, by `outline`. `passes` runs it for `odeint`.
"""

from bridge.errors import require

require("torch", "torch")

from bridge.torch.odeint import odeint, odeint_adjoint  # noqa: E402

__all__ = ["odeint", "odeint_adjoint"]
