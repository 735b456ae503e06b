"""Reading a config, and the verdict on each key."""

import base64
import json
import logging
import re

import pytest
import torch

from shardwise.adapters.deepspeed._config import DeepSpeedConfigError, Settings, check_config
from shardwise.adapters.deepspeed._config.keys import KEYS, Key
from shardwise.integration import Options
from tests.support.launch import ROOT

TOTAL, MICRO = "train_batch_size", "train_micro_batch_size_per_gpu"
STEPS = "gradient_accumulation_steps"
TEXT = '{\n"train_batch_size": 2e2,\n"zero_optimization": {"stage": 2}\n}\n'


def with_key(path, value):
    for name in reversed(path.split(".")):
        value = {name: value}
    return {MICRO: 4, **value}


def verdict_on(path, value, **options):
    return next(v for v in check_config(with_key(path, value), **options) if v.path == path)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        b'# a comment\ntrain_batch_size: 200\nzero_optimization: {\n/* why */ stage: "2",\n}',
    ],
    ids=["plain", "bom-crlf", "utf-16", "hjson"],
)
def test_a_file_in_any_dress(tmp_path, content):
    (tmp_path / "ds.json").write_bytes(content)
    settings = Settings(tmp_path / "ds.json", 2, on_gpu=True)
    assert (settings[MICRO], settings["zero_optimization.stage"]) == (100, 2)
    assert type(settings[TOTAL]) is int


def test_base64():
    assert Settings(base64.urlsafe_b64encode(TEXT.encode()).decode(), 1, True)[TOTAL] == 200


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"fp16": {}, "fp16": {}}', r"ds\.json.*'fp16' twice"),
        pytest.param("[" * 100_000, r"ds\.json: it nests too deep", id="deep"),
        pytest.param("a: " + "[" * 100_000, r"ds\.json: it nests too deep", id="deep hjson"),
        ('{"fp16": {', "Cannot parse"),
        ('{"fp16": {} /* open', "Cannot parse"),
        ('```json\n{"fp16": {}}\n```', "Markdown fence"),
        ("[1]", "must hold keys"),
        ("", "must hold keys"),
        (None, "No such file"),
    ],
)
def test_a_file_that_cannot_be_read(tmp_path, text, message):
    if text is not None:
        (tmp_path / "ds.json").write_text(text)
    with pytest.raises(DeepSpeedConfigError, match=message):
        check_config(tmp_path / "ds.json")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ((24, 4, 3), (24, 4, 3)),
        ((24, 4, None), (24, 4, 3)),
        ((24, None, 3), (24, 4, 3)),
        (("auto", 4, 3), (24, 4, 3)),
        ((24, "auto", "auto"), (24, 12, 1)),
        ((None, 4, None), (8, 4, 1)),
    ],
)
def test_batch_sizes_follow_from_one_another(given, expected):
    settings = Settings(dict(zip((TOTAL, MICRO, STEPS), given, strict=True)), 2, True)
    assert (settings[TOTAL], settings[MICRO], settings[STEPS]) == expected


@pytest.mark.parametrize(
    "given",
    [(24, 4, 2), (7, None, None), (4, 4, None), (1, None, None), (None, None, 3), ("auto",) * 3],
)
def test_batch_sizes_that_do_not_fit(given):
    with pytest.raises(DeepSpeedConfigError, match=TOTAL):
        Settings(dict(zip((TOTAL, MICRO, STEPS), given, strict=True)), 2, True)


@pytest.mark.parametrize(
    ("path", "value", "reason"),
    [
        ("zero_optimization.stage", 4, "0, 1, 2 or 3"),
        ("zero_optimization.offload_optimizer.device", "nvme", "NVMe"),
        ("zero_optimization.offload_optimizer.device", "gpu", "Did you mean 'cpu'"),
        ("activation_checkpointing.cpu_checkpointing", True, "save_on_cpu"),
        ("pipeline", {"seed_layers": True}, "Pipeline"),
        ("compression_training", {"weight_quantization": {"shared": {"enabled": True}}}, "Compr"),
        ("optimizer.type", "OneBitAdam", "1-bit"),
        ("optimizer.type", "AdmaW", "Did you mean 'AdamW'"),
        ("scheduler.type", "Warmup", "Did you mean 'WarmupLR'"),
        ("gradient_cliping", 1, "Did you mean 'gradient_clipping'"),
        ("stage", 2, "Did you mean 'zero_optimization.stage'"),
        ("fp16.enable", True, "Did you mean 'enabled'"),
        ("fp16.enabled", "yes please", "true or false"),
        ("fp16", True, "must be a block"),
        ("gradient_clipping", -1, "negative"),
        (STEPS, 1.5, "whole number"),
    ],
)
def test_refusals(path, value, reason):
    verdict = verdict_on(path, value)
    assert verdict.kind == "refused"
    assert reason in verdict.reason


