"""Names that `de`, `ode` and the GPU modules do not define come from Julia."""

from __future__ import annotations

import re
import sys
from functools import cache
from typing import Any

from bridge.engines.julia import backends, environment, runtime
from bridge.errors import BridgeError, BridgeTypeError, describe, suggest
from bridge.julia_values import Wrapper

# What notebooks, test runners and array libraries ask of any object, to see what it is.
_PROBE = re.compile(
    r"_.*|pytest\w*|(setup|teardown)(_\w+|Module)?|setUpModule|tearDownModule|load_tests"
    r"|getdoc|trait_names|shape|dtype|size|ndim|keys|next|mro|torch"
)


class MissingName(BridgeError, AttributeError):
    """A name that neither the package nor Julia has."""


class JuliaFunction(Wrapper):
    """A Julia function or type. Our problems, methods and arrays convert as they are passed."""

    def __init__(self, value: Any, name: str) -> None:
        self.value, self.__name__ = value, name

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        from bridge.sciml.convert import Converter

        convert = Converter(writes=self.__name__.endswith("!"))
        converted = [convert(value) for value in arguments]
        return runtime.call(self.value, *converted, **convert.keywords(keywords))

    def __getitem__(self, parameters: Any) -> JuliaFunction:
        given = parameters if isinstance(parameters, tuple) else (parameters,)
        plain = tuple(x.value if isinstance(x, Wrapper) else x for x in given)
        return JuliaFunction(runtime.call(self.value.__getitem__, plain), self.__name__)

    def __repr__(self) -> str:
        return self.__name__


@cache
def _home() -> Any:
    return runtime.package().namespace("SciML")


@cache
def _home_with_added() -> Any:
    """Added packages can take long to load, so that waits until a name may be theirs."""
    engine, found = runtime.package(), environment.find()
    for name in found.added() if found else ():
        runtime.call(engine.use_b, _home(), runtime.call(engine.load, name))
    return _home()


def _wrapped(value: Any) -> Any:
    engine = runtime.package()
    return JuliaFunction(value, engine.name_of(value)) if engine.is_callable(value) else value


def seval(source: str) -> Any:
    """Evaluate Julia source, in a module that uses the SciML packages."""
    if not isinstance(source, str):
        raise BridgeTypeError(f"seval takes Julia source as a string; got {describe(source)}.")
    engine = runtime.package()
    return _wrapped(runtime.call(engine.run_source, _home_with_added(), source))


def resolve(module: str, name: str) -> Any:
    """The `__getattr__` of `bridge.<module>`."""
    lacks = f"bridge.{module} has no {name!r}"
    if _PROBE.fullmatch(name):
        raise AttributeError(lacks)
    ours = sys.modules[f"bridge.{module}"].__all__
    if reason := runtime.start():
        raise MissingName(
            f"{lacks}.{suggest(name, ours)} Other names come from Julia, but {reason}."
        )
    engine, spelled = runtime.package(), re.sub(r"_b$", "!", name)
    if engine.defines(_home(), spelled) or engine.defines(_home_with_added(), spelled):
        return _wrapped(engine.value_in(_home(), spelled))
    absent = module in backends.VENDORS and backends.not_installed(module)
    if module in backends.VENDORS and not absent:
        vendor = backends.package_of(module)
        if engine.defines(vendor, spelled):
            return _wrapped(engine.value_in(vendor, spelled))
    more = f" {absent}." if absent else ""
    raise MissingName(f"{lacks}, nor has Julia.{suggest(name, names(module))}{more}")


def names(module: str) -> list[str]:
    """The `__dir__` of `bridge.<module>`. It has Julia's names once Julia runs."""
    own = sys.modules[f"bridge.{module}"].__all__
    if "juliacall" not in sys.modules or runtime.start():
        return sorted(own)
    engine = runtime.package()
    vendor = module in backends.VENDORS and not backends.not_installed(module)
    theirs = engine.exported(_home_with_added(), *([backends.package_of(module)] if vendor else []))
    return sorted({*own, *(re.sub(r"!$", "_b", name) for name in theirs)})
