"""Outbreaks from one case, by Gillespie's algorithm: many die out, as often as theory says."""

import matplotlib.pyplot as plt

from bridge import de

PEOPLE, R0, RECOVERY = 1000, 2.5, 0.1


def infection(integrator):
    integrator.u["S"] -= 1
    integrator.u["I"] += 1


def recovery(integrator):
    integrator.u["I"] -= 1
    integrator.u["R"] += 1


infect = de.ConstantRateJump(lambda u, p, t: R0 * RECOVERY * u["S"] * u["I"] / PEOPLE, infection)
recover = de.ConstantRateJump(lambda u, p, t: RECOVERY * u["I"], recovery)
start = de.DiscreteProblem({"S": PEOPLE - 1, "I": 1, "R": 0}, (0, 200))
prob = de.JumpProblem(start, de.Direct(), infect, recover)
sol = de.solve(de.EnsembleProblem(prob), de.SSAStepper(), trajectories=20_000, saveat=1, seed=1)
print(sol)

infected, reached = sol.array[:, :, 1], PEOPLE - sol.array[:, -1, 0]
minor = (reached < PEOPLE / 10).mean()
print(f"{minor:.1%} of outbreaks stay minor; a branching process gives {1 / R0:.1%}")
assert abs(minor - 1 / R0) < 0.015

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
left.step(sol.t, infected[:40].T, where="post", linewidth=0.6, color="C0")
left.set(xlabel="days", ylabel="infected")
right.hist(reached, bins=100, log=True)
right.set(xlabel="people ever infected", ylabel="outbreaks")
figure.savefig("epidemic.png")
