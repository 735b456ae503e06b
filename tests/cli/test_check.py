import json

import pytest

CONFIG = {
    "train_batch_size": 8,
    "optimizer": {"type": "Adam", "params": {"lr": 0.001}},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 5e8},
}


@pytest.fixture
def config(tmp_path):
    def write(**changes):
        file = tmp_path / "ds_config.json"
        file.write_text(json.dumps({**CONFIG, **changes}))
        return file

    return write


def verdicts(result):
    return {each["key"]: each["verdict"] for each in result.data["keys"]}


def test_each_key_gets_its_verdict(cli, config):
    result = cli("check", config(), "--json")
    assert result.data["accepted"]
    assert verdicts(result)["zero_optimization.stage"] == "honoured"
    assert verdicts(result)["zero_optimization.reduce_bucket_size"] == "hint"
    lines = [line.split() for line in cli("check", config()).out.splitlines()]
    assert ["honoured", "train_batch_size", "=", "8"] in lines
    assert lines[-1][-4:] == ["1", "hint,", "0", "refused"]


def test_refused_keys_fail_the_command_and_give_the_way_out(cli, config):
    file = config(zero_optimization={"stage": 4}, gradient_cliping=1.0)
    result = cli("check", file, error="refused: zero_optimization.stage, gradient_cliping")
    assert "gradient_clipping" in result.out
    assert not cli("check", file, "--json", error="refused").data["accepted"]


def test_the_ranks_and_the_device_can_change_a_verdict(cli, config):
    cli("check", config(), "--ranks", 4)
    cli("check", config(), "--ranks", 3, error="train_batch_size")
    file = config(activation_checkpointing={"cpu_checkpointing": True})
    cli("check", file, error="cpu_checkpointing")
    cli("check", file, "--device", "cpu")


def test_stage_3_and_offload_to_the_cpu_are_honoured_and_nvme_is_not(cli, config):
    zero = {"stage": 3, "offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
    assert set(verdicts(cli("check", config(zero_optimization=zero), "--json")).values()) == {
        "honoured"
    }
    file = config(zero_optimization={**zero, "offload_param": {"device": "nvme"}})
    assert "NVMe" in cli("check", file, error="offload_param.device").out


@pytest.mark.parametrize(("stage", "verdict"), [(2, "hint"), (3, "honoured")])
def test_our_own_options_for_gradients_and_blocks(cli, config, stage, verdict):
    ours = {"offload_gradients": True, "reshard_after_forward": False}
    file = config(zero_optimization={"stage": stage}, shardwise=ours)
    found = verdicts(cli("check", file, "--json"))
    assert [found[f"shardwise.{name}"] for name in ours] == ["honoured", verdict]


@pytest.mark.parametrize("content", [None, b'{"train_batch_size": ', b"[1]", b"\xff\x00\x80"])
def test_a_file_that_is_no_config_is_named(cli, tmp_path, content):
    file = tmp_path / "ds_config.json"
    if content is not None:
        file.write_bytes(content)
    cli("check", file, error=str(file))


def lines(result):
    return {each["key"]: (each["verdict"], each["reason"]) for each in result.data["keys"]}


def test_an_unknown_key_has_a_line_and_a_note_has_none(cli, config):
    file = config(seed=1, _comment="for the small model")
    found = verdicts(cli("check", file, "--json"))
    assert (found["seed"], "_comment" in found) == ("unknown", False)
    assert cli("check", file).out.endswith("1 hint, 1 unknown, 0 refused\n")


FOR_THE_TRAINER = {
    "train_batch_size": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
    "scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto"}},
    "zero_optimization": {"stage": "auto", "reduce_bucket_size": "auto"},
}


def test_each_auto_says_what_the_trainer_fills_in(cli, config):
    found = lines(cli("check", config(**FOR_THE_TRAINER), "--ranks", 3, "--json"))
    del found["optimizer.type"], found["scheduler.type"]
    sources = ["per_device", "accumulation", "hidden_size", "max_grad_norm", "learning_rate"]
    assert all("The Trainer fills in" in reason for _, reason in found.values())
    assert all(any(name in reason for _, reason in found.values()) for name in sources)
    assert "fills in 2," in found["zero_optimization.stage"][1]
    assert "max_steps" in found["scheduler.params.total_num_steps"][1]


@pytest.mark.parametrize(
    ("change", "refused"),
    [
        ({"fp16": {"loss_scale": "auto"}}, "fp16.loss_scale"),
        ({"bfloat16": {"enabled": "auto"}}, "bfloat16.enabled"),
        ({"wandb": {"project": "auto"}}, "wandb.project"),
        ({"gradient_clipping": "Auto"}, "gradient_clipping"),
        (
            {"scheduler": {"type": "StepLR", "params": {"step_size": "auto"}}},
            "scheduler.params.step_size",
        ),
        ({"optimizer": {"type": "SGD", "params": {"betas": "auto"}}}, "optimizer.params.betas"),
        ({"zero_optimization": None}, "zero_optimization"),
        ({"tensor_parallel": {"autotp_size": 2}}, "tensor_parallel"),
    ],
)
def test_what_would_fail_under_the_trainer_is_refused(cli, config, change, refused):
    result = cli("check", config(**FOR_THE_TRAINER | change), "--json", error=refused)
    assert [key for key, kind in verdicts(result).items() if kind == "refused"] == [refused]


def test_a_config_that_needs_no_trainer_is_accepted_with_remarks(cli, config):
    found = lines(cli("check", config(fp16={"enabled": "auto", "loss_scale": "auto"}), "--json"))
    assert found["fp16.enabled"][1].startswith("It takes the default, false. The Trainer fills in")
    assert found["fp16.loss_scale"][0] == "honoured"
    assert "the Trainer fails" in found["fp16.loss_scale"][1]
    assert "1.0 if the Trainer's max_grad_norm is 0" in found["gradient_clipping"][1]
    assert "Trainer" not in cli("check", config()).out
