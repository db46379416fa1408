"""A solve as a JAX function, by `jax.pure_callback` and `jax.custom_jvp`."""

from bridge.errors import require

require("jax", "jax")

from bridge.jax.solve import function  # noqa: E402

__all__ = ["function"]
