"""What `de`, `ode` and the GPU modules share: their way into Julia, imported when it is used."""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

from bridge import julia_values


def proxied(
    module: str, late: Mapping[str, str] = MappingProxyType({})
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and the `__dir__` of a module, by its `__name__`.

    `late` says where to find those of its own names that it has not imported, as "module:name".
    """
    short = module.rpartition(".")[2]

    def resolve(name: str) -> Any:
        if name in late:
            setattr(sys.modules[module], name, found := pkgutil.resolve_name(late[name]))
            return found
        if name.startswith("_"):
            raise AttributeError(f"{module} has no {name!r}")
        return _from_julia(short, name)

    def names() -> list[str]:
        from bridge.sciml import proxy

        return proxy.names(short)

    return resolve, names


def seval(source: str) -> Any:
    """Evaluate Julia source, in a module that uses the SciML packages."""
    from bridge.sciml import proxy

    return proxy.seval(source)


def _from_julia(module: str, name: str) -> Any:
    from bridge.sciml import proxy

    return proxy.resolve(module, name)


julia_values.look_up_with(partial(_from_julia, "de"))
