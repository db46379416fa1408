"""The price of a call option from 200,000 paths of an SDE, against Black and Scholes's formula."""

from statistics import NormalDist

import numpy as np

from bridge import de

RATE, VOLATILITY, SPOT, STRIKE = 0.03, 0.25, 100.0, 110.0

prob = de.SDEProblem(lambda s, p, t: RATE * s, lambda s, p, t: VOLATILITY * s, SPOT, (0, 1))
sol = de.solve(de.EnsembleProblem(prob), trajectories=200_000, saveat=1 / 52, seed=0)
print(sol)

payoff = np.exp(-RATE) * np.maximum(sol.final - STRIKE, 0)
error = payoff.std() / np.sqrt(len(sol))
d = (np.log(SPOT / STRIKE) + RATE) / VOLATILITY + VOLATILITY / 2
exact = SPOT * NormalDist().cdf(d) - STRIKE * np.exp(-RATE) * NormalDist().cdf(d - VOLATILITY)
print(f"price {payoff.mean():.3f} +- {error:.3f}; the formula gives {exact:.3f}")
assert abs(payoff.mean() - exact) < 4 * error

ax = sol.plot()
ax.plot(sol.t, sol.array[:5].T, linewidth=0.6, color="0.4")
ax.set(xlabel="years", ylabel="price")
ax.figure.savefig("monte_carlo.png")
