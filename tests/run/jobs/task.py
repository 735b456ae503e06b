"""What every job here trains. A step takes all the rows, so their order does not matter."""

import torch
import torch.distributed as dist
from torch import nn

STEPS, RATE, MOMENTUM, CLIP = 3, 0.1, 0.9, 0.05
ROWS = torch.randn(8, 6, generator=torch.Generator().manual_seed(1))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))

    def forward(self, rows):
        return {"loss": (self.layers(rows) - 1).square().mean()}


def own_rows():
    return ROWS[dist.get_rank() :: dist.get_world_size()]


def sgd(params):
    return torch.optim.SGD(params, lr=RATE, momentum=MOMENTUM)


def weights(model):
    return torch.cat([param.detach().flatten() for param in model.parameters()])


def save(model):
    found = weights(model)
    if dist.get_rank() == 0:
        torch.save(found, "weights.pt")
