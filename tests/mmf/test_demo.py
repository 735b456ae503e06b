import re
import sys

import pytest
import torch
from safetensors.torch import load_file

from shardwise.integration import open_checkpoint
from tests.support.launch import ROOT, forked_ranks, fresh_ranks, run

RUN = [sys.executable, ROOT / "examples" / "demo" / "run.py"]
SMALL = [
    "model_config.gpt={layers: 1, width: 128, heads: 2, context: 16}",
    "training.max_updates=25",
    "optimizer.params.lr=3e-3",
]
# GPU kernels need not repeat their results bit for bit.
ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return run([*RUN, "--checkpoint", folder, *SMALL], env=ON_CPU).stdout, folder


def row(output, label):
    (line,) = [line for line in output.splitlines() if label in line]
    return [float(number.replace(",", "")) for number in re.findall(r"\d[\d,.]*(?:e.\d+)?", line)]


def test_the_demo_learns_and_compares_sharded_with_unsharded(unbroken):
    output, _ = unbroken
    losses = re.findall(r"Held-out loss: (\S+) -> (\S+)", output)
    assert [float(last) < 0.7 * float(first) for first, last in losses] == [True, True]
    sharded, unsharded = row(output, "optimizer state")
    assert sharded == pytest.approx(unsharded / 2, abs=0.1)
    sharded, unsharded = row(output, "Final loss")
    assert sharded == pytest.approx(unsharded, abs=2e-4)
    assert len(row(output, "Peak memory a rank")) == len(row(output, "Step time")) == 2


def test_a_log_gets_a_few_plain_lines_and_no_bar(unbroken):
    output, _ = unbroken
    assert "%|" not in output
    for label in ("sharded", "unsharded"):
        steps = re.findall(rf"^{label}: step (\d+)/25, loss=\d\.\d+$", output, re.MULTILINE)
        assert steps == ["5", "10", "15", "20", "25"]


def test_a_terminal_gets_the_bar():
    in_terminal = [sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])"]
    train = [sys.executable, ROOT / "examples" / "demo" / "train.py", *SMALL]
    # A new terminal has no size, and tqdm draws nothing in it.
    env = {**ON_CPU, "TQDM_NCOLS": "100", "TQDM_NROWS": "24"}
    output = fresh_ranks("--no-python", *in_terminal, *train, ranks=1, env=env).stdout
    assert re.search(r"sharded: 100%.*25/25.*loss=", output)
    assert "step 25/25" not in output


def test_a_rank_killed_mid_run_leads_to_the_same_weights(unbroken, tmp_path):
    weights = tmp_path / "weights.safetensors"
    script = ROOT / "tests" / "mmf" / "killed_demo.py"
    options = ["--checkpoint", tmp_path / "checkpoint", "--weights", weights]
    output = forked_ranks("--max-restarts=1", script, *options, *SMALL, env=ON_CPU).stdout
    assert "after step 10." in output
    expected = open_checkpoint(unbroken[1] / "sharded").weights()
    torch.testing.assert_close(load_file(weights), dict(expected), rtol=0, atol=0)


def test_a_mistake_is_one_line(tmp_path):
    (tmp_path / "short.txt").write_text("Too short.")
    finished = run([*RUN, "--text", tmp_path / "short.txt"], check=False)
    assert finished.returncode == 1
    assert re.fullmatch(r"error: .*short\.txt has 10 bytes.*\n", finished.stdout)


@pytest.mark.gpu
def test_the_demo_uses_nccl_where_there_is_a_gpu_for_each_rank():
    output = run([*RUN, f"--ranks={min(2, torch.cuda.device_count())}", *SMALL]).stdout
    assert "cuda with nccl" in output
    sharded, unsharded = row(output, "Final loss")
    assert sharded == pytest.approx(unsharded, abs=1e-2)
