"""One call of a torch function, on its own device: how large it is, and what may be sharp in it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_map

from bridge.torch.operations import ITEM, MOVING, SHAPED, name_of
from bridge.torch.record import Field, Watcher, check_result, tensors_among

CONSTANT, TIME, STATE = range(3)  # what a tensor depends on
# In weights and entries for each row. Beyond the first, compiling takes seconds and gains little.
# Only a kernel can differentiate across a jump, and it is built while that takes under a minute.
MOST_COMPILED, MOST_WITH_JUMPS = 2**13, 2**18
# With more work than this over all rows, a network's shared steps and torch's products are faster.
# That does not hold with kinks, since shared steps must be short for those of every row.
FEW_WEIGHTS, MOST_WORK = 2**8, 2**18
# A kernel's gradient takes dozens of steps at each kink, which only a tight tolerance or a small
# network repays. Few rows cost as much as a vector's lanes.
FEW_KINKS, MOST_WORK_WITH_KINKS, LANES = 8, 2**14, 16
_COSTS = {"gelu": 32}  # of an entry, where a kernel calls libm for one lane after another
_JUMPS = {"lt", "le", "gt", "ge", "sign", "sgn", "copysign", "heaviside", "atan2", "frac"}
_JUMPS |= {"floor", "ceil", "round", "trunc", "floor_divide", "remainder", "fmod"}
_JUMPS |= {"threshold", "hardshrink", "signbit", "angle", "threshold_backward"}
_JUMPS |= {"leaky_relu_backward", "hardtanh_backward", "_prelu_kernel_backward"}
_KINKS = {"relu", "leaky_relu", "_prelu_kernel", "hardtanh", "abs", "maximum", "minimum", "max"}
_KINKS |= {"min", "amax", "amin", "clamp", "clamp_min", "clamp_max", "elu", "celu"}
_GENTLE = MOVING | {"add", "sub", "rsub", "mul", "neg", "sin", "cos"}  # these make no pulse
# What a layer makes of time, and a large array of times, count as the state does.
_LAYERS, MOST_TIMED = {"mm", "addmm", "bmm", "convolution"}, 4096


class Survey(Watcher):
    """`inputs` are the tensors from outside, and `computed` counts the entries that it makes.

    `jump` is an operation that may make it jump at a place that moves with y or with a weight.
    `value` is the result, which autograd has followed.
    """

    def __init__(self, func: Field, t: torch.Tensor, y: torch.Tensor) -> None:
        super().__init__()
        self.func, self.t, self.y, y = func, t.clone(), y, y.clone()
        self.tensors = {id(x): x for x in (self.t, y)}  # held, so that no address is used twice
        self.reads = {id(self.t): TIME, id(y): STATE}  # by id, and after a write by memory too
        self.inputs: set[torch.Tensor] = set()
        self.timed: list[tuple[OpOverload, Any, torch.Tensor]] = []  # the operations on t alone
        self.branches: list[bool] = []  # how Python's conditions on time came out
        self.rows, self.computed, self.jump, self.kinks = len(y) if y.ndim else 1, 0, "", 0
        self.seeded = False  # whether it may draw random numbers
        self.tied = False  # whether y may lie exactly on a kink
        self.allowance: Iterator[bool] | None = None  # of steps, where a kernel could take over
        with self:
            self.value = func(self.t, y)
        check_result(self.value, y)
        self.sharp = [made for op, _, made in self.timed if name_of(op) not in _GENTLE]
        self.tensors.clear()

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (name := name_of(func)) in _KINKS and not self.tied and args[0].layout == torch.strided:
            levels = [x for x in (0, *args[1:]) if isinstance(x, int | float | torch.Tensor)]
            self.tied = any((args[0] == x).any() for x in levels)
        result = func(*args, **(kwargs := kwargs or {}))
        given, made = tensors_among([*args, *kwargs.values()]), tensors_among([result])
        self.inputs.update(x for x in given if id(x) not in self.tensors)
        self.tensors.update((id(x), x) for x in given + made)
        size = sum(x.numel() for x in made)
        self.computed += 0 if func.is_view else size * _COSTS.get(name, 1)
        places = [key for x in given if name not in SHAPED for key in (id(x), _memory(x))]
        reads, writes = max([0, *(self.reads.get(x, 0) for x in places)]), func._schema.is_mutable
        if reads and (name in _LAYERS or writes or len(made) > 1 or size > MOST_TIMED):
            reads = STATE
        self.reads.update((key, reads) for x in made for key in (id(x), _memory(x))[: 1 + writes])
        number = func is ITEM and not isinstance(result, bool)
        indices = made[:1] + [x for x in given if self.reads.get(id(x)) == STATE]
        whole = any(not (x.is_floating_point() or x.dtype == torch.bool) for x in indices)
        moves = reads == STATE or (reads and any(x.requires_grad for x in given))
        if moves and (name in _JUMPS or number or whole or kwargs.get("rounding_mode")):
            self.jump = str(func)
        self.seeded |= torch.Tag.nondeterministic_seeded in func.tags
        self.kinks += size * (reads == STATE and name in _KINKS)
        if reads == TIME and (made or number):
            self.timed.append((func, (args, kwargs), (made or given)[0]))
        elif reads == TIME:
            self.branches.append(result)
        return result

    def is_large(self, rough: bool) -> bool:
        """With `rough`, a gradient across kinks need only be as accurate as torchdiffeq's."""
        weights = sum(x.numel() for x in self.inputs)
        size = weights + self.computed / self.rows
        heavy = weights > FEW_WEIGHTS and size * self.rows > MOST_WORK and not self.kinks
        if rough and self.value.requires_grad and self.kinks > FEW_KINKS * self.rows:
            heavy = size * max(self.rows, LANES) > MOST_WORK_WITH_KINKS
        return size > MOST_WITH_JUMPS if self.jump else size > MOST_COMPILED or heavy

    def sharp_at(self, t: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        """All functions of time alone that may have a switch or a pulse, side by side."""
        new = {id(self.t): t}
        for func, given, made in self.timed:
            args, kwargs = tree_map(lambda x: new.get(id(x), x), given)
            new[id(made)] = torch.as_tensor(func(*args, **kwargs))
        return torch.cat([new[id(x)].reshape(1, -1).to(like) for x in self.sharp], dim=1)


def _memory(x: torch.Tensor) -> int:
    return x.untyped_storage().data_ptr() if x.layout == torch.strided else id(x)
