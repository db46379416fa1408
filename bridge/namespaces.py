"""What `de`, `ode` and the GPU modules share: their way into Julia, imported when it is used."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def proxied(module: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and the `__dir__` of a module, by its `__name__`."""
    short = module.rpartition(".")[2]

    def resolve(name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{module} has no {name!r}")
        from bridge.engines.julia import proxy

        return proxy.resolve(short, name)

    def names() -> list[str]:
        from bridge.engines.julia import proxy

        return proxy.names(short)

    return resolve, names


def seval(source: str) -> Any:
    """Evaluate Julia source, in a module that uses the SciML packages."""
    from bridge.engines.julia import proxy

    return proxy.seval(source)