@pytest.mark.parametrize(
    ("block", "kind", "params", "refused"),
    [
        ("optimizer", "Adam", {"max_grad_norm": 1}, "optimizer.params.max_grad_norm"),
        ("optimizer", "Adam", {"learning_rate": 1}, "optimizer.params.learning_rate"),
        ("optimizer", "Adam", {"betas": [0.9]}, "optimizer.params.betas"),
        ("optimizer", "Adam", {"lr": -1}, "optimizer.params"),
        ("scheduler", "WarmupDecayLR", {}, "scheduler.params.total_num_steps"),
        (
            "scheduler",
            "WarmupDecayLR",
            {"total_num_steps": "auto"},
            "scheduler.params.total_num_steps",
        ),
    ],
)
def test_refused_params(block, kind, params, refused):
    verdicts = check_config(with_key(block, {"type": kind, "params": params}))
    assert [verdict.path for verdict in verdicts if verdict.kind == "refused"] == [refused]


def test_what_changes_nothing_is_a_hint():
    assert verdict_on("zero_optimization.allgather_bucket_size", 5e8).kind == "hint"
    assert verdict_on("activation_checkpointing.cpu_checkpointing", 1, on_gpu=False).kind == "hint"
    assert verdict_on("progressive_layer_drop", {"enabled": False, "theta": 0.5}).kind == "hint"


def at_stage(stage, zero, **more):
    return {MICRO: 4, "zero_optimization": {**zero, "stage": stage}, **more}


CPU = {"device": "cpu"}


@pytest.mark.parametrize(
    ("zero", "option", "value", "acts_at_stage_2"),
    [
        ({"offload_optimizer": CPU}, "offload_optimizer", True, True),
        ({"cpu_offload": True}, "offload_optimizer", True, True),
        ({"cpu_offload": True, "offload_optimizer": CPU}, "offload_optimizer", True, True),
        ({"offload_param": CPU}, "offload_parameters", True, False),
        ({"cpu_offload_param": True}, "offload_parameters", True, False),
        ({"cpu_offload_params": "true"}, "offload_parameters", True, False),
        ({"mics_shard_size": 2}, "shard_group_size", 2, False),
    ],
    ids=str,
)
def test_keys_that_become_options(zero, option, value, acts_at_stage_2):
    for stage, acts in ((3, True), (2, acts_at_stage_2)):
        settings, plain = (Settings(at_stage(stage, each), 4, True) for each in (zero, {}))
        along = {"offload_gradients": True} if option == "offload_optimizer" else {}
        assert settings.options() == plain.options() | ({option: value, **along} if acts else {})
        assert ("hint" in {verdict.kind for verdict in settings.verdicts}) != acts


@pytest.mark.parametrize(
    ("stage", "ours", "keywords", "is_offloaded"),
    [
        (0, {}, {}, False),
        (0, {}, {"reduce_in_step": False}, False),
        (1, {}, {}, True),
        (2, {"offload_gradients": "false"}, {}, False),
        (2, {}, {"offload_gradients": False}, False),
        (2, {}, {"offload_optimizer": False}, False),
        (2, {}, {"reduce_in_step": True}, False),
        (3, {"offload_gradients": True}, {"offload_optimizer": False}, True),
    ],
    ids=str,
)
def test_when_the_gradients_follow_the_optimizer(stage, ours, keywords, is_offloaded):
    settings = Settings(at_stage(stage, {"offload_optimizer": CPU}, shardwise=ours), 4, True)
    assert Options(**settings.options(**keywords)).offload_gradients == is_offloaded


def test_stage_0_has_no_shards_of_gradients_to_offload():
    with pytest.raises(DeepSpeedConfigError, match="offload_gradients = true: Stage 0"):
        Settings(at_stage(0, {}, shardwise={"offload_gradients": True}), 4, True)


