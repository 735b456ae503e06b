"""`inspect` and `export` on a folder that real DeepSpeed wrote."""

import os
import shutil
import sys

import pytest
import torch

from tests.checkpoint.runs import Run, assert_equal, flip_byte
from tests.support import forks
from tests.support.pool import Pool
from tests.support.reference import assert_close, make_model, square_loss, this_rank

CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_clipping": 0.0,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
}


def save_with_deepspeed(folder):
    os.environ.update(RANK=str(this_rank()), LOCAL_RANK=str(this_rank()), WORLD_SIZE="2")
    os.environ["DS_ACCELERATOR"] = "cpu"
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it is compiled
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)
    for step in range(3):
        engine.backward(square_loss(engine, step, this_rank()))
        engine.step()
    engine.save_checkpoint(str(folder), client_state={"epoch": 5})
    return dict(model.state_dict())


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    with Pool(2, server=forks.DEEPSPEED) as pool:
        return folder, pool.run(save_with_deepspeed, folder)[0]


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "run")


def optimizer_files(folder):
    return sorted(folder.glob("global_step3/*optim_states.pt"))


def test_inspect(cli, saved):
    data = cli("inspect", saved, "--json").data
    assert (data["format"], data["stage"], data["ranks"]) == ("deepspeed", 2, 2)
    assert data["whole"]
    assert data["model"]["0.weight"]["shape"] == [13, 7]
    assert {"exp_avg", "exp_avg_sq"} <= set(data["optimizers"]["0"]["state"])
    assert (data["extra"]["global_steps"], data["extra"]["epoch"]) == (3, 5)
    assert "ZeRO stage 2" in cli("inspect", saved / "global_step3", "--tensors").out


def test_plain_torch_goes_on_from_an_export(cli, original, saved, tmp_path):
    cli("export", saved, tmp_path / "out.pt", "--optimizer")
    weights = torch.load(tmp_path / "out.pt", weights_only=True)
    assert_equal(weights, original[1])
    run = Run.build(None, seed=1, lr=0.5)
    run.model.load_state_dict(weights)
    run.optimizer.load_state_dict(torch.load(tmp_path / "out.optimizer.pt", weights_only=True))
    unbroken = Run.build(None).follow(range(6), 2)
    assert_close(run.follow(range(3, 6), 2).weights(), unbroken.weights())


def alter_a_weight(file):
    shard = torch.load(file, weights_only=False, mmap=True)["optimizer_state_dict"]
    master = shard["single_partition_of_fp32_groups"][0]
    flip_byte(file, file.read_bytes().index(master.detach().numpy().tobytes()))


@pytest.mark.parametrize(
    ("damage", "error"),
    [
        (os.unlink, "lacks the optimizer file of rank 1"),
        (lambda file: os.truncate(file, 500), "rank_1_mp_rank_00_optim_states.pt is truncated"),
        (alter_a_weight, "rank_1_mp_rank_00_optim_states.pt is truncated or was altered"),
    ],
)
def test_damage_is_found(cli, saved, tmp_path, damage, error):
    damage(optimizer_files(saved)[1])
    assert "DAMAGED" in cli("inspect", saved, error=error).out
    cli("export", saved, tmp_path / "out.pt", error=error)


def test_without_the_optimizer_files_the_models_own_weights_are_exported(cli, original, saved):
    for file in optimizer_files(saved):
        file.unlink()
    assert "no fp32 masters" in cli("export", saved, saved / "out.pt").out
    assert_equal(torch.load(saved / "out.pt", weights_only=True), original[1])
