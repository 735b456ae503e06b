"""examples/deepspeed_train.py, with DeepSpeed made impossible to import."""

import json
import re

import pytest

from tests.support import launch

ARGUMENTS = ["examples/deepspeed_train.py", "--deepspeed_config", "configs/ds_config.json"]


def losses(finished):
    return dict(re.findall(r"step (\d+): loss ([\d.]+)", finished.stdout))


def test_it_trains_at_stage_3_under_torchrun_and_resumes_at_2_with_no_launcher(tmp_path):
    (tmp_path / "deepspeed.py").write_text("raise ImportError('not installed')")
    env = {"PYTHONPATH": str(tmp_path)}
    arguments = [*ARGUMENTS, "--save_dir", tmp_path / "saved"]
    config = json.loads((launch.ROOT / ARGUMENTS[-1]).read_text())
    config["zero_optimization"] = {"stage": 3, "offload_optimizer": {"device": "cpu"}}
    (tmp_path / "stage_3.json").write_text(json.dumps(config))
    stage_3 = ["--zero_init", "--deepspeed_config", tmp_path / "stage_3.json"]
    first = losses(launch.forked_ranks(*arguments, *stage_3, "--steps", 20, env=env))
    second = losses(launch.forked(*arguments, "--steps", 30, env=env))
    assert (list(first), list(second)) == (["10", "20"], ["30"])
    assert float(second["30"]) < float(first["10"])


@pytest.mark.gpu
def test_it_trains_on_a_gpu(tmp_path):
    arguments = [*ARGUMENTS, "--save_dir", tmp_path, "--steps", 30]
    seen = losses(launch.torchrun(*arguments, ranks=1, env={"DS_ACCELERATOR": "cuda"}))
    assert float(seen["30"]) < float(seen["10"])