@pytest.mark.parametrize(
    ("zero", "message"),
    [
        ({"zero_quantized_weights": True}, "Quantization"),
        ({"zero_quantized_nontrainable_weights": True}, "Quantization"),
        ({"zero_quantized_gradients": True}, "Quantization"),
        ({"zeropp_loco_param": {"err_beta": 0.8}}, "Quantization"),
        ({"offload_param": {"device": "nvme"}}, "NVMe"),
    ],
    ids=str,
)
def test_what_only_stage_3_reads_is_refused_only_there(zero, message):
    with pytest.raises(DeepSpeedConfigError, match=message):
        Settings(at_stage(3, zero), 4, True)
    settings, plain = (Settings(at_stage(2, each), 4, True) for each in (zero, {}))
    assert (settings.options(), settings.facts()) == (plain.options(), plain.facts())
    assert [verdict.kind for verdict in settings.verdicts].count("hint") == 1


def test_stage_3s_tuning_changes_no_option():
    zero = {
        "zero_hpz_partition_size": 2,
        "mics_shard_size": -1,
        "stage3_max_live_parameters": 1e9,
        "stage3_max_reuse_distance": 1e9,
        "leaf_module": {"classes": ["Experts"]},
        "offload_optimizer": {"device": "none", "ratio": 0.5, "pin_memory": False},
        "cpu_offload": False,
    }
    ours, plain = (Settings(at_stage(3, each), 4, True).options() for each in (zero, {}))
    assert ours == plain


@pytest.mark.parametrize(
    ("zero", "more", "message"),
    [
        ({"cpu_offload": False, "offload_optimizer": CPU}, {}, "cpu_offload = false: It contra"),
        ({"mics_shard_size": 2}, {"shardwise": {"shard_group_size": 4}}, "contradicts.*mics"),
        ({"mics_shard_size": 3}, {}, r"mics_shard_size = 3: It must divide .* \(4\)"),
        ({}, {"shardwise": {"shard_group_size": 8}}, "shard_group_size = 8: It must divide"),
        ({}, {"shardwise": {"gather_dtype": "bf16"}}, "gather_dtype"),
        ({"override_module_apply": False}, {}, "override_module_apply"),
    ],
)
def test_refusals_at_stage_3(zero, more, message):
    with pytest.raises(DeepSpeedConfigError, match=message):
        Settings(at_stage(3, zero, **more), 4, True)


def test_one_error_lists_every_refusal():
    with pytest.raises(
        DeepSpeedConfigError, match=r"(?s)stage = 4.*stpes_per_print.*fp16\.enabled"
    ):
        both = {"fp16": {"enabled": True}, "bf16": {"enabled": True}}
        Settings(
            {MICRO: 1, "zero_optimization": {"stage": 4}, "stpes_per_print": 1, **both}, 1, True
        )


def every_path(block=KEYS, prefix=""):
    for name, key in block.items():
        yield prefix + name
        if not isinstance(key, Key):
            yield from every_path(key, f"{prefix}{name}.")


def test_auto_is_the_default_and_never_true():
    defaults = Settings({MICRO: 4}, 1, True).values
    for path in set(every_path()) - {MICRO}:
        assert Settings(with_key(path, "auto"), 1, True).values == defaults, path
    adam = {"type": "Adam", "params": {"lr": "auto", "betas": "auto", "torch_adam": "auto"}}
    built = Settings(with_key("optimizer", adam), 1, True).optimizer.build([torch.zeros(1)])
    assert (type(built), built.defaults["lr"], built.defaults["weight_decay"]) == (
        torch.optim.AdamW,
        1e-3,
        0,
    )


@pytest.mark.parametrize("value", [None, True, -1, 0.5, 1e400, "", "word", [], [{}], {}, {"a": []}])
def test_no_value_crashes_the_review(value):
    for path in [*every_path(), "optimizer", "optimizer.type", "scheduler", "scheduler.params"]:
        assert all(str(verdict) for verdict in check_config(with_key(path, value), 2))
    for block, kind, name in [
        ("optimizer", "Adam", "betas"),
        ("optimizer", "Muon", "lr"),
        ("optimizer", "SGD", "momentum"),
        ("scheduler", "WarmupLR", "warmup_max_lr"),
        ("scheduler", "MultiStepLR", "milestones"),
        ("scheduler", "SequentialLR", "schedulers"),
    ]:
        assert check_config(with_key(block, {"type": kind, "params": {name: value}}))


