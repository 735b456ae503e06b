from dataclasses import asdict

import pytest
import torch
from torch import nn

import shardwise
from tests.support.launch import ROOT
from tests.support.reference import square_loss

PAPER = ("plan", "--params", "7.5e9", "--ranks", "64", "--dtype", "bf16")


def row(text, label):
    [line] = (line for line in text.splitlines() if line.startswith(label))
    return line.removeprefix(label).split()[::2]


def test_the_zero_papers_example_and_why_ours_differs(cli):
    text = cli(*PAPER).out
    assert row(text, "ZeRO paper") == ["120.0", "31.4", "16.6", "1.9"]
    assert row(text, "total on the device")[:3] == ["120.0", "31.4", "16.9"]
    assert "234.4 MB above the paper" in text
    assert "gradient shard in fp32" in text


def test_fp32_has_no_masters_and_no_figure_in_the_paper(cli):
    data = cli("plan", "--params", 1000, "--ranks", 4, "--json").data
    device, host = ([use["total"] for use in data[key].values()] for key in ("bytes", "host_bytes"))
    assert device == [16000, 10000, 7000, 4000, 5000, 2000, 1000, 0]
    assert host == [0, 0, 0, 0, 2000, 2000, 3000, 4000]
    assert data["zero_paper"] is None


def measured(options, dtype):
    torch.manual_seed(0)
    model = nn.Linear(7, 1024, bias=False).to(dtype)
    optimizer = shardwise.ShardedOptimizer(
        model.parameters(), torch.optim.AdamW, module=model, **options
    )
    square_loss(model, 0, 0).backward()
    optimizer.step()
    report = optimizer.memory_report()
    return asdict(report.sharded), asdict(report.host), asdict(report.unsharded)


