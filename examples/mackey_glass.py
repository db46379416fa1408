"""Mackey and Glass's model of blood cells: a longer lag doubles the period, on the way to chaos."""

import matplotlib.pyplot as plt
import numpy as np

from bridge import de


def f(u, h, p, t):
    then = h(p, t - p["lag"])
    return 0.2 * then / (1 + then**10) - 0.1 * u


prob = de.DDEProblem(f, 1.2, lambda p, t: 1.2, (0, 3000), {"lag": 17.0})
lags = np.linspace(4, 25, 1000)
sol = de.solve(de.EnsembleProblem(prob, de.grid(lag=lags)), saveat=np.arange(2000, 3000, 0.25))
print(sol)

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
one, times = de.solve(prob), np.arange(500, 3000, 0.2)
left.plot(one(times), one(times - 17), linewidth=0.4)
left.set(xlabel="u(t)", ylabel="u(t - 17)", title="The attractor at a lag of 17")
u = sol.array
member, at = np.nonzero((u[:, 1:-1] > u[:, :-2]) & (u[:, 1:-1] >= u[:, 2:]))
right.plot(lags[member], u[member, at + 1], ",k")
right.set(xlabel="lag", ylabel="peaks of u")
figure.savefig("mackey_glass.png")
