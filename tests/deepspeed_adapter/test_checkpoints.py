"""The engine's own checkpoints, and those that real DeepSpeed wrote."""

import json
import os
import shutil
from argparse import Namespace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from shardwise import CheckpointError
from shardwise.adapters.deepspeed._saved.checkpoint import DeepSpeedCheckpoint
from shardwise.adapters.deepspeed.utils import zero_to_fp32
from shardwise.integration import locate
from tests.deepspeed_adapter import script
from tests.deepspeed_adapter.script import (
    OFFLOAD,
    OURS,
    REAL,
    SGD,
    assert_same,
    config_of,
    share_of_six,
)
from tests.support.s3 import connect

COSINE = {"type": "WarmupCosineLR", "params": {"total_num_steps": 9, "warmup_num_steps": 2}}
BF16, FP16 = {"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "loss_scale_window": 3}}
CLIENT_STATE = {"epoch": 3, "args": Namespace(name="run"), "seen": torch.arange(3)}


def six_rows(stage, **more):
    config = config_of(stage, **{"scheduler": COSINE, **more}, train_batch_size=6)
    del config["train_micro_batch_size_per_gpu"]
    return config


def save_halfway(package, config, folder):
    engine = script.start(package, config)
    script.loop(engine, range(4), share_of_six)
    assert engine.save_checkpoint(folder, client_state=dict(CLIENT_STATE)) is True
    halfway = script.weights_of(engine)
    return {"halfway": halfway, **go_on(engine)}


def go_on(engine):
    history = script.loop(engine, range(4, 8), share_of_six)
    for entry in history:
        del entry["loss"], entry["counters"][1]  # a rank's own, and micro_steps is not saved
    return {"history": history, "weights": script.weights_of(engine)}


def resume(config, folder):
    engine = script.start(OURS, config, seed=7)
    path, client_state = engine.load_checkpoint(folder)
    assert path == str(folder / "global_step4")
    assert client_state.keys() == CLIENT_STATE.keys()
    assert (client_state["epoch"], client_state["args"].name) == (3, "run")
    return {"halfway": script.weights_of(engine), **go_on(engine)}


@pytest.mark.parametrize(
    ("stage", "zero"), [(0, {}), (1, {}), (2, {}), (3, {}), (2, OFFLOAD), (3, OFFLOAD)], ids=str
)
@pytest.mark.parametrize("precision", [{}, BF16], ids=["fp32", "bf16"])
def test_a_resumed_run_is_the_unbroken_one_to_the_bit(pool2, tmp_path, stage, zero, precision):
    config = six_rows(stage, zero=zero, **precision)
    unbroken = pool2.run(save_halfway, OURS, config, tmp_path)
    assert (tmp_path / "latest").read_text() == "global_step4"
    assert_same(pool2.run(resume, config, tmp_path), unbroken, 0)


@pytest.mark.parametrize(("first", "second"), [(2, 0), (3, 1), (2, 3)])
def test_another_stage_and_number_of_ranks(pool2, pool3, tmp_path, first, second):
    unbroken = pool3.run(save_halfway, OURS, six_rows(first), tmp_path)[0]
    assert_same(pool2.run(resume, six_rows(second, zero=OFFLOAD), tmp_path)[1], unbroken)


def resume_in_fp16(folder):
    engine = script.start(OURS, six_rows(2, **FP16))
    script.loop(engine, range(8), share_of_six)
    engine.save_checkpoint(folder, tag=8)
    other = script.start(OURS, six_rows(2, **FP16), seed=7)
    other.load_checkpoint(folder, tag=8)
    assert other.optimizer.loss_scaler == engine.optimizer.loss_scaler
    assert other.skipped_steps == engine.skipped_steps > 0
    assert_same(go_on(other), go_on(engine), 0)


def test_the_loss_scale_is_resumed(pool2, tmp_path):
    pool2.run(resume_in_fp16, tmp_path)


@pytest.fixture(scope="module")
def saved_by(real, pool2, tmp_path_factory):
    """The folder of a run on 2 ranks, and that run's result."""
    runs = {}

    def get(package, stage=2, **more):
        key = str((package, stage, more))
        if key not in runs:
            folder = tmp_path_factory.mktemp("saved")
            pool = real if package == REAL else pool2
            runs[key] = folder, pool.run(save_halfway, package, six_rows(stage, **more), folder)[0]
        return runs[key]

    return get


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("more", [{}, {"optimizer": SGD}], ids=["adam", "sgd"])
def test_a_run_of_deepspeed_on_2_ranks_goes_on_on_3(saved_by, pool3, stage, more):
    folder, unbroken = saved_by(REAL, stage, **more)
    for result in pool3.run(resume, six_rows(stage, **more), folder):
        assert_same(result, unbroken)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_run_of_deepspeed_goes_on_at_stage_3_with_offload(saved_by, pool3, stage):
    folder, unbroken = saved_by(REAL, stage, zero=OFFLOAD, zero_force_ds_cpu_optimizer=False)
    assert_same(pool3.run(resume, six_rows(3, zero=OFFLOAD), folder)[1], unbroken)


def resume_a_meta_model(folder):
    with torch.device("meta"):
        model = script.Net()
    engine = script.load(OURS).initialize(
        model=model, model_parameters=script.two_groups(model), config=six_rows(3)
    )[0]
    engine.load_checkpoint(folder)
    return {"halfway": script.weights_of(engine), **go_on(engine)}


@pytest.mark.parametrize("package", [OURS, REAL])
def test_a_model_on_the_meta_device_is_filled_at_stage_3(saved_by, pool3, package):
    folder, unbroken = saved_by(package, 3)
    assert_same(pool3.run(resume_a_meta_model, folder)[1], unbroken)


@pytest.mark.parametrize(
    "zero", [{"round_robin_gradients": True}, {"elastic_checkpoint": True}, {"stage": 3}], ids=str
)
def test_deepspeeds_other_layouts(saved_by, pool3, zero):
    zero = {"stage": 2, "reduce_bucket_size": 1e3, "sub_group_size": 20, **zero}
    folder, _ = saved_by(REAL, zero_optimization=zero)
    assert_same(pool3.run(resume, six_rows(2), folder)[2], saved_by(REAL)[1])


def count_steps_as_fused_adam(file):
    saved = torch.load(file, weights_only=False)
    for group in saved["optimizer"]["param_groups"]:
        *others, last = (key for key in group["params"] if key in saved["optimizer"]["state"])
        for key in others:
            saved["optimizer"]["state"][key]["step"] = 0
        saved["optimizer"]["state"][last]["step"] = 4
    dist.barrier()
    if dist.get_rank() == 0:
        torch.save(saved, file)


def test_fused_adam_counts_steps_on_one_parameter_a_group(real, saved_by, pool3, tmp_path):
    """The real class takes a minute to compile, so its habit is written into the file."""
    original, unbroken = saved_by(REAL, 0)
    folder = shutil.copytree(original, tmp_path / "copy")
    real.run(count_steps_as_fused_adam, folder / "global_step4/mp_rank_00_model_states.pt")
    assert_same(pool3.run(resume, six_rows(0), folder)[0], unbroken)


@pytest.mark.parametrize("stage", [2, 3])
def test_muon_saved_by_deepspeed(saved_by, pool3, stage):
    muon = {"optimizer": {"type": "Muon", "params": {"torch_adam": True}}, "gradient_clipping": 0}
    folder, unbroken = saved_by(REAL, stage, zero={"reduce_scatter": stage < 3}, **muon)
    resumed = pool3.run(resume, six_rows(stage, **muon), folder)[0]
    assert_same(resumed["weights"], unbroken["weights"])


def load_masters(config, folder):
    engine = script.start(OURS, config, seed=7)
    engine.load_checkpoint(folder)
    return script.masters_of(OURS, engine)


def convert_with_deepspeed(folder):
    module = script.load(REAL, "utils.zero_to_fp32")
    return module.get_fp32_state_dict_from_zero_checkpoint(str(folder))


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_masters_of_deepspeeds_bf16_run(real, saved_by, pool3, stage):
    folder, _ = saved_by(REAL, stage, **BF16)
    theirs = {k: v.float() for k, v in real.run(convert_with_deepspeed, folder)[0].items()}
    ours = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(folder)
    assert ours.keys() == script.Net().state_dict().keys()  # at stage 1 theirs lacks frozen ones
    assert_same({name: ours[name] for name in theirs}, theirs, 0)
    for config in (six_rows(2, **BF16), six_rows(3, **BF16), six_rows(3), six_rows(2)):
        masters = pool3.run(load_masters, config, folder)[1]
        assert_same(masters, {name: theirs[name] for name in masters}, 0)
    assert not torch.equal(masters["first.weight"], masters["first.weight"].bfloat16().float())


@pytest.mark.parametrize(
    ("stage", "more"),
    [(0, {}), (2, {}), (3, {}), (1, {"data_types": {"grad_accum_dtype": "fp32"}})],
)
def test_deepspeeds_bf16_run_goes_on(saved_by, pool2, stage, more):
    folder, unbroken = saved_by(REAL, stage, **BF16, **more)
    assert_same(pool2.run(resume, six_rows(stage, **BF16, **more), folder)[0], unbroken, 2**-7)


def load_parts(stage, folder, halfway):
    def load(**options):
        engine = script.start(OURS, six_rows(stage), seed=7)
        assert engine.load_checkpoint(folder, **options)[1]["epoch"] == 3
        assert_same(script.weights_of(engine), halfway, 0)
        has_moments = bool(engine.optimizer.full_state(engine.first.weight))
        return has_moments, engine.lr_scheduler.last_batch_iteration, engine.global_steps

    assert load(tag="global_step4") == (True, 3, 4)
    assert load(load_module_only=True) == (False, -1, 0)
    assert load(load_optimizer_states=False) == (False, 3, 4)
    assert load(load_lr_scheduler_states=False) == (True, -1, 4)
    assert load(custom_load_fn=lambda src, dst: dst.load_state_dict(src)) == (True, 3, 4)


@pytest.mark.parametrize("package", [OURS, REAL])
@pytest.mark.parametrize("stage", [2, 3])
def test_loading_parts(saved_by, pool2, package, stage):
    folder, result = saved_by(package, stage)
    pool2.run(load_parts, stage, folder, result["halfway"])


def with_a_new_layer(model):
    model.extra = torch.nn.Linear(2, 2)
    return script.two_groups(model)


def load_what_does_not_fit(folder):
    step_lr = {"type": "StepLR", "params": {"step_size": 2}}
    for config, groups, message in [
        (six_rows(2, optimizer=SGD), script.two_groups, "does not fit the optimizer"),
        (six_rows(2), torch.nn.Module.parameters, "parameter groups"),
        (six_rows(2), with_a_new_layer, "has no 'extra.weight'"),
        (six_rows(2, scheduler=step_lr), script.two_groups, "load_lr_scheduler_states=False"),
    ]:
        engine = script.start(OURS, config, seed=7, groups=groups)
        before = script.weights_of(engine)
        with pytest.raises(CheckpointError, match=message):
            engine.load_checkpoint(folder)
        assert_same(script.weights_of(engine), before, 0)
    with pytest.raises(FileNotFoundError, match="global_step4; pass one as tag"):
        engine.load_checkpoint(folder, "global_step5")
    assert engine.load_checkpoint(folder / "nothing") == (None, None)
    engine = script.start(OURS, six_rows(2), groups=with_a_new_layer)
    engine.load_checkpoint(folder, load_module_strict=False, load_optimizer_states=False)
    assert engine.global_steps == 4


@pytest.mark.parametrize("package", [OURS, REAL])
def test_what_does_not_fit_is_refused_and_changes_nothing(saved_by, pool2, package):
    pool2.run(load_what_does_not_fit, saved_by(package)[0])


def save_in_other_ways(stage, folder):
    gather = {"stage3_gather_16bit_weights_on_model_save": True}
    engine = script.start(OURS, six_rows(stage, zero=gather, **BF16))
    engine.save_checkpoint(folder, "first")
    script.loop(engine, range(2))
    engine.save_checkpoint(folder, "lean", save_latest=False, exclude_frozen_parameters=True)
    assert engine.load_checkpoint(folder, "lean")[1] == {}
    assert engine.save_16bit_model(folder / "model", exclude_frozen_parameters=True) is True
    with pytest.raises(CheckpointError, match="the path"):
        engine.save_checkpoint(folder, f"rank{dist.get_rank()}")
    with pytest.raises(ValueError, match="cannot be a tag"):
        engine.save_checkpoint(folder, "latest")
    return script.weights_of(engine), script.masters_of(OURS, engine)


@pytest.mark.parametrize("stage", [2, 3])
def test_tags_and_frozen_parameters(pool2, tmp_path, stage):
    weights, masters = pool2.run(save_in_other_ways, stage, tmp_path)[0]
    assert (tmp_path / "latest").read_text() == "first"
    trained = {name: value for name, value in weights.items() if "frozen" not in name}
    assert_same(torch.load(tmp_path / "model/pytorch_model.bin", weights_only=True), trained, 0)
    lean = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(tmp_path, "lean")
    assert lean.keys() == trained.keys()
    assert_same({name: lean[name] for name in masters}, masters, 0)


@pytest.mark.parametrize("package", [OURS, REAL])
@pytest.mark.parametrize("stage", [2, 3])
def test_zero_to_fp32(saved_by, tmp_path, package, stage):
    folder, result = saved_by(package, stage)
    model = zero_to_fp32.load_state_dict_from_zero_checkpoint(script.Net(7), folder)
    assert_same(model.state_dict(), result["halfway"], 0)
    lean = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(folder, None, True)
    assert result["halfway"].keys() - lean.keys() == {"frozen.weight", "frozen.bias"}

    convert = zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict
    convert(folder, tmp_path)
    assert_same(torch.load(tmp_path / "pytorch_model.bin", weights_only=True), result["halfway"], 0)
    convert(folder, tmp_path, max_shard_size="0.5KB", safe_serialization=True)
    places = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(places.values())) > 1
    merged = {name: load_file(tmp_path / file)[name] for name, file in places.items()}
    assert_same(merged, result["halfway"], 0)


