"""Starting Julia on our environment, whoever imports juliacall first.

Importing juliacall starts Julia, so its options are set in an import hook. This module is
imported with the package, and must stay light.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# Julia's threads do not survive a fork.
inherited = False

_reinstate: Callable[[], Any] | None = None


def guard() -> None:
    """Give SIGSEGV back to Julia, whose threads meet on it to collect garbage.

    Turning faulthandler on or off takes it away, as pytest does.
    """
    if _reinstate and not inherited:
        _reinstate()


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        with _configured():
            super().exec_module(module)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == "juliacall" else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


def hook() -> None:
    sys.meta_path.insert(0, _Finder)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_forked)


def _forked() -> None:
    global inherited
    inherited = "juliacall" in sys.modules


@contextmanager
def _configured() -> Iterator[None]:
    """Set what the user left unset. Unlike the environment, -X options stay in this process."""
    import signal
    import threading

    from bridge.engines.julia import environment

    found = None if environment.missing() else environment.find()
    if found is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    from joblib import cpu_count

    # With a pool of its own for the work, the main thread is free to notice Ctrl-C.
    workers = os.environ.get("JULIA_NUM_THREADS", str(cpu_count())).partition(",")[0]
    options = {
        "exe": found.julia,
        "project": str(found.project),
        "threads": f"{workers},1",
        "handle-signals": "yes",  # without it, Julia's threads crash at their first collection
        "startup-file": "no",
        "autoload-ipython-extension": "no",
    }
    for name, value in options.items():
        if f"PYTHON_JULIACALL_{name.upper().replace('-', '_')}" not in os.environ:
            sys._xoptions.setdefault(f"juliacall-{name}", value)
    # Julia takes SIGINT over, and blocks signals that child processes would then ignore.
    handler = signal.getsignal(signal.SIGINT)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ()) if os.name == "posix" else None
    try:
        yield
        if os.name == "posix":
            _remember_segv()
    finally:
        if handler is not None:
            signal.signal(signal.SIGINT, handler)
        if mask is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _remember_segv() -> None:
    import atexit
    import ctypes
    import signal

    global _reinstate
    sigaction, julias = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(512)
    sigaction(signal.SIGSEGV, None, julias)
    _reinstate = partial(sigaction, signal.SIGSEGV, julias, None)
    atexit.register(guard)
