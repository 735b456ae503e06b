"""Time `fuse_step` beside torch's own fastest step, on many small tensors.

python -m benchmarks.fuse [--tensors 2000] [--elements 256] [--device cpu] [--json]
"""

import argparse
import json
import statistics
import time

import torch

from shardwise.adapters.bagua import fuse_optimizer

# The optimizer, the keyword of torch's fastest kernel, and the speed-up that is promised.
CASES = [("RMSprop", "foreach", 3.0), ("Adamax", "foreach", 3.0), ("AdamW", "fused", 1.5)]
WARM_UP = 3


def build(name, tensors, elements, device, **options):
    torch.manual_seed(0)
    params = [torch.randn(elements, device=device, requires_grad=True) for _ in range(tensors)]
    return params, getattr(torch.optim, name)(params, lr=1e-3, **options)


def timed(step, device):
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    step()
    wait()
    return time.perf_counter() - start


def measure(name, kernel, target, tensors=2000, elements=256, device="cpu", steps=30):
    """The two take turns, so that a busy machine slows both. Each step has new gradients."""
    plain_params, plain = build(name, tensors, elements, device, **{kernel: True})
    fused_params, fused = build(name, tensors, elements, device)
    fuse_optimizer(fused)
    runs = [(plain_params, plain.step, []), (fused_params, fused.fuse_step, [])]
    for _ in range(WARM_UP + steps):
        grads = torch.randn(tensors, elements, device=device)
        for params, step, seconds in runs:
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad.clone()
            seconds.append(timed(step, device))
    torch.testing.assert_close(fused_params, plain_params)
    theirs, ours = (statistics.median(seconds[WARM_UP:]) for _, _, seconds in runs)
    return {
        "optimizer": name,
        "baseline": f"{kernel}=True",
        "baseline_ms": theirs * 1e3,
        "fuse_step_ms": ours * 1e3,
        "speed_up": theirs / ours,
        "target": target,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tensors", type=int, default=2000)
    parser.add_argument("--elements", type=int, default=256, help="in each tensor")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if min(args.tensors, args.elements, args.steps, args.threads) < 1:
        parser.error("--tensors, --elements, --steps and --threads must be 1 or more")
    torch.set_num_threads(args.threads)
    rows = [measure(*case, args.tensors, args.elements, args.device, args.steps) for case in CASES]
    if args.json:
        print(json.dumps(rows, indent=2))
        return
    print(
        f"{args.tensors:,} tensors of {args.elements:,} elements on {args.device}, "
        f"{args.threads} thread(s), torch {torch.__version__}, median of {args.steps} steps\n"
    )
    print("| Optimizer | Baseline | Its step | `fuse_step` | Speed-up | Target |")
    print("|---|---|---|---|---|---|")
    for row in rows:
        print(
            "| {optimizer} | `{baseline}` | {baseline_ms:.1f} ms | {fuse_step_ms:.1f} ms "
            "| {speed_up:.1f}x | {target:g}x |".format(**row)
        )


if __name__ == "__main__":
    main()
