"""Ensembles of differential equations, written in plain Python, on a GPU or all CPU cores."""

from typing import Any

from bridge.engines.julia import startup as _startup

__version__ = "0.1.0"

_startup.hook()


def parity(problem: Any, alg: Any = None, **keywords: Any) -> Any:
    """Solve on each available engine and device, and report the largest differences.

    `problem` is an ensemble or a single problem, and the keywords are those of `de.solve`. The
    report prints as a table, and is true where all runs agree.
    """
    from bridge.solving.parity import compare

    return compare(problem, alg, keywords)
