"""Which operations of a function can be part of something narrow. `features` bounds those."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from bridge.graph import discontinuities, nodes, rounds
from bridge.graph.enclosures import ROUNDINGS
from bridge.graph.nodes import LARGEST_EXPANDED_POWER, ONE, ZERO, Node, dependents
from bridge.graph.switches import T

# How far an argument may sweep in a resolved step. With twice these, Tsit5's stages still saw each
# of 14,000 random pulses, but its estimate was at times 400 times too small; with these, 10 times.
E_FOLDS = 2
SWEEPS = {
    **dict.fromkeys(("exp", "expm1", "sinh", "cosh"), E_FOLDS),
    **dict.fromkeys(("tanh", "erf", "erfc"), 1),
    **dict.fromkeys(("sin", "cos", "tan"), math.pi),
}
WAVES = ("sin", "cos", "tan")
BLUNT = ("abs", "sqrt", "cbrt", "log", "log2", "log10", "hypot", "atan2")
_RISES = ("exp", "expm1", "tanh", "erf", "erfc", "atan")
_TESTS = ("lt", "le")
_EDGES = (*_RISES, *_TESTS, "abs", "pow")
_LIMITING = (*_TESTS, "abs", "div")
# Products and quotients, one inside another. Formulas stay well below the first number, which
# Newton's method reaches in a few rounds. A pulse that feeds an iteration stays within the second.
DEEPEST, SHALLOW = 20, 2
MOST_TERMS = 8  # of a sum that is recognised in another order; more would take quadratic time
FEW = 8  # operations of one kind; to watch more of those that are seldom narrow would double a step

# A folded node can turn back while its inputs go straight on, as a square does. A lifted one has
# something added after the fold, which gives the peak of its reciprocal a width.
PLAIN, FOLDED, LIFTED = range(3)


def _repeated(some: list[Node]) -> list[Node]:
    counts = Counter(x.op for x in some)
    return [x for x in some if counts[x.op] > FEW]


def rising(roots: Sequence[Node]) -> list[Node]:
    """The arguments of the rises on the state. A rise's slope is a pulse where that is 0."""
    order = nodes.ordered(roots)
    stateful = dependents(order, nodes.inputs(roots, {"u"}))
    return list(dict.fromkeys(x.args[0] for x in order if x.op in _RISES and x in stateful))


