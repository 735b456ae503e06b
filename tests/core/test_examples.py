import re
import sys
from pathlib import Path

from shardwise.integration import open_checkpoint
from tests.support.launch import forked_ranks, fresh_ranks, run

README = Path(__file__).parents[2] / "README.md"


def test_plain_loop():
    output = forked_ranks("examples/plain_loop.py").stdout
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    assert losses[-1] < losses[0] / 4
    assert "2 ranks, stage 2" in output


def test_zero_recipe():
    output = run([sys.executable, "examples/zero_recipe.py", "--width", "1000"]).stdout
    plain, sharded = map(int, re.findall(r"(\d+) MiB", output))
    assert sharded < plain and "The weights agree" in output


def test_the_readmes_script_runs_as_printed(tmp_path):
    script = re.search(r"```python\n(.*?)```", README.read_text(), re.DOTALL)[1]
    (tmp_path / "train.py").write_text(f"import os; os.chdir({str(tmp_path)!r})\n{script}")
    fresh_ranks(tmp_path / "train.py")
    assert open_checkpoint(tmp_path / "runs/last").ranks == 2
