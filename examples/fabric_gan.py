"""Train a GAN with Fabric, both of its optimizers sharded over two devices.

    python examples/fabric_gan.py
    python examples/fabric_gan.py --strategy ddp

The generator learns to draw points from eight clusters on a circle.
"""

import argparse
import math

import lightning
import torch
from torch import nn
from torch.nn.functional import softplus

import shardwise.adapters.lightning  # noqa: F401  (registers strategy="shardwise")

NOISE, WIDTH, BATCH, SPREAD = 8, 64, 128, 0.1
ANGLES = torch.arange(8) * math.pi / 4
CENTRES = 2 * torch.stack([ANGLES.cos(), ANGLES.sin()], dim=1)


def real_points(count):
    return CENTRES[torch.randint(len(CENTRES), (count,))] + SPREAD * torch.randn(count, 2)


def network(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, WIDTH),
        nn.LeakyReLU(0.2),
        nn.Linear(WIDTH, WIDTH),
        nn.LeakyReLU(0.2),
        nn.Linear(WIDTH, outputs),
    )


def set_up(fabric, model):
    return fabric.setup(model, torch.optim.Adam(model.parameters(), lr=3e-3, betas=(0.5, 0.9)))


def update(fabric, model, optimizer, loss):
    optimizer.zero_grad()
    fabric.backward(loss)
    fabric.clip_gradients(model, optimizer, max_norm=5.0)
    optimizer.step()


@torch.no_grad()
def report(fabric, generator, step):
    points = generator(torch.randn(1000, NOISE, device=fabric.device)).cpu()
    distances, nearest = torch.cdist(points, CENTRES).min(dim=1)
    found = len(nearest[distances < 3 * SPREAD].unique())
    fabric.print(f"step {step}: {distances.mean():.3f} from a centre, {found} of 8 clusters found")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--strategy", default="shardwise")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--steps", type=int, default=500)
    options = parser.parse_args()

    accelerator = "cuda" if torch.cuda.device_count() >= options.devices else "cpu"
    fabric = lightning.Fabric(
        strategy=options.strategy, accelerator=accelerator, devices=options.devices
    )
    fabric.launch()
    fabric.seed_everything(fabric.global_rank)
    generator, generator_optimizer = set_up(fabric, network(NOISE, 2))
    critic, critic_optimizer = set_up(fabric, network(2, 1))

    report(fabric, generator, 0)
    for step in range(1, options.steps + 1):
        real = fabric.to_device(real_points(BATCH))
        fake = generator(torch.randn(BATCH, NOISE, device=fabric.device))
        loss = softplus(-critic(real)).mean() + softplus(critic(fake.detach())).mean()
        update(fabric, critic, critic_optimizer, loss)
        update(fabric, generator, generator_optimizer, softplus(-critic(fake)).mean())
        if step % 100 == 0 or step == options.steps:
            report(fabric, generator, step)


if __name__ == "__main__":
    main()