SETTINGS = {
    "stage_1": {"stage": 1},
    "stage_2": {"stage": 2},
    "stage_3": {"stage": 3},
    "stage_2_offload_optimizer": {"stage": 2, "offload_optimizer": True},
    "stage_3_offload_optimizer": {"stage": 3, "offload_optimizer": True},
    "stage_3_offload_both": {"stage": 3, "offload_optimizer": True, "offload_parameters": True},
    "stage_3_offload_all": {
        "stage": 3,
        "offload_optimizer": True,
        "offload_parameters": True,
        "offload_gradients": True,
    },
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("group_size", [None, 2])
def test_the_plan_is_what_a_real_run_reports(cli, pool4, setting, dtype, group_size):
    flags = ("--dtype", dtype, *(("--shard-group-size", group_size) if group_size else ()))
    data = cli("plan", "--params", 7 * 1024, "--ranks", 4, *flags, "--json").data
    plans = data["bytes"][setting], data["host_bytes"][setting], data["bytes"]["unsharded"]
    options = {**SETTINGS[setting], "shard_group_size": group_size}
    for real, plan in zip(pool4.run(measured, options, dtype)[0], plans, strict=True):
        del plan["total"]
        assert real == pytest.approx(plan, abs=4)  # the step count


# In fp32 on two ranks, the settings hold 16, 12, 10, 8, 6, 4, 2 and 0 GB, and stage 3 gathers 0.4.
# Its blocks are so small that buckets in flight take less than the activations that they follow.
SMALL = ("plan", "--params", "1B", "--ranks", 2, "--reserve", "1GB", "--gathered", "100M")
SMALL += ("--width", 1024, "--vocabulary", 1000)


@pytest.mark.parametrize(
    ("setting", "gigabytes"),
    zip(["unsharded", *SETTINGS], [17, 13, 11, 9.4, 7, 5.4, 3.4, 1.4], strict=True),
)
def test_the_lightest_setting_that_fits_is_recommended(cli, setting, gigabytes):
    for size in (gigabytes, gigabytes + 1):
        fit = cli(*SMALL, "--gpu", f"{size}GB", "--json").data["gpu"]
        assert (fit["recommended"], fit["options"]) == (setting, SETTINGS.get(setting, {}))
        assert fit["needs"][setting] == round(gigabytes * 1e9)


@pytest.mark.parametrize(("ranks", "peers"), [(1, 0), (2, 1), (64, 7)])
def test_nccls_buffers_count_where_16_bit_gradients_are_sent(cli, ranks, peers):
    job = ("plan", "--params", "1B", "--ranks", ranks, "--dtype", "bf16", "--gpu", "80GB")
    data = cli(*job, "--reserve", "2GB", "--json").data
    needs, sizes = data["gpu"]["needs"], data["bytes"]
    beyond = [needs[name] - sizes[name]["total"] - 2 * 10**9 for name in ("stage_1", "stage_2")]
    assert beyond == [0, peers * 8 * 14 * 2**20]


def test_with_few_activations_the_peak_decides(cli):
    data = cli(
        "plan", "--params", "7B", "--ranks", 8, "--gpu", "80GB", "--reserve", "1MB", "--json"
    )
    need, peak = data.data["gpu"]["needs"]["stage_3"], data.data["peak_bytes"]["stage_3"]
    assert need == peak > data.data["bytes"]["stage_3"]["total"] + data.data["gpu"]["gathered"]


def test_blocks_that_are_kept_for_backward_count_as_parameters(cli):
    data = cli(*SMALL, "--gpu", "9GB", "--no-reshard-after-forward", "--json").data
    assert data["bytes"]["stage_3"]["parameters"] == 6 * 10**9 and data["gpu"]["gathered"] == 0
    data = cli(*SMALL, "--gpu", "6GB", "--no-reshard-after-forward", "--json").data
    assert data["gpu"]["options"]["reshard_after_forward"] is False


def test_no_setting_fits(cli):
    result = cli(*SMALL, "--gpu", "1.3GB", "--json", error="the least needs 1.4 GB")
    assert result.data["gpu"]["recommended"] is None


def test_the_recommendation_gives_its_allowances_and_the_options_to_pass(cli):
    job = ("plan", "--params", "70B", "--ranks", 16, "--dtype", "bf16", "--shard-group-size", 8)
    text = cli(*job, "--gpu", "80GB").out
    assert "20.0 GB for activations" in text
    assert "8.6 GB for gathered blocks" in text
    options = "stage=3, module=model, offload_optimizer=True, offload_parameters=True"
    assert f"Recommended: {options}, shard_group_size=8\n" in text
    assert "of host memory for each rank" in text
    cli(*job, "--gpu", "16GB", error="a larger --shard-group-size")


def test_the_pages_example_is_the_commands_output(cli):
    page = (ROOT / "docs" / "cli.md").read_text()
    command, output = page.split("$ shardwise plan")[1].split("```")[0].split("\n", 1)
    assert cli("plan", *command.split()).out == output


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("80GB", 80e9),
        ("80 gb", 80e9),
        ("80G", 80e9),
        ("80GiB", 80 * 2**30),
        ("81559MiB", 81559 * 2**20),
    ],
)
def test_ways_to_write_a_size(cli, text, size):
    assert cli(*PAPER, "--gpu", text, "--json").data["gpu"]["bytes"] == size


@pytest.mark.parametrize("text", ["8", "H100", "80B", "1,5GB", ""])
def test_what_is_not_a_size(cli, text):
    cli(*PAPER, "--gpu", text, error="not a size, such as 80GB", status=2)


def test_flags_that_do_not_go_together(cli):
    cli(*PAPER, "--shard-group-size", 5, error="divide")
    cli(*PAPER, "--reserve", "8GB", error="needs --gpu")


@pytest.mark.parametrize(
    "text", ["7.5e9", "7.5B", "7500m", "7,500,000,000", "7_500_000_000", "7.5 B"]
)
def test_ways_to_write_a_count(cli, text):
    assert cli("plan", "--params", text, "--ranks", 1, "--json").data["parameters"] == 7_500_000_000


@pytest.mark.parametrize("text", ["7,5B", "7.5", "0", "nan", "inf", "1e999", "7GB", ""])
def test_what_is_not_a_count(cli, text):
    cli("plan", "--params", text, "--ranks", 1, error="not a positive whole number", status=2)


def test_an_unknown_dtype(cli):
    cli(*PAPER[:-1], "int8", error="not one of fp32, bf16", status=2)
