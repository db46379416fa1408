"""torchdiffeq's `odeint` and `odeint_adjoint`, compiled.

`record` notes the operations of one call of the function, `replay` turns them into graph nodes,
and `program` checks the result and caches it, by `outline`. `passes` runs it for `odeint`.
A function that `survey` finds too large for that is stepped in torch, by `eager`.
"""

from bridge.errors import require

require("torch", "torch")

from bridge.torch.odeint import odeint, odeint_adjoint  # noqa: E402

__all__ = ["odeint", "odeint_adjoint"]