def fail_to_load_on_one_rank(folder):
    def load(src, dst):
        if dist.get_rank() == 1:
            raise KeyError("only here")
        dst.load_state_dict(src)

    with pytest.raises((KeyError, CheckpointError), match="only here"):
        script.start(OURS, six_rows(3)).load_checkpoint(folder, custom_load_fn=load)


@pytest.mark.parametrize("package", [OURS, REAL])
def test_one_ranks_failure_to_load_at_stage_3_stops_all(saved_by, pool2, package):
    pool2.run(fail_to_load_on_one_rank, saved_by(package, 3)[0], timeout=30)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def save_with_code(folder):
    state = {"hook": MakesAFolder(folder / "made")}
    script.start(REAL, six_rows(2)).save_checkpoint(folder, client_state=state)


def load_with_a_warning(folder):
    with pytest.warns(UserWarning, match="mkdir, which is left as a placeholder"):
        return repr(script.start(OURS, six_rows(2)).load_checkpoint(folder)[1]["hook"])


def test_pickled_code_is_not_run(real, pool2, tmp_path):
    real.run(save_with_code, tmp_path)
    assert "not loaded" in pool2.run(load_with_a_warning, tmp_path)[0]
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "lacks the optimizer file of rank 1"),
        (lambda file: file.write_bytes(file.read_bytes()[:999]), "damaged or cut short"),
        (lambda file: file.rename(str(file).replace("mp_rank_00", "mp_rank_01")), "tensor-"),
    ],
)
def test_a_damaged_folder_of_deepspeed(saved_by, tmp_path, damage, message):
    folder = shutil.copytree(saved_by(REAL)[0] / "global_step4", tmp_path / "copy")
    damage(folder / "zero_pp_rank_1_mp_rank_00_optim_states.pt")
    with pytest.raises(CheckpointError, match=message):
        DeepSpeedCheckpoint(folder).weights()


def through_s3(options, config, url):
    connect(options)
    assert script.start(OURS, config).load_checkpoint(url) == (None, None)
    unbroken = save_halfway(OURS, config, url)
    with pytest.raises(ValueError, match="Pass a string"):
        script.start(OURS, config).load_checkpoint(Path(url))
    return resume(config, locate(url)), unbroken


def test_a_folder_in_s3(pool2, s3):
    for resumed, unbroken in pool2.run(through_s3, s3.options, six_rows(2), f"{s3.url}/run"):
        assert_same(resumed, unbroken, 0)
    assert "run/latest" in s3.objects()
    with pytest.raises(ValueError, match="local or mounted"):
        zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(f"{s3.url}/run", f"{s3.url}/out")
