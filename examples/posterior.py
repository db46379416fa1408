"""The posterior of an epidemic's rates, from daily counts of the sick, by NumPyro's NUTS."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
from numpyro import distributions, infer

from bridge import de
from bridge.jax import function


def epidemic(u, p, t):
    susceptible, sick = u
    infections = p["contact"] * susceptible * sick / 1000
    return [-infections, infections - p["recovery"] * sick]


truth = {"contact": 1.6, "recovery": 0.45}  # per day
prob = de.ODEProblem(epidemic, [997.0, 3.0], (0, 14), truth)
sick = function(prob, saveat=np.arange(1, 15), observe=lambda u, p, t: u[1])
counts = np.random.default_rng(0).poisson(sick())


def model():
    rates = {name: numpyro.sample(name, distributions.LogNormal(0, 1)) for name in truth}
    numpyro.sample("counts", distributions.Poisson(sick(p=rates)), obs=counts)


nuts = infer.NUTS(model, init_strategy=infer.init_to_median())
chain = infer.MCMC(nuts, num_warmup=200, num_samples=400, progress_bar=False)
chain.run(jax.random.key(0))
for name, draws in chain.get_samples().items():
    print(f"{name:9}{draws.mean():.3f} +- {draws.std():.3f}   truth {truth[name]}")
    assert abs(draws.mean() - truth[name]) < 3 * draws.std() < 0.15 * truth[name]

draws, days = chain.get_samples(), np.arange(1, 15)
figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
left.plot(draws["contact"], draws["recovery"], ".", markersize=3)
left.plot(*truth.values(), "k+", markersize=14)
left.set(xlabel="contact", ylabel="recovery", title="Draws, and the truth")
right.plot(days, jax.vmap(lambda p: sick(p=p))(draws)[::10].T, "C0", alpha=0.2)
right.plot(days, counts, "k.")
right.set(xlabel="days", ylabel="sick", title="Their paths, and the counts")
figure.savefig("posterior.png")
