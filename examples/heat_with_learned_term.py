"""The heat equation u_t = u_xx on [0, 1], by the method of lines with a learned term.

The model has only half of the diffusion. A network with BatchNorm learns the rest from the exact
solution, exp(-t) cos(x), along which the missing term is u_xx / 2 = -u / 2.
"""

import matplotlib.pyplot as plt
import torch

from bridge.torch import odeint

torch.manual_seed(0)
torch.set_num_threads(1)  # the tensors are too small to gain from more

x, t = torch.linspace(0, 1, 11), torch.linspace(0, 1, 11)
exact = torch.exp(-t)[:, None] * torch.cos(x[1:-1])


class Heat(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("ends", torch.cos(x[[0, -1]]))
        self.term = torch.nn.Sequential(
            torch.nn.Linear(1, 6), torch.nn.BatchNorm1d(6), torch.nn.Tanh(), torch.nn.Linear(6, 1)
        )

    def forward(self, t, u):
        ends = torch.exp(-t) * self.ends
        line = torch.cat([ends[:1], u, ends[1:]])
        u_xx = (line[:-2] - 2 * u + line[2:]) / (x[1] - x[0]) ** 2
        return u_xx / 2 + self.term(u[:, None])[:, 0]


heat = Heat()
with torch.no_grad():  # BatchNorm takes its statistics from the data, and then keeps them
    for _ in range(50):
        heat.term(exact.reshape(-1, 1))
heat.eval()


def error():
    return odeint(heat, exact[0], t, rtol=1e-6, atol=1e-8) - exact


STEPS = 300
optimiser = torch.optim.Adam(heat.parameters(), 0.03)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
before = error().abs().max().item()
for _ in range(STEPS):
    optimiser.zero_grad()
    error().square().mean().backward()
    optimiser.step()
    schedule.step()
after = error().abs().max().item()

learned = heat.term(torch.tensor([[0.6]])).item()
print(f"largest error: {before:.1e} before training, {after:.1e} after")
print(f"learned term at u = 0.6: {learned:.3f}, where -u / 2 is -0.300")
assert after < 2e-3
assert abs(learned + 0.3) < 0.02

u = torch.linspace(exact.min(), exact.max(), 50)
figure, ax = plt.subplots(figsize=(6, 3.5), layout="constrained")
ax.plot(u, -u / 2, label="missing term")
ax.plot(u, heat.term(u[:, None]).detach(), "--", label="network")
ax.set(xlabel="u")
ax.legend()
figure.savefig("heat_with_learned_term.png")