class Shapes:
    """What the graph alone tells of how each moving node can vary.

    In the body of a loop, `carried` has the variables, with whether each is the iteration's own.
    The states' `rates`, where those are known, show which are only clocks.
    """

    def __init__(
        self,
        order: list[Node],
        states: list[Node],
        jumping: Collection[Node],
        carried: Mapping[Node, bool],
        rates: Mapping[Node, Node],
    ) -> None:
        self.moving, self.timed = dependents(order, [T, *states]), dependents(order, [T])
        self.clocks = {x for x, y in rates.items() if y not in self.moving and y is not ZERO}
        self.stepwise = self.moving - discontinuities.sloped(order, [T, *states])
        self.of: dict[Node, int] = dict.fromkeys(order, PLAIN)
        self.cores: dict[Node, tuple[Node, Node]] = {}
        self.powers: dict[Node, tuple[Node, int]] = {}
        self.states, self.monomials = set(states), set(states)
        self.placed: set[Node] = set()
        self.loose, inner, iterated = self._too_loose(order, states)
        # Two edges on the same terms can make a window between them.
        self.terms: dict[Node, frozenset[Node]] = {}
        self.edges: dict[frozenset[Node], dict[object, str]] = {}
        uses = Counter(x for node in order for x in node.args)
        for node in order:
            if node in self.moving and node.args:
                self._visit(node, [x for x in node.args if x in self.moving])
                if node.op == "mul" and self._turns(node):
                    self._note_return(node, uses)
        # A corner that is part of a window needs as much care as the rest of it.
        # The rounds of a loop can add up single edges to one.
        self.joined = dependents(order, carried)
        self.exempt: set[Node] = set()
        # A network, an iteration or a flux limiter repeats its operations. The odd one is a term.
        suspects = [x for x in order if x not in inner and x.args and self.is_watched(x)]
        levelled = self._levelled(order) if len(suspects) > FEW else set()
        limiting = [x for x in suspects if x.op in _LIMITING and x not in levelled]
        limiting = [x for x in limiting if not (self.is_lone(x) and self.is_contact(x))]
        repeated = _repeated([x for x in suspects if x in self.loose]) + _repeated(limiting)
        self.exempt = inner.union(repeated)
        self.exempt -= self._bumps(order) - (inner & iterated) if self.exempt else set()
        self.exempt |= self._slope_limiters(order)
        # The tests of a bisection flip all the time, to no effect.
        searching = dependents(order, [x for x in carried if carried[x]])
        self.exempt.update(x for x in searching if x.op not in SWEEPS)
        # And as a secant converges, it divides by nearly 0.
        marked = (x for x in order if x.attr in rounds.SETTLING)
        tests = dependents([x for x in order if x.kind == "bool"], marked)
        ends = nodes.ordered(x for x in order if x.op == "select" and x.args[0] in tests)
        late = dependents(order, filter(rounds.is_while, ends)) | iterated
        self.exempt.update(x for x in ends if x.op == "div" and x in late)
        windows = [x for x in order if x.args and self.is_watched(x) and not self.is_lone(x)]
        windows += self._crossed_edges(order, set(jumping) - self.exempt)
        windows = [x for x in windows if x not in self.loose or self.is_watched(x)]
        self.joined |= dependents(order, windows).union(nodes.ordered(windows))

    def _slope_limiters(self, order: list[Node]) -> set[Node]:
        """What acts on many ratios of differences, or guards them. Their poles do no harm."""

        def difference(x: Node) -> Node | None:
            core = self.affine(x.args[1] if x.op == "select" else x)[0]
            return core if core.op == "sub" and self.states.issuperset(core.args) else None

        ratios, divisors = [], set()
        for x in (x for x in order if x.op in ("div", "mul") and self.moving.issuperset(x.args)):
            a, b = x.args[::-1] if x.op == "mul" and x.args[0].op == "div" else x.args
            below = b if x.op == "div" else b.args[1] if b.op == "div" else None
            if below and difference(a) and (divisor := difference(below)):
                ratios.append(x)
                divisors.add(divisor)
        sizes = {x for x in order if x.op == "abs" and x.args[0] in divisors}
        guards = [x for x in order if x.kind == "bool" and not sizes.isdisjoint(x.args)]
        if len(ratios) <= FEW:
            return set()
        found = (dependents(order, [*ratios, *guards]) - self._bumps(order)).union(sizes, guards)
        return {x for x in found if x.op in _LIMITING and x not in self.timed}

    def _too_loose(self, order: list[Node], states: list[Node]) -> tuple[set[Node], ...]:
        """Where bounds would be far too wide: in an iteration, and after a layer of a network.

        Also those among them that go into yet more rounds, and those of the iterations alone.
        """
        bends = {
            x: x.op in ("mul", "div") and self.moving.issuperset(x.args[x.op == "div" :])
            for x in order
        }
        depth, ahead = dict.fromkeys(order, 0), dict.fromkeys(order, 0)
        for node in order:
            depth[node] = bends[node] + max((depth[x] for x in node.args), default=0)
        for node in reversed(order):
            for x in node.args:
                ahead[x] = max(ahead[x], ahead[node] + bends[node])
        deep, stateful = [x for x in order if depth[x] > DEEPEST], dependents(order, states)
        layers = [x for x in order if x.op in ("matmul", "solve", "fft") and x in stateful]
        layers += [x for x in order if x.op == "loop" and x in self.moving]
        within = (x for x in nodes.ordered(deep) if depth[x] > SHALLOW)
        iterated = dependents(order, deep).union(within)
        loose = dependents(order, layers) | iterated
        return loose, {x for x in loose if ahead[x] > 2 * SHALLOW}, iterated

    def _bumps(self, order: list[Node]) -> set[Node]:
        """What makes a bump or a window of its own argument, as no activation or limiter does.

        That is a function of a distance, a table, or one of two like edges. But a bare distance,
        with no width, is in softplus and van Leer's limiter, and minmod compares two distances.
        """
        found, bare = set(), dict[Node, bool]()  # for each distance
        for node in (x for x in order if x in self.moving and x.args):
            op, moving = node.op, [x for x in node.args if x in self.moving and x.kind != "bool"]
            if not moving:
                continue
            (core, scale), given = self.affine(moving[0]), [bare[x] for x in moving if x in bare]
            like = list(self.edges.get(self._terms(core), {}).values())
            twin = like.count(op) > 1 and (op in _RISES or node in self.loose)
            wide = not all(given) or (op == "exp" and core.op == "mul" and core in bare)
            if twin or op in ("cosh", *ROUNDINGS) or (len(given) == 1 if op in _TESTS else wide):
                found.add(node)
            scales = op == "mul" and (len(moving) == 1 or any(x.op == "div" for x in moving))
            if op in ("abs", "hypot", "pow", *WAVES) or self._turns(node):
                bare[node] = scale.op == "const" and all(given) and op not in ("pow", *WAVES)
            elif given and (scales or op in ("add", "sub", "neg", "sqrt") or len(given) == 2):
                fixed = (x for x in node.args if x not in self.moving)
                bare[node] = all(given) and all(x.op == "const" for x in fixed)
        return found

    def _turns(self, node: Node) -> bool:
        """Whether it is a product of two lines in one core, or after a layer a choice of them."""
        cores = [self.affine(x)[0] for x in node.args[-2:] if x in self.moving]
        joins = node.op == "mul" or (node.op == "select" and node in self.loose)
        return joins and len(cores) == 2 and cores[0] is cores[1]

    def _note_return(self, product: Node, uses: Counter[Node]) -> None:
        """An edge that serves only to come down again, as in 1 - tanh(x)**2, counts as two."""
        rise = core = self.affine(product.args[0])[0]
        if core.op == "div" and product.args[0] is not product.args[1]:
            rise = self.affine(core.args[1])[0]
        if rise.op in _RISES and uses[core] == 2:
            # With no width of its own, it may be the slope of an activation.
            kind = "slope" if self.affine(rise.args[0])[1].op == "const" else rise.op
            self.edges[self._terms(rise.args[0])][product] = kind

    def _levelled(self, order: list[Node]) -> set[Node]:
        """What depends on time, or on a state against a fixed level, which a window needs.

        A quotient of states has no units, so the numbers that it meets are no levels.
        """
        levelled, unitless = set(self.timed), set[Node]()
        for node in (x for x in order if x in self.moving and x.args):
            moving = [x for x in node.args if x in self.moving]
            quotient = node.op == "div" or (node.op == "mul" and "div" in (x.op for x in moving))
            if quotient or node.kind == "bool" or unitless.issuperset(moving):
                unitless.add(node)
            shifts = node.op in ("add", "sub", "lt", "le") and len(moving) == 1
            shifts &= ZERO not in node.args and moving[0] not in unitless
            # What is added to a plain denominator only keeps it from 0.
            guard = node.op == "div" and self.of[moving[0]] == PLAIN
            if shifts or not (guard or levelled.isdisjoint(moving)):
                levelled.add(node)
        return levelled

    def affine(self, node: Node) -> tuple[Node, Node]:
        """Its core and a scale: it is the core times that, plus a constant."""
        return self.cores.get(node, (node, ONE))

    def _terms(self, node: Node) -> frozenset[Node]:
        core = self.affine(node)[0]
        return self.terms.get(core, frozenset([core]))

    def _crossed_edges(self, order: list[Node], jumping: Collection[Node]) -> list[Node]:
        """Edges on different states that can make a window too: jumps, and factors of a product."""
        levels = [x for x in jumping if x.kind == "bool"]
        grown = dependents(order, [x for x in order if x.op == "exp" and x in self.moving])
        rises = [
            x
            for x in order
            if x.op in ("tanh", "erf", "erfc", "atan", "lt", "le") or (x.op == "div" and x in grown)
            if x in self.moving and x not in self.timed and ZERO not in x.args
        ]
        gated = dependents(order, rises)
        products = [x for x in order if x.op == "mul" and len(gated.intersection(x.args)) == 2]
        several = len({frozenset(x.args) for x in levels}) > 1
        return [*(levels if several else []), *products]

    def _visit(self, node: Node, moving: list[Node]) -> None:
        op, a, b = node.op, moving[0], moving[-1]
        if len(moving) == 1 and op in ("add", "sub", "neg", "mul"):
            core, scale = self.affine(a)
            factor = node.args[node.args[0] is a] if op == "mul" else ONE
            self.cores[node] = core, scale * factor
        if op in ("add", "sub") and len(moving) == 2 and len(self._terms(a)) < MOST_TERMS:
            self.terms[node] = self._terms(a) | self._terms(b)
        if op in _EDGES:
            key = frozenset(node.args) if node.kind == "bool" else node
            for x in moving:
                self.edges.setdefault(self._terms(x), {})[key] = op
        if op in ("mul", "neg", "pow") and self.monomials.issuperset(moving):
            self.monomials.add(node)
        folds = op in (*WAVES, *ROUNDINGS, "abs", "cosh", "hypot", "pow", "load")
        if op == "mul" and len(moving) == 2:
            (base, m), (other, n) = (self.powers.get(x, (x, 1)) for x in moving)
            if base is other:
                self.powers[node] = base, m + n
            folds = self._turns(node)
        folds |= op == "select" and len(moving) == 3
        shapes = [self.of[x] for x in node.args]
        self.of[node] = max(*shapes, FOLDED if folds else PLAIN)
        if op in ("add", "sub", "hypot") and self.of[node]:
            lifts = len(moving) == 1 if op == "hypot" else PLAIN in shapes
            self.of[node] = LIFTED if lifts or node in self.timed else self.of[node]
        if (folds and node not in self.monomials) or not self.placed.isdisjoint(moving):
            self.placed.add(node)

    def is_contact(self, kink: Node) -> bool:
        """Whether it is on a state or on the gap between two, and so may be a wall in free flight.

        Other lone kinks, if there are many, are limiters and clamps at 0.
        """
        if ZERO in kink.args and not self.states.isdisjoint(kink.args):
            return False
        cores = [self.affine(x)[0] for x in kink.args if x in self.moving]
        parts = (y for x in cores for y in (x.args if x.op == "sub" else [x]))
        return all(self.affine(x)[0] in self.states for x in parts)

    def is_placed(self, node: Node) -> bool:
        """Whether it may fold anywhere but where a state is 0."""
        return node in self.placed or node in self.timed

    def is_lone(self, node: Node) -> bool:
        """Whether it is a single edge on the state, which can make no window."""
        if node in self.timed or node in self.joined or any(self.of[x] for x in node.args):
            return False
        return all(len(self.edges.get(self._terms(x), ())) < 2 for x in node.args)

    def is_watched(self, node: Node) -> bool:
        op, timed = node.op, node in self.timed
        if node not in self.moving or node in self.exempt or discontinuities.is_harmless(node):
            return False
        if node.kind == "bool" and self.stepwise.issuperset(node.args):
            return False  # a table's test of its own points
        if op in ("lt", "le", "cosh", *ROUNDINGS):
            return True
        if op == "div":
            return self.of[node.args[1]] == LIFTED and node not in self.stepwise
        if op in BLUNT and op != "abs":
            return timed and (len(node.args) > 1 or self.of[node] > PLAIN)
        if op == "mul":
            base, power = self.powers.get(node, (node, 1))
            return power > LARGEST_EXPANDED_POWER and (timed or self.of[base] > PLAIN)
        if op in WAVES:
            return timed or self.affine(node.args[0])[0] in self.clocks
        return (op in SWEEPS or op in _EDGES) and not self.is_lone(node)
