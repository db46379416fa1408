"""Train a 2-50-2 tanh network on the spiral du/dt = u**3 @ [[-0.1, 2], [-2, -0.1]]."""

import matplotlib.pyplot as plt
import torch

from bridge.torch import odeint

torch.manual_seed(0)
torch.set_num_threads(1)  # the tensors are too small to gain from more

A = torch.tensor([[-0.1, 2.0], [-2.0, -0.1]])
y0, t = torch.tensor([2.0, 0.0]), torch.linspace(0, 25, 1000)
spiral = odeint(lambda t, y: y**3 @ A, y0, t)


class Field(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layers = torch.nn.Linear(2, 50), torch.nn.Tanh(), torch.nn.Linear(50, 2)
        self.net = torch.nn.Sequential(*layers)

    def forward(self, t, y):
        return self.net(y**3)


def error_on(starts):
    """Over paths of 10 times each, from these points of the spiral."""
    wanted = spiral[starts + torch.arange(10)[:, None]]
    return (odeint(field, spiral[starts], t[:10]) - wanted).abs().mean()


STEPS = 800
field, everywhere = Field(), torch.arange(990)
optimiser = torch.optim.Adam(field.parameters(), 0.02)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
before = error_on(everywhere).item()
for _ in range(STEPS):
    optimiser.zero_grad()
    error_on(torch.randperm(990)[:20]).backward()
    optimiser.step()
    schedule.step()
after = error_on(everywhere).item()

print(f"mean error over short paths: {before:.4f} before training, {after:.4f} after")
assert after < before / 20

with torch.no_grad():
    plt.plot(*spiral.T, label="spiral")
    plt.plot(*odeint(field, y0, t).T, "--", label="network")
plt.legend()
plt.savefig("neural_spiral.png")