def test_the_shipped_config_has_no_refusal_and_no_hint():
    path = ROOT / "configs/ds_config.json"
    assert json.loads(path.read_text())
    assert {verdict.kind for verdict in check_config(path)} == {"honoured"}


def test_the_manual_names_every_top_level_and_every_honoured_key():
    words = set(re.findall(r"\w+", (ROOT / "docs/deepspeed-config.md").read_text()))
    honoured = [path for path in every_path() if verdict_on(path, "auto").kind == "honoured"]
    assert {*KEYS, *(path.rpartition(".")[2] for path in honoured)} <= words


@pytest.mark.parametrize("never", [float("inf"), "Infinity"])
def test_steps_per_print_of_infinity_is_never(never):
    assert Settings({MICRO: 1, "steps_per_print": never}, 1, True)["steps_per_print"] == 0


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("zero_optimization.reduce_bucket_size", "hint"),
        ("zero_optimization.stage3_prefetch_bucket_size", "hint"),
        ("wandb.project", "hint"),
        ("zero_optimization.stage", "refused"),
        ("zero_optimization.zero_quantized_weights", "refused"),
        ("zero_optimization.offload_optimizer", "refused"),
        ("tensor_parallel.autotp_size", "refused"),
        ("optimizer.params.lr", "refused"),
        ("model.name", "unknown"),
    ],
)
def test_a_dotted_name_is_not_the_nested_key(name, kind):
    dotted, *others = check_config({name: 1.5, **at_stage(2, {"reduce_bucket_size": 8})})
    assert (dotted.kind, "Nest it" in dotted.reason) == (kind, kind == "refused")
    assert [verdict.value for verdict in others] == [4, 8, 2]


@pytest.mark.parametrize(
    "note", ["_comment", "__note__", "//", "# why", "comment", "Description", "lr_comment", "note2"]
)
def test_notes_change_nothing_at_any_depth(tmp_path, note):
    text = """{@ "train_batch_size": 8, "pipeline": {@ "_": 0}, "zero_optimization": {@ "stage": 1},
        "optimizer": {@ "type": "SGD", "params": {@ "lr": 0.5}},
        "scheduler": {"type": "WarmupLR", "params": {@ "warmup_num_steps": 3}}}"""
    (tmp_path / "clean").write_text(text.replace("@", ""))
    (tmp_path / "noted").write_text(text.replace("@", f'"{note}": "one", "{note}": ["two"],'))
    noted, clean = (Settings(tmp_path / name, 1, True) for name in ("noted", "clean"))
    assert noted.verdicts == clean.verdicts
    assert (noted.optimizer.params, noted.scheduler.params) == (
        {"lr": 0.5},
        {"warmup_num_steps": 3},
    )


def test_no_real_key_is_taken_for_a_note():
    assert all(verdict_on(path, None).kind != "unknown" for path in every_path())


def unknown_key(path, value=1):
    config = with_key(path, value)
    config["optimizer"] = {"type": "AdamW", **config.get("optimizer", {})}
    return next(verdict for verdict in check_config(config) if verdict.path == path)


SLIPS = {
    "gradient_clipping": """gradient_cliping gradient_clip grad_clip clip_grad gradient_clip_val
        gradientClipping gradient-clipping “gradient_clipping”
        zero_optimization.gradient_clipping""",
    STEPS: """gradient_accumulation_step gradient_acumulation_steps grad_accum_steps
        accumulation_steps""",
    TOTAL: "train_batchsize batch_size total_train_batch_size",
    MICRO: "micro_batch_size train_micro_batch_size train_micro_batch_size_per_device",
    "zero_optimization": "zero_optimisation zero_optimizer zero_opt ZeRO_optimization",
    "zero_optimization.stage": "stage zero_stage",
    "stage": "zero_optimization.stgae zero_optimization.stages zero_optimization.zero_stage",
    "zero_optimization.offload_optimizer": "offload_optimizer offload_optimiser",
    "offload_optimizer": "zero_optimization.optimizer_offload zero_optimization.offload_optim",
    "offload_param": "zero_optimization.offload_params zero_optimization.offload_parameters",
    "overlap_comm": "zero_optimization.overlap_com",
    "fp16": "fp61 FP16 fp_16 zero_optimization.fp16",
    "enabled": "bf16.enable bf16.enbaled",
    "loss_scale": "fp16.loss_scaling",
    "fp16.loss_scale": "bf16.loss_scale",
    "optimizer": "optimiser optimizers",
    "scheduler": "lr_scheduler schedular",
    "optimizer.params.lr": "lr optimizer.lr",
}


