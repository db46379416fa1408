"""Fit a drug's kinetics to 300 subjects, each with their own doses and sampling times.

One solve gives every subject's predictions and their Jacobian, for scipy.optimize.least_squares.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import least_squares

from bridge import de

COUNT, FITTED = 300, ["ka", "cl", "v", "lag"]
rng = np.random.default_rng(0)
doses, samples = rng.integers(1, 4, COUNT), rng.integers(3, 6, COUNT)
subjects = {
    "size": rng.normal(75, 12, COUNT).clip(40) / 70,
    "dose_times": [12.0 * np.arange(n) for n in doses],
    "doses": [rng.choice([100.0, 200.0, 400.0], n) for n in doses],  # mg
    "sample_times": [
        np.sort(rng.uniform(1, 12 * k, n)) for k, n in zip(doses, samples, strict=True)
    ],
}


def concentration(u, p, t):
    return u[1] / (p["v"] * p["size"])


def f(u, p, t):
    absorbed = p["ka"] * u[0]
    return [-absorbed, absorbed - p["cl"] * p["size"] ** 0.75 * concentration(u, p, t)]


def swallow(integrator):
    integrator.u[0] += integrator.p["doses"][integrator.event_index]


def table(values):
    return subjects | {name: np.full(COUNT, x) for name, x in zip(FITTED, values, strict=True)}


truth = np.array([1.2, 4.0, 40.0, 0.5])  # per hour, L per hour, L, hours
prob = de.ODEProblem(f, [0.0, 0.0], (0, 36), {name: x[0] for name, x in table(truth).items()})
solver = de.prepare(
    de.EnsembleProblem(prob, p=table(truth)),
    callback=de.PresetTimeCallback(lambda p: p["dose_times"] + p["lag"], swallow),
    saveat=lambda p: p["sample_times"],
    observe=concentration,
    wrt=FITTED,
)
clean = solver().array  # (subject, sample), with NaN after a subject's last
measured = ~np.isnan(clean)
data = np.log(clean[measured]) + 0.05 * rng.standard_normal(measured.sum())


def residuals(x):
    """In logarithms, of the parameters and of the concentrations."""
    return np.log(solver(p=table(np.exp(x))).array[measured]) - data


def jacobian(x):
    sol = solver(p=table(np.exp(x)))
    return sol.jacobian[measured] * np.exp(x) / sol.array[measured, None]


fit = least_squares(
    residuals, np.log([2.0, 2.0, 20.0, 0.2]), jacobian, (-3, np.log([9, 99, 999, 0.9]))
)
errors = np.sqrt(np.diag(np.linalg.inv(fit.jac.T @ fit.jac)) * np.var(fit.fun))
for name, x, error, true in zip(FITTED, np.exp(fit.x), errors, truth, strict=True):
    print(f"{name:4}{x:7.3f} +- {x * error:.3f}   truth {true:g}")
assert (abs(fit.x - np.log(truth)) < 3 * errors).all() and errors.max() < 0.1

figure, ax = plt.subplots(figsize=(6, 3.5), layout="constrained")
ax.loglog(np.exp(data + fit.fun), np.exp(data), ".", markersize=3)
ax.set(xlabel="fitted, mg/L", ylabel="measured, mg/L")
figure.savefig("population_fit.png")
