"""The demo's training script, except that rank 1 is killed at step 15 of the first attempt."""

import itertools
import os
import runpy
import signal
import sys
from pathlib import Path

import torch

DEMO = Path(__file__).resolve().parents[2] / "examples" / "demo"
backward, steps = torch.Tensor.backward, itertools.count(1)


def backward_or_die(loss):
    if next(steps) == 15:
        os.kill(os.getpid(), signal.SIGKILL)
    backward(loss)


if __name__ == "__main__":
    if (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0"):
        torch.Tensor.backward = backward_or_die
    sys.path.insert(0, str(DEMO))
    runpy.run_path(str(DEMO / "train.py"), run_name="__main__")
