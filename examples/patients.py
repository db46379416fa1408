"""50,000 simulated patients from a DataFrame, each with their own doses and sampling times."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from bridge import de

COUNT = 50_000
generator = np.random.default_rng(0)
doses, samples = generator.integers(1, 7, COUNT), generator.integers(2, 6, COUNT)
weight = generator.normal(75, 12, COUNT).clip(40)
patients = pd.DataFrame(
    {
        "absorption": generator.lognormal(0, 0.3, COUNT),  # per hour
        "clearance": 4 * (weight / 70) ** 0.75 * generator.lognormal(0, 0.25, COUNT),  # L per hour
        "volume": 0.6 * weight,  # L
        "dose_times": [12.0 * np.arange(n) for n in doses],
        "doses": [[400] + [200] * (n - 1) for n in doses],  # mg
        "sample_times": [np.sort(generator.uniform(0, 72, n)) for n in samples],
    }
)


def f(u, p, t):
    gut, concentration = u
    absorbed = p["absorption"] * gut
    return [-absorbed, (absorbed - p["clearance"] * concentration) / p["volume"]]


def swallow(integrator):
    integrator.u[0] += integrator.p["doses"][integrator.event_index]


prob = de.ODEProblem(f, [0, 0], (0, 72), patients.iloc[0].to_dict())
sol = de.solve(
    de.EnsembleProblem(prob, p=patients),
    callback=de.PresetTimeCallback(lambda p: p["dose_times"], swallow),
    saveat=lambda p: p["sample_times"],
    save_idxs=2,
    keep=de.OverTime(lambda u, p, t: u[1]),
)
print(sol)
patients["peak"], patients["exposure"] = sol.max, sol.integral
print(patients.groupby(doses)[["peak", "exposure"]].median().rename_axis("doses").round(1))

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
for k in range(3):
    (line,) = sol[k].plot(ax=left, label=f"patient {k}").lines[-1:]
    left.plot(sol[k].t, sol[k].u, "o", color=line.get_color())
left.set(xlabel="hours", ylabel="mg/L", title="Three patients and their samples")
left.legend()
right.hist(sol.max, bins=100)
right.set(xlabel="peak, mg/L", ylabel="patients", title="Peak concentration")
figure.savefig("patients.png")
