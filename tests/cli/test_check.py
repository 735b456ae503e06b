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


@pytest.mark.parametrize("content", [None, b'{"train_batch_size": ', b"[1]", b"\xff\x00\x80"])
def test_a_file_that_is_no_config_is_named(cli, tmp_path, content):
    file = tmp_path / "ds_config.json"
    if content is not None:
        file.write_bytes(content)
    cli("check", file, error=str(file))
