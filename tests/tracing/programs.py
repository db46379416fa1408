"""Seeded random right-hand sides, with nested control flow and writes through aliases.

`program(seed)` is an f(u, p, t) with STATES states and PARAMETERS parameters. It never raises, and
its results are finite and of moderate size for finite arguments. `source(seed)` is its text.
"""

import math
import random

import numpy as np

STATES, PARAMETERS = 3, 2

_UNARY = [
    *("math.sin({})", "np.cos({})", "math.tanh({})", "abs({})", "(-{})", "math.atan({})"),
    *("math.sqrt(abs({}) + 0.1)", "np.exp(-abs({}))", "math.log1p(abs({}))", "math.erf({})"),
    *("float({})", "np.clip({}, -0.7, 0.9)", "soften({})", "np.tanh({}) ** 3", "np.arcsinh({})"),
    *("np.interp({}, KNOTS, VALUES)", "(1.3 + abs({})) ** -0.37"),
]
_BINARY = [
    *("({} + {})", "({} - {})", "({} * math.sin({}))", "({} / (1.5 + abs({})))"),
    *("min({}, {})", "max({}, {})", "np.maximum({}, {})", "math.hypot({}, {})"),
]
# With an offset that no other constant shares, so that rounding never decides a jump.
_JUMPS = [
    *("(({} + {shift}) % 0.73)", "(({} + {shift}) // -0.61)", "round({} + {shift})"),
    *("int({} + {shift})", "math.floor({} + {shift})", "np.sign({} + {shift})"),
    *("math.fmod({} + {shift}, 0.83)", "VALUES[int({} + {shift}) % 5]"),
]
_PRELUDE = """\
KNOTS, VALUES = np.array([-2, -0.5, 0.1, 1, 2.5]), np.array([0.3, -1, 0.4, 0.9, -0.2])


def soften(x):
    if x > 1.1:
        return 1.1 + math.log(x / 1.1)
    elif x < -0.9:
        return -0.9
    return x


def checked(x):
    if x > 0.4:
        raise KeyError(x)
    return x


def some(values, level):
    for x in values:
        if x > level:
            yield math.tanh(x)


class Box:
    value = 0.25


def f(u, p, t):
    a, b, c = u
    du = np.zeros(3)
    tail = du[1:]
    memo = {"x": p[0], "y": 0.5}
    items = [t, p[1]]
    mode, shape, pair, box = "slow", math.cos, u[:2] / 2, Box()
    log = []

    def bump(x):
        nonlocal b
        if x < 0:
            return box.value
        b = box.value = math.sin(x)
        return 1.0

"""
_PLACES = [
    *("a", "b", "c", "du[0]", "du[2]", "tail[0]", "tail[1]"),
    *("memo['x']", "memo['y']", "items[1]", "box.value"),
]
_RETURN = (
    "return np.tanh(du + [a, b + memo['x'], c * memo['y']])"
    " + math.sin(sum(items) + sum(log) + pair[0] + box.value) - u"
)


class _Writer:
    def __init__(self, seed, jumps):
        self.random, self.jumps = random.Random(seed), jumps

    def number(self):
        return f"({self.random.uniform(-1.5, 1.5):.6f})"

    def expression(self, depth):
        pick, draw = self.random.choice, self.random.random()
        if depth == 0 or draw < 0.15:
            return pick([*_PLACES, "u[0]", "u[1]", "u[2]", "p[0]", "p[1]", "t", self.number()])
        x, y = self.expression(depth - 1), self.expression(depth - 1)
        if draw < 0.4:
            return pick(_UNARY).format(x)
        if draw < 0.5 and self.jumps:
            return pick(_JUMPS).format(x, shift=self.number())
        if draw < 0.85:
            return pick(_BINARY).format(x, y)
        test = self.condition(depth - 1)
        return pick([f"({x} if {test} else {y})", f"float(np.where({test}, {x}, {y}))"])

    def condition(self, depth):
        pick, draw = self.random.choice, self.random.random()
        if depth and draw < 0.4:
            x, y = self.condition(depth - 1), self.condition(depth - 1)
            return pick([f"({x} and {y})", f"({x} or {y})", f"(not {x})", f"any([{x}, {y}])"])
        x = self.expression(depth)
        if draw < 0.55:
            return f"({self.number()} - 1 < {x} <= {self.number()} + 1)"
        return f"({x} {pick(['<', '<=', '>', '>='])} {self.expression(0)} + {self.number()})"

    def block(self, depth, in_loop):
        count = self.random.randint(1, 3)
        return ["    " + line for _ in range(count) for line in self.statement(depth, in_loop)]

    def statement(self, depth, in_loop):
        pick, draw = self.random.choice, self.random.random()
        if depth and draw < 0.35:
            lines = [f"if {self.condition(2)}:", *self.block(depth - 1, in_loop)]
            for opening in (f"elif {self.condition(1)}:", "else:"):
                if self.random.random() < 0.5:
                    lines += [opening, *self.block(depth - 1, in_loop)]
            return lines
        if depth and draw < 0.45:
            ending = ["else:", *self.block(0, in_loop)] if self.random.random() < 0.3 else []
            header = pick(["for _ in range(3):", "for c in tail:", "for _, b in zip(u, KNOTS):"])
            return [header, *self.block(depth - 1, True), *ending]
        if depth and draw < 0.5:
            throws = [
                f"if {self.condition(1)}: raise KeyError",
                f"a = checked(np.sin({self.expression(1)}))",
            ]
            body = [*self.block(depth - 1, in_loop), "    " + pick(throws), *self.block(0, in_loop)]
            return ["try:", *body, "except KeyError:", *self.block(0, in_loop)]
        if draw < 0.62:
            return [
                f"if {self.condition(1)}: {pick([_RETURN, *['break', 'continue'] * 2 * in_loop])}"
            ]
        x, level = self.expression(2), self.number()
        if draw < 0.72:
            writes = [
                f"items[0] = math.cos({x})",
                f"du[u > {level}] = {x}",
                f"tail *= math.cos({x})",
                f"a = sum(math.sin(v) for v in u if v < {level})",
                f"b = max([v if v > {level} else -v for v in du])",
                f"du[int(u[0] > {level})] += {x}",
            ]
            return [pick(writes)]
        if draw < 0.82:
            rarer = [
                f"log.append(math.sin({x}))",
                f"mode, shape = {pick(['fast', 'slow', None])!r}, {pick(['soften', 'np.sin'])}",
                f"c = shape({x}) if mode == 'fast' else 0.5 * (mode is None)",
                f"pair = np.tanh(pair[::-1] + {x})",
                f"a = bump({x})",
                f"c = max(some(du + u, {level}), default=a)",
                f"with np.errstate(all='ignore'): a = math.cos({x})",
            ]
            return [pick(rarer)]
        return [f"{pick(_PLACES)} {pick(['=', '+=', '-='])} math.tanh({x})"]


def source(seed, jumps=True):
    """With `jumps`, the program also rounds, takes remainders and indexes a table."""
    writer = _Writer(seed, jumps)
    body = [line for _ in range(2) for line in writer.block(3, False)]
    return _PRELUDE + "\n".join([*body, "    " + _RETURN, ""])


def program(seed, jumps=True):
    namespace = {"math": math, "np": np}
    exec(compile(source(seed, jumps), f"<program {seed}>", "exec"), namespace)
    return namespace["f"]


def points(seed, count):
    """Arrays u, p and t, with a row for each of `count` points."""
    rng = np.random.default_rng(seed)
    return (
        rng.normal(size=(count, STATES)),
        rng.normal(size=(count, PARAMETERS)),
        rng.normal(size=count),
    )
