"""A DeepSpeed script, with one import changed.

torchrun --nproc-per-node 2 examples/deepspeed_train.py --deepspeed_config configs/ds_config.json

With --save_dir, a second run goes on from the first, on any number of ranks. For a model
that does not fit a GPU, set "stage": 3 in the config and pass --zero_init.
"""

import argparse

import torch
from torch import nn
from torch.utils.data import TensorDataset

from shardwise.adapters import deepspeed  # was: import deepspeed


def main() -> None:
    parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
    parser.add_argument("--steps", type=int, default=50, help="stop after this update")
    parser.add_argument("--save_dir", help="resume from this folder, and save to it at the end")
    parser.add_argument("--zero_init", action="store_true", help="shard the model as it is built")
    args = parser.parse_args()

    torch.manual_seed(0)
    points = torch.randn(4800, 32)
    classes = (points @ torch.randn(32, 10)).argmax(dim=1)
    with deepspeed.zero.Init(config_dict_or_path=args.deepspeed_config, enabled=args.zero_init):
        model = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 10))
    engine, _, loader, _ = deepspeed.initialize(
        args=args, model=model, training_data=TensorDataset(points, classes)
    )
    if args.save_dir:
        engine.load_checkpoint(args.save_dir)

    batches = deepspeed.utils.RepeatingLoader(loader)
    dtype, _ = engine.get_data_types()
    while engine.global_steps < args.steps:
        inputs, targets = next(batches)
        logits = engine(inputs.to(engine.device, dtype))
        loss = nn.functional.cross_entropy(logits.float(), targets.to(engine.device))
        engine.backward(loss)
        engine.step()
        if engine.was_step_applied() and engine.global_steps % 10 == 0 and engine.global_rank == 0:
            print(
                f"step {engine.global_steps}: loss {loss.item():.3f}, lr {engine.get_lr()[0]:.2g}"
            )

    if args.save_dir:
        engine.save_checkpoint(args.save_dir)
    deepspeed.comm.destroy_process_group()


if __name__ == "__main__":
    main()
