"""Fine-tune a pretrained Hugging Face model at stage 3, under a memory cap that stage 2 exceeds.

torchrun --nproc-per-node 4 examples/finetune_stage_3.py --cap-mb 1200
torchrun --nproc-per-node 4 examples/finetune_stage_3.py --cap-mb 1200 --stage 2  # out of memory

It learns from Python's own manual. The cap holds while the model loads and trains. It is on each
rank's GPU memory, or without a GPU on the private memory that Linux lets the process add.
"""

import argparse
import contextlib
import ctypes
import os
import resource
import sys
import threading
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, logging

import shardwise

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a hub name or a folder")
parser.add_argument("--output", default="runs/finetuned")
parser.add_argument("--stage", type=int, choices=(2, 3), default=3)
parser.add_argument("--cap-mb", type=int, help="the most that a rank may allocate")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--lr", type=float, default=5e-5)
args = parser.parse_args()
if args.cap_mb and not (torch.cuda.is_available() or sys.platform == "linux"):
    parser.error("--cap-mb needs a GPU or Linux")
logging.disable_progress_bar()

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()


def private_bytes():
    """What RLIMIT_DATA limits."""
    return int(Path("/proc/self/status").read_text().split("VmData:")[1].split()[0]) * 1024


@contextlib.contextmanager
def capped(cap):
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, cap / total))
        yield
        say(f"peak on rank 0: {torch.cuda.max_memory_reserved() / 1e6:.0f} MB")
        return
    ctypes.CDLL(None).mallopt(-3, 65536)  # M_MMAP_THRESHOLD: give freed tensors back at once
    peak = start = private_bytes()
    is_done = threading.Event()

    def watch():
        nonlocal peak
        while not is_done.wait(0.003):
            peak = max(peak, private_bytes())

    threading.Thread(target=watch, daemon=True).start()
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (start + cap, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)
        is_done.set()
    say(f"peak on rank 0: {(peak - start) / 1e6:.0f} MB")


def say(text):
    if rank == 0:
        print(text, flush=True)


@torch.no_grad()
def held_out_loss(model):
    batch = rows[-1:].to(model.device)
    return model.eval()(batch, labels=batch).loss.item()


def train(model):
    optimizer = shardwise.ShardedOptimizer(
        model.parameters(), torch.optim.AdamW, stage=args.stage, module=model, lr=args.lr
    )
    say(f"held-out loss before: {held_out_loss(model):.4f}")
    model.train()
    for step in range(args.steps):
        batch = rows[(step * ranks + rank) % (len(rows) - 1)][None].to(device)
        model(batch, labels=batch, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    say(f"held-out loss after: {held_out_loss(model):.4f}")
    say(optimizer.memory_report())


tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = tokenizer("\n".join(topics.values())[:20_000], return_tensors="pt", verbose=False)
rows = tokens.input_ids[0].unfold(0, 32, 32)
with torch.device("meta"):  # imports the model's code, which the cap is not about
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model))

with capped(args.cap_mb * 10**6) if args.cap_mb else contextlib.nullcontext():
    with shardwise.init_sharded() if args.stage == 3 else contextlib.nullcontext():
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    train(model.to(device))

if rank == 0:  # alone, while the other ranks wait; the full model comes to its CPU
    model.save_pretrained(args.output)
    tokenizer.save_pretrained(args.output)
    plain = AutoModelForCausalLM.from_pretrained(args.output)
    say(f"held-out loss of {args.output} in plain transformers: {held_out_loss(plain):.4f}")
dist.barrier()
dist.destroy_process_group()
