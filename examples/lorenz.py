"""10,000 Lorenz trajectories from a Python prob_func, on a GPU if there is one."""

import random

from bridge import cuda, de


def f(u, p, t):
    x, y, z = u
    sigma, rho, beta = p
    return [sigma * (y - x), x * (rho - z) - y, x * y - beta * z]


u0 = [1.0, 0.0, 0.0]
p = [10.0, 28.0, 8 / 3]


def prob_func(prob, i, repeat):
    return de.remake(
        prob, u0=[random.uniform(0, 1) * x for x in u0], p=[random.uniform(0, 1) * x for x in p]
    )


prob = de.jit32(de.ODEProblem(f, u0, (0.0, 100.0), p))
ensemble = de.EnsembleProblem(prob, prob_func=prob_func)
# Pass cuda.CUDABackend() or cuda.CPU() to EnsembleGPUKernel to insist on one of them.
sol = de.solve(
    ensemble, cuda.GPUTsit5(), cuda.EnsembleGPUKernel(), trajectories=10_000, saveat=0.01
)
print(sol)
print("(trajectory, time, state):", sol.array.shape)
print("mean final state:", sol.final.mean(axis=0))
