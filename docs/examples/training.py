"""Trains a layer through candidate laws, and each law's constants with it.

Four sensors see a mixture of two hidden quantities. The layer learns to read the one that y depends
on, and the saturating law should then explain y best.
"""

import torch

import ptxexpr as px
from ptxexpr.integrations.torch import score

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
hidden = torch.randn(256, 2)
sensors, y = (hidden @ torch.randn(2, 4)).to(device), (3 * torch.tanh(2 * hidden[:, 0])).to(device)

texts = ["a*tanh(b*x0) + c", "a*x0^3 + b*x0 + c", "a*exp(b*x0) + c", "a*log(-1 - x0^2)"]
laws = px.Population(texts, parameters=["a", "b", "c"])
layer = torch.nn.Linear(4, 1, device=device)
constants = torch.nn.Parameter(torch.full((len(laws), 3), 0.5, device=device))
optimiser = torch.optim.Adam([constants, *layer.parameters()], lr=0.1)

for _ in range(200):
    optimiser.zero_grad()
    losses = score(laws, layer(sensors), y, params=constants)  # inf for the last, which is NaN
    losses.sum().backward()
    optimiser.step()

best = int(losses.argmin())
print(f"{texts[best]}: mse {losses[best].item():.1e}, constants {constants[best].tolist()}")
