import re
import sys

from tests.support.launch import run, torchrun


def test_plain_loop():
    output = torchrun("examples/plain_loop.py").stdout
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    assert losses[-1] < losses[0] / 4
    assert "2 ranks, stage 2" in output


def test_zero_recipe():
    output = run([sys.executable, "examples/zero_recipe.py", "--width", "1000"]).stdout
    plain, sharded = map(int, re.findall(r"(\d+) MiB", output))
    assert sharded < plain and "The weights agree" in output
