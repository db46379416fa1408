"""The Gillespie algorithm on one core, beside a tuned Numba loop and rebop.

pip install numba rebop && python benchmarks/jumps.py
"""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import dataclass

import numba
import numpy as np
import rebop

from bridge import de

SAVES = 200


@dataclass
class Network:
    u0: dict[str, int]
    reactions: list[tuple[float, str, str]]  # the constant, the reactants and the products
    end: float
    paths: int

    def net(self):
        return [
            {x: b.split().count(x) - a.split().count(x) for x in f"{a} {b}".split()}
            for _, a, b in self.reactions
        ]


NETWORKS = {
    "SIR": Network({"S": 999, "I": 1, "R": 0}, [(1e-4, "S I", "I I"), (0.01, "I", "R")], 250, 8000),
    # Vilar, Kueh, Barkai and Leibler, PNAS 99, 2002.
    "Vilar": Network(
        {"Da": 1, "Dr": 1, "Dpa": 0, "Dpr": 0, "Ma": 0, "Mr": 0, "A": 0, "R": 0, "C": 0},
        [
            *[(1, "Da A", "Dpa"), (50, "Dpa", "Da A"), (1, "Dr A", "Dpr"), (100, "Dpr", "Dr A")],
            *[(50, "Da", "Da Ma"), (500, "Dpa", "Dpa Ma"), (0.01, "Dr", "Dr Mr")],
            *[(50, "Dpr", "Dpr Mr"), (50, "Ma", "Ma A"), (5, "Mr", "Mr R"), (2, "A R", "C")],
            *[(1, "C", "R"), (10, "Ma", ""), (0.5, "Mr", ""), (1, "A", ""), (0.2, "R", "")],
        ],
        200,
        32,
    ),
    "ring of 1,000": Network(
        {f"X{k}": 10 for k in range(1000)},
        [(1, f"X{k}", f"X{(k + 1) % 1000}") for k in range(1000)],
        2,
        16,
    ),
}


def with_bridge(network):
    constants = [k for k, _, _ in network.reactions]
    reactants = [Counter(a.split()) for _, a, _ in network.reactions]
    jump = de.MassActionJump(constants, reactants, network.net())
    prob = de.JumpProblem(de.DiscreteProblem(network.u0, network.end), de.Direct(), jump)
    settings = {"trajectories": network.paths, "saveat": network.end / SAVES, "threads": 1}
    return lambda: de.solve(de.EnsembleProblem(prob), de.SSAStepper(), seed=1, **settings).array


def with_numba(network):
    """The loop that one would write for this very network: counts in registers, no tables."""
    names, last = ", ".join(network.u0), len(network.reactions) - 1
    sums, branches = [], []
    for j, ((k, reactants, _), net) in enumerate(
        zip(network.reactions, network.net(), strict=True)
    ):
        sums.append(f"a{j} = {f'a{j - 1} + ' * bool(j)}{' * '.join([str(k), *reactants.split()])}")
        test = "else" if j == last else f"{'elif' if j else 'if'} pick < a{j}"
        branches.append(f"{test}: {'; '.join(f'{x} += {n}' for x, n in net.items() if n)}")
    indent = "\n" + " " * 12
    source = f"""
def run(rng, out):
    for path in range(len(out)):
        {names} = {tuple(map(float, network.u0.values()))}
        t, row = 0.0, 0
        while True:
            {indent.join(sums)}
            t = t + rng.standard_exponential() / a{last} if a{last} > 0 else np.inf
            while row <= {SAVES} and row * {network.end / SAVES} < t:
                {"; ".join(f"out[path, row, {k}] = {x}" for k, x in enumerate(network.u0))}
                row += 1
            if row > {SAVES}:
                break
            pick = rng.random() * a{last}
            {indent.join(branches)}
    return out
"""
    exec(source, scope := {"np": np})
    run = numba.njit(scope["run"], error_model="numpy", fastmath={"contract", "arcp", "nsz"})
    shape = network.paths, SAVES + 1, len(network.u0)
    return lambda: run(np.random.Generator(np.random.SFC64(1)), np.empty(shape))


def with_rebop(network):
    """Its compiled core, without the xarray Dataset that it would make for each path."""
    model = rebop.Gillespie()
    for k, reactants, products in network.reactions:
        model.add_reaction(k, reactants.split(), products.split())
    model.gillespie.set_init(network.u0)
    sparse = len(network.u0) > 100  # its own choice is the slower one for the ring
    return lambda: [
        model.gillespie.run(network.end, SAVES, params={}, seed=seed, sparse=sparse)
        for seed in range(network.paths)
    ]


def main():
    for name, network in NETWORKS.items():
        calls = {"bridge": with_bridge(network), "rebop": with_rebop(network)}
        if len(network.reactions) < 100:
            calls["Numba"] = with_numba(network)
            means = [calls[x]()[..., -1].mean() for x in ("bridge", "Numba")]
            assert np.isclose(*means, rtol=0.05), means
        best = dict.fromkeys(calls, np.inf)
        for _ in range(3):
            for peer, call in calls.items():
                start = time.process_time()
                call()
                best[peer] = min(best[peer], (time.process_time() - start) / network.paths)
        shown = (f"{x} {1e6 * t:,.1f} µs ({t / best['bridge']:.1f})" for x, t in best.items())
        print(f"{name}, for a path: {', '.join(shown)}")


if __name__ == "__main__":
    main()
