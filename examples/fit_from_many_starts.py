"""Fit a predator-prey model to noisy data with scipy.optimize, from many starts.

The misfit has many local minima, since a cycle can line up with the data in several ways. One
ensemble scores 2,000 random starts, and the best of them are then polished together.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import minimize

from bridge import de


def predators(u, p, t):
    growth, predation, conversion, death = np.exp(p)  # in logarithms, so that rates stay positive
    prey, hunters = u
    return [(growth - predation * hunters) * prey, (conversion * prey - death) * hunters]


rng = np.random.default_rng(0)
truth = np.array([1.5, 1.0, 1.0, 3.0])
prob = de.jit(de.ODEProblem(predators, [1.0, 1.0], (0, 10), np.log(truth)))
options = {"saveat": 0.25, "reltol": 1e-8, "abstol": 1e-10}
clean = de.solve(prob, de.Tsit5(), **options).u
data = clean * np.exp(0.05 * rng.standard_normal(clean.shape))


def misfit(u, p):
    return np.mean((u - data) ** 2)


def misfits(rows):
    return de.value_and_grad(misfit, de.EnsembleProblem(prob, p=rows), de.Tsit5(), **options)


def total(x):
    """The starts do not affect each other, so minimising the sum minimises each."""
    values, grad = misfits(x.reshape(-1, 4))
    return values.sum(), grad.p.ravel()


starts = rng.uniform(-1, 1.5, (2000, 4))
best = starts[np.argsort(misfits(starts)[0])[:16]]
fit = minimize(total, best.ravel(), jac=True, bounds=[(-2, 2)] * best.size, options={"maxiter": 80})
ends = fit.x.reshape(-1, 4)
values = misfits(ends)[0]
found = np.exp(ends[values.argmin()])

print(f"{np.sum(values < 1.1 * values.min())} of {len(ends)} starts reached the best fit")
print("rates:", found.round(3), "truth:", truth)
assert np.allclose(found, truth, rtol=0.1)

sol = de.solve(prob, p=np.log(found), saveat=0.25)
ax = sol.plot()
ax.set_prop_cycle(None)
ax.plot(sol.t, data, ".")
ax.legend(["prey", "hunters"])
ax.figure.set_size_inches(7, 3.5)
plt.savefig("fit_from_many_starts.png")
