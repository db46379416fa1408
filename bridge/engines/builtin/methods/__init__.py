"""The methods, a file each, by SciML's names."""

from bridge.engines.builtin.methods.base import Method
from bridge.engines.builtin.methods.tsit5 import Tsit5

METHODS: dict[str, type[Method]] = {method.__name__: method for method in (Tsit5,)}
