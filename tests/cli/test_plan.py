from dataclasses import asdict

import pytest
import torch
from torch import nn

from tests.checkpoint.runs import Run, optimizer_for
from tests.support.reference import square_loss, this_rank

PAPER = ("plan", "--params", "7.5e9", "--ranks", "64", "--dtype", "bf16")


def row(text, label):
    [line] = (line for line in text.splitlines() if line.startswith(label))
    return line.removeprefix(label).split()[::2]


def test_the_zero_papers_example_and_why_ours_differs(cli):
    text = cli(*PAPER).out
    assert row(text, "ZeRO paper") == ["120.0", "31.4", "16.6"]
    assert row(text, "total") == ["120.0", "31.4", "16.9"]
    assert "234.4 MB above the paper" in text
    assert "gradient shard in fp32" in text


def test_fp32_has_no_masters_and_no_figure_in_the_paper(cli):
    data = cli("plan", "--params", 1000, "--ranks", 4, "--json").data
    assert [use["total"] for use in data["bytes"].values()] == [16000, 10000, 7000]
    assert data["zero_paper"] is None


def measured(stage, dtype):
    torch.manual_seed(0)
    model = nn.Linear(7, 1024, bias=False).to(dtype)
    run = Run(model, optimizer_for(model.parameters(), stage), lambda m, s, _: square_loss(m, s, 0))
    run.train(range(1))
    run.loss(model, 1, this_rank()).backward()
    report = run.optimizer.memory_report()
    return asdict(report.sharded), asdict(report.unsharded)


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_plan_is_what_a_real_run_reports(cli, pool2, stage, dtype):
    plan = cli("plan", "--params", 7 * 1024, "--ranks", 2, "--dtype", dtype, "--json").data["bytes"]
    for real, column in zip(
        pool2.run(measured, stage, dtype)[0], (f"stage_{stage}", "unsharded"), strict=True
    ):
        del plan[column]["total"]
        assert real == pytest.approx(plan[column], abs=4)  # the step count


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
