"""Train a small GPT from a YAML config. One flag in the config turns sharding on.

torchrun --nproc-per-node 2 examples/demo/train.py [options] [a.b=c ...]
"""

import json
import math
import os
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from gpt import GPT
from memory import peak_bytes, state_bytes
from safetensors.torch import save_file
from settings import argument_parser, needs_ddp, read_config
from text import Text
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

import shardwise
from shardwise.adapters.mmf import build_optimizer, build_scheduler, clip_gradients

LOG_LINES = 5  # in place of the bar, whose redraws would fill a log file


def parse_arguments():
    parser = argument_parser(__doc__)
    parser.add_argument("--weights", type=Path, help="safetensors file for the final weights")
    parser.add_argument("--report", type=Path, help="JSON file for the measurements")
    return parser.parse_intermixed_args()


def join_ranks():
    """Start the process group, on GPUs if each rank can have one. Returns this rank's device."""
    if "RANK" not in os.environ:
        raise ValueError(f"Launch it with: torchrun --nproc-per-node 2 {sys.argv[0]}")
    device = torch.device("cpu")
    local_ranks = int(os.environ["LOCAL_WORLD_SIZE"])
    if dist.is_nccl_available() and torch.cuda.device_count() >= local_ranks:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    store, rank, ranks = next(dist.rendezvous("env://"))
    # torchrun's store outlives a restart. Without a prefix, ranks find the dead ones' addresses.
    store = dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    return device


def resume(folder, model, optimizer, scheduler):
    """Load the checkpoint if there is one. Returns the number of steps already made."""
    try:
        extra = shardwise.load_checkpoint(
            folder, model=model, optimizer=optimizer, extra={"scheduler": scheduler}
        )
    except FileNotFoundError:
        return 0
    if dist.get_rank() == 0:
        print(f"Resumed from {folder} after step {extra['updates']}.", flush=True)
    return extra["updates"]


def train(arguments, device):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    config = read_config(arguments, ranks)
    training = config.training
    text = Text(arguments.text, config.model_config.gpt.context)
    seed = max(training.seed or 0, 0)
    torch.manual_seed(seed)

    gpt = GPT(**config.model_config.gpt).to(device)
    model = DistributedDataParallel(gpt, gradient_as_bucket_view=True) if needs_ddp(config) else gpt
    optimizer = build_optimizer(model, config)
    scheduler = build_scheduler(optimizer, config)

    done = resume(arguments.checkpoint, model, optimizer, scheduler) if arguments.checkpoint else 0

    label = "sharded" if config.optimizer.enable_state_sharding else "unsharded"
    steps = range(done + 1, training.max_updates + 1)
    has_bar = rank == 0 and sys.stderr.isatty()
    progress = tqdm(steps, f"{label:>9}", training.max_updates, initial=done, disable=not has_bar)
    log_interval = math.ceil(training.max_updates / LOG_LINES)
    first_loss = held_out_loss(gpt, text, device)
    seconds = []
    for step in progress:
        sequences = text.batch(seed, step, training.batch_size)[rank::ranks].to(device)
        start = time.perf_counter()

        optimizer.zero_grad()
        loss = model(sequences)
        loss.backward()
        clip_gradients(model, optimizer, step, None, config)
        optimizer.step()
        scheduler.step()

        # Reading the loss also waits for a GPU to finish the step.
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
        seconds.append(time.perf_counter() - start)
        is_last = step == training.max_updates
        if rank == 0 and not has_bar and (step % log_interval == 0 or is_last):
            print(f"{label}: step {step}/{training.max_updates}, loss={loss:.3f}", flush=True)
        interval = training.checkpoint_interval or training.max_updates
        if arguments.checkpoint and (step % interval == 0 or is_last):
            extra = {"updates": step, "scheduler": scheduler}
            shardwise.save_checkpoint(
                arguments.checkpoint, model=model, optimizer=optimizer, extra=extra
            )

    memory = torch.tensor([peak_bytes(device), state_bytes(optimizer)], device=device)
    dist.all_reduce(memory, dist.ReduceOp.MAX)
    return gpt, {
        "device": f"{device.type} with {dist.get_backend()}",
        "parameters": sum(param.numel() for param in gpt.parameters()),
        "steps": len(seconds),
        "peak_bytes": memory[0].item(),
        "state_bytes": memory[1].item(),
        "step_seconds": statistics.median(seconds) if seconds else None,
        "first_loss": first_loss,
        "final_loss": held_out_loss(gpt, text, device),
    }


@torch.no_grad()
def held_out_loss(gpt, text, device):
    # In small batches, so that this does not set the peak of memory.
    return statistics.mean(gpt(batch.to(device)).item() for batch in text.held_out().split(4))


def main():
    arguments = parse_arguments()
    try:
        gpt, report = train(arguments, join_ranks())
    except (ValueError, OSError, ImportError, shardwise.CheckpointError) as error:
        sys.exit(f"error: {error}")
    if dist.get_rank() == 0:
        print(f"Held-out loss: {report['first_loss']:.4f} -> {report['final_loss']:.4f}")
        if arguments.weights:
            save_file(gpt.state_dict(), arguments.weights)
        if arguments.report:
            arguments.report.write_text(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
