"""The functions of torch, JAX and CuPy, as their NumPy namesakes."""

from __future__ import annotations

import numpy as np

from bridge.tracing.interpreter import calls
from bridge.tracing.refusals import unsupported
from bridge.tracing.session import session
from bridge.tracing.values import Function, Value

_RENAMED = {
    **{"tensor": "array", "as_tensor": "asarray", "from_numpy": "asarray", "asnumpy": "asarray"},
    **{"cat": "concatenate", "clamp": "clip", "mm": "matmul", "mv": "matmul"},
}
# These of torch's only share a name with NumPy's: `std` divides by n - 1, `sort` gives a pair.
_FALSE_FRIENDS = {
    *("std", "var", "median", "nanmedian", "sort", "split", "pad", "gradient", "nonzero"),
    *("equal", "vander"),
}
_KEYWORDS = {"dim": "axis", "keepdim": "keepdims"}
_WRITTEN_OUT: dict[str, Function] = {
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "relu": lambda x: np.maximum(x, 0.0),
}


def equivalent(name: str) -> Function | None:
    """What to call in place of the function with this public name, if it is foreign."""
    if not name.startswith(("torch.", "jax.", "cupy.", "cupy_")) or "random" in name:
        return None
    short = name.rpartition(".")[2].removeprefix("cupy_").removeprefix("linalg_")
    short = _RENAMED.get(short, short)
    function = (
        _WRITTEN_OUT.get(short) or getattr(np, short, None) or getattr(np.linalg, short, None)
    )
    if function is None:
        return None

    def call(*args: object, **keywords: object) -> Value:
        session().met_foreign = True
        keywords = {_KEYWORDS.get(key, key): x for key, x in keywords.items() if key != "device"}
        if type(keywords.get("dtype")).__module__ == "torch":
            keywords["dtype"] = str(keywords["dtype"]).removeprefix("torch.")
        if name.startswith("torch."):
            along = len(args) > 1 or "axis" in keywords
            if short in _FALSE_FRIENDS or (short in ("max", "min") and along):
                raise unsupported(name)
            if short == "meshgrid":
                keywords.setdefault("indexing", "ij")
        return calls.call(function, args, keywords)

    return call