@pytest.mark.parametrize("meant", SLIPS)
def test_a_slip_is_refused_with_the_key_that_was_meant(meant):
    for path in SLIPS[meant].split():
        verdict = unknown_key(path)
        assert (verdict.kind, repr(meant) in verdict.reason) == ("refused", True), verdict


def test_a_real_block_under_another_name_is_refused():
    assert "'zero_optimization'" in unknown_key("zero", {"stage": 2}).reason
    assert "'params'" in unknown_key("optimizer.kwargs", {"lr": 0.1}).reason
    assert unknown_key("mlflow", {"enabled": True}).kind == "unknown"


FOREIGN = """seed cuda_visible_devices epochs model model_name name version data dataset data_path
    output_dir save_interval log_interval logging logging_steps steps max_steps train_steps
    train_data eval_batch_size max_seq_len gradient_checkpointing checkpoint_dir tensorboard_dir
    wandb_project profiler world_size local_rank num_gpus hidden_size vocab_size lora fp8 tf32
    precision task author commit debug model_parallel_size load_checkpoint model_save
    zero3_init_flag fp16.opt_level"""


def test_a_key_of_some_other_reader_is_only_unknown():
    assert [path for path in FOREIGN.split() if unknown_key(path).kind != "unknown"] == []


@pytest.mark.parametrize("path", ["optimizer.params.seed", "shardwise.seed"])
def test_no_other_reader_has_keys_here(path):
    assert unknown_key(path).kind == "refused"


def test_unknown_keys_get_one_warning_and_hints_a_log_line(caplog, recwarn):
    config = {MICRO: 1, "seed": 1, "epochs": 2, "_comment": "", "comms_config": {}}
    settings = Settings(config, 1, True)
    assert not recwarn.list  # zero.Init only builds the settings
    with caplog.at_level(logging.WARNING, "shardwise"):
        settings.announce()
    [warning] = recwarn.list
    assert "no effect: seed, epochs." in str(warning.message)
    assert caplog.messages == ["These DeepSpeed config keys change nothing here: comms_config"]


def nested(levels, wrap=lambda inner: {"a": inner}):
    value = 1
    for _ in range(levels):
        value = wrap(value)
    return value


PAST_A_LIMIT = {
    "nesting limit of 32": {"wandb": nested(32)},
    "10,000 keys and values": {"wandb": [0] * 10_000},
    "131,072 bytes": {"_comment": "x" * 2**17},
    "100 unknown keys": {f"x{n}": 1 for n in range(101)},
}


@pytest.mark.parametrize("message", PAST_A_LIMIT)
def test_a_config_past_a_limit_is_refused_in_every_form(tmp_path, message):
    config = {MICRO: 1, **PAST_A_LIMIT[message]}
    text = json.dumps(config).encode()
    (tmp_path / "ds.json").write_bytes(text)
    for source in (config, tmp_path / "ds.json", base64.urlsafe_b64encode(text).decode()):
        with pytest.raises(DeepSpeedConfigError, match=message):
            check_config(source)


def test_a_config_at_the_limits_is_accepted():
    config = {MICRO: 1, "wandb": nested(31), **{f"x{n}": 1 for n in range(100)}}
    assert Settings(config, 1, True)[TOTAL] == 1


def test_a_config_with_no_end_is_refused():
    itself = {MICRO: 1}
    itself["wandb"] = [itself]
    for source, message in [
        (itself, "contains itself"),
        (nested(5000), "nesting limit"),
        (nested(30, lambda inner: {"a": inner, "b": inner}), "keys and values"),
        ("/dev/zero", "/dev/zero is past the size limit"),
    ]:
        with pytest.raises(DeepSpeedConfigError, match=message):
            check_config(source)
