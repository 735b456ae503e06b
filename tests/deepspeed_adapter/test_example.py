"""examples/deepspeed_train.py, with DeepSpeed made impossible to import."""

import re
import sys

import pytest

from tests.support import launch

ARGUMENTS = ["examples/deepspeed_train.py", "--deepspeed_config", "configs/ds_config.json"]


def losses(finished):
    return dict(re.findall(r"step (\d+): loss ([\d.]+)", finished.stdout))


def test_it_trains_under_torchrun_and_resumes_with_no_launcher(tmp_path):
    (tmp_path / "deepspeed.py").write_text("raise ImportError('not installed')")
    env = {"PYTHONPATH": str(tmp_path)}
    arguments = [*ARGUMENTS, "--save_dir", tmp_path / "saved"]
    first = losses(launch.torchrun(*arguments, "--steps", 20, env=env))
    second = losses(launch.run([sys.executable, *arguments, "--steps", 30], env=env))
    assert (list(first), list(second)) == (["10", "20"], ["30"])
    assert float(second["30"]) < float(first["10"])


@pytest.mark.gpu
def test_it_trains_on_a_gpu(tmp_path):
    arguments = [*ARGUMENTS, "--save_dir", tmp_path, "--steps", 30]
    seen = losses(launch.torchrun(*arguments, ranks=1, env={"DS_ACCELERATOR": "cuda"}))
    assert float(seen["30"]) < float(seen["10"])
