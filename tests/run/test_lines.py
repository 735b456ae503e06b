"""Each kind of launch line under `shardwise run`, from the built wheel, beside DDP.

The jobs never name shardwise, and neither DeepSpeed nor fairscale is installed for them.
"""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from tests.run.conftest import make_command
from tests.run.jobs import task
from tests.support import launch
from tests.support.reference import assert_close

JOBS = Path(__file__).with_name("jobs")
CONFIG = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 2}}
FILES = {
    "ds.json": {**CONFIG, "gradient_clipping": task.CLIP},
    "ds_trainer.json": {**CONFIG, "gradient_clipping": "auto"},
    "zero3.yaml": {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "DEEPSPEED",
        "deepspeed_config": {"zero_stage": 3, "gradient_accumulation_steps": 1},
        "num_processes": 2,
        "mixed_precision": "no",
    },
}
# Starts two tasks of a command with SLURM's variables, and fails if either does.
SRUN = """
import os, subprocess, sys
common = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_NODEID": "0",
          "SLURM_JOB_ID": "1", "SLURM_JOB_NAME": "job",
          "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": os.environ["PORT"]}
tasks = [subprocess.Popen(sys.argv[1:], env={**os.environ, **common, "SLURM_PROCID": rank,
                                             "SLURM_LOCALID": rank}) for rank in "01"]
sys.exit(any([task.wait() for task in tasks]))
"""
LINES = {
    "shardwise run deepspeed --num_gpus 2 --master_port {port} with_deepspeed.py "
    "--deepspeed ds.json --m '$$ ${{local_rank}} `a b`'": 2,
    "shardwise run accelerate launch --config_file zero3.yaml --main_process_port {port} "
    "with_accelerate.py": 3,
    "shardwise run factory-cli train ds_trainer.json": 2,
    "shardwise run multimodal_run optimizer.enable_state_sharding=True": 2,
    "shardwise run torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} "
    "with_torch.py": 1,
    "srun shardwise run python with_lightning.py deepspeed_stage_2": 2,
    "shardwise run python with_lightning.py fsdp": 3,
}


def with_ddp():
    model = torch.nn.parallel.DistributedDataParallel(task.Model())
    optimizer = task.sgd(model.parameters())
    for _ in range(task.STEPS):
        optimizer.zero_grad()
        model(task.own_rows())["loss"].backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), task.CLIP) > task.CLIP
        optimizer.step()
    return task.weights(model)


@pytest.fixture(scope="module")
def commands(installed):
    make_command(installed / "factory-cli", (JOBS / "with_trainer.py").read_text())
    make_command(installed / "multimodal_run", (JOBS / "with_fairscale.py").read_text())
    make_command(installed / "srun", SRUN)
    shutil.copy(JOBS / "task.py", installed)
    return installed


def output_of(line, commands, folder):
    shutil.copytree(JOBS, folder, dirs_exist_ok=True)
    for name, content in FILES.items():
        (folder / name).write_text(json.dumps(content))
    port = launch.free_port()
    env = {"PATH": f"{commands}{os.pathsep}{os.defpath}", "PYTHONPATH": "", "PORT": str(port)}
    words = shlex.split(line.format(port=port))
    return launch.run(words, cwd=folder, env={**env, "HF_HUB_OFFLINE": "1"}).stdout


def test_the_m_form_stands_in_for_lightnings_deepspeed_too(commands, pool2, tmp_path):
    line = "python -m shardwise.adapters.deepspeed with_lightning.py deepspeed_stage_2"
    output_of(line, commands, tmp_path)
    assert_close(torch.load(tmp_path / "weights.pt"), pool2.run(with_ddp)[0])


@pytest.mark.parametrize("line", LINES, ids=lambda line: "-".join(line.split()[2:5]))
def test_it_shards_and_gives_ddps_weights(commands, pool2, tmp_path, line):
    output = output_of(line, commands, tmp_path)
    assert_close(torch.load(tmp_path / "weights.pt"), pool2.run(with_ddp)[0])
    (said,) = re.findall(r"shardwise: (.*)", output)
    held = r"A rank holds ([\d.]+) (K?i?B) of .*, against 1.9 KiB unsharded\."
    match = re.fullmatch(rf"Sharded at stage {LINES[line]} over 2 ranks\. {held}", said)
    assert match, said
    assert float(match[1]) * (1024 if match[2] == "KiB" else 1) < 1.8 * 1024
