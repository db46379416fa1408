"""The running Julia: when it may be called, and what its errors become."""

from __future__ import annotations

import sys
import textwrap
import threading
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from bridge.engines.julia import environment, startup
from bridge.errors import BridgeError, JuliaError

LONGEST_MESSAGE = 400

_package: Any = None
_failure: str | None = None


def unavailable() -> str | None:
    """Why Julia cannot be used here and now, as far as is known without starting it."""
    if startup.inherited:
        return (
            "this process was forked after Julia had started, which Julia does not survive. "
            "Start it with multiprocessing's 'spawn'"
        )
    if threading.current_thread() is not threading.main_thread():
        return "Julia can be called only from Python's main thread"
    if _package is not None or _failure:
        return _failure
    config = getattr(sys.modules.get("juliacall"), "CONFIG", {})
    if config.get("inited") and config.get("project"):
        fault = environment.project_fault(Path(config["project"]))
        return fault and (
            f"Julia is already running, and {fault}. Run {environment.INSTALL} if you have not, "
            "and import bridge before juliacall"
        )
    return environment.missing()


def start() -> str | None:
    """Start Julia, unless it runs already. The result says why that was not possible."""
    global _package, _failure
    if (reason := unavailable()) or _package is not None:
        return reason
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch was imported before juliacall")
            from juliacall import Main
        _package = Main.Base.require(Main, Main.Symbol(environment.NAME))
    except Exception as error:
        # A second attempt in the same process would crash it.
        _failure = f"Julia did not start ({_shortened(str(error))}). {_remedy()}"
    return _failure


def _remedy() -> str:
    import ssl

    if ssl.OPENSSL_VERSION_INFO >= (3, 5):
        return "Run `python -m bridge doctor`"
    return (
        f"This Python has {ssl.OPENSSL_VERSION}, and Julia 1.12 or later needs 3.5: use "
        "Julia 1.10, or a Python and a Julia from one conda environment"
    )


def package() -> Any:
    """The module BridgeEngine."""
    if reason := start():
        raise BridgeError(f"This needs Julia, but {reason}.")
    startup.guard()
    return _package


def call(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Call a Julia function. Its error becomes a short one, with the whole of it in `trace`."""
    engine = package()
    try:
        return function(*arguments, **keywords)
    except sys.modules["juliacall"].JuliaError as error:
        short = JuliaError(f"Julia raised {_shortened(engine.summary_of(error.exception))}")
        short.trace = str(error)
    raise short


@cache
def define(source: str) -> Any:
    """Generated functions, which are evaluated once however often they are asked for."""
    return call(package().define, source)


def _shortened(message: str) -> str:
    paragraph = message.strip().partition("\n\n")[0].partition("\nStacktrace")[0]
    return textwrap.shorten(paragraph, LONGEST_MESSAGE, placeholder=" ...")
