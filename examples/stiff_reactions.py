"""Robertson's stiff reactions, over a grid of two rate constants."""

import matplotlib.pyplot as plt
import numpy as np

from bridge import de


def f(u, p, t):
    a, b, c = u
    slow, fast, back = p["slow"] * a, 3e7 * b**2, p["back"] * b * c
    return [back - slow, slow - back - fast, fast]


prob = de.ODEProblem(f, [1, 0, 0], (0, 1e12), {"slow": 0.04, "back": 1e4})
rates = de.grid(slow=np.geomspace(0.004, 0.4, 200), back=np.geomspace(1e3, 1e5, 200))
half_gone = de.ContinuousCallback(lambda u, t, integrator: u[0] - 0.5, de.terminate_b)
sol = de.solve(de.EnsembleProblem(prob, rates), de.Rodas5P(), callback=half_gone, abstol=1e-10)
print(sol)

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
one = de.solve(prob, de.Rodas5P(), abstol=1e-12, saveat=np.geomspace(1e-5, 1e8, 300))
left.semilogx(one.t, one.u * [1, 1e4, 1], label=["A", "10,000 B", "C"])
left.set(xlabel="t", title="One trajectory")
left.legend()
half_life = np.log10(sol.to_xarray().t_final).rename("log10 of the half-life of A")
half_life.plot(ax=right, xscale="log", yscale="log")
right.set_title("40,000 trajectories")
figure.savefig("stiff_reactions.png")
