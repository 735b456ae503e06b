"""`shardwise plan` with tensor, expert and pipeline parallelism."""

from dataclasses import asdict

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import shardwise
from tests.cli.test_plan import SETTINGS
from tests.support.launch import ROOT

DENSE, EXPERTS = (64, 16), (4, 32, 16)


class Stage(nn.Module):
    """One stage of a pipeline. Its gradients need no other rank."""

    def __init__(self, dtype, mesh, has_experts):
        super().__init__()

        def weight(shape, dimension):
            whole = torch.ones(shape, dtype=dtype)
            is_cut = mesh[dimension].size() > 1
            return distribute_tensor(whole, mesh[dimension], [Shard(0)]) if is_cut else whole

        self.dense = nn.Parameter(weight(DENSE, "tp"))
        if has_experts:
            self.experts = nn.Parameter(weight(EXPERTS, "ep"))

    def forward(self):
        parts = (p.to_local() if isinstance(p, DTensor) else p for p in self.parameters())
        return sum(part.square().sum() for part in parts)


def measured(sizes, dtype, settings):
    pipeline, data, tensor, expert = map(sizes.get, ("pipeline", "data", "tensor", "expert"))
    shape = pipeline, data // expert, expert, tensor
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("pp", "copies", "ep", "tp"))
    group = init_device_mesh("cpu", (pipeline, data, tensor)).get_group(1)
    reports = {}
    for setting in settings:
        model = Stage(dtype, mesh, has_experts=expert > 1)
        options = {**SETTINGS[setting], "module": model, "process_group": group}
        optimizer = shardwise.ShardedOptimizer(model.parameters(), torch.optim.AdamW, **options)
        model().backward()
        optimizer.step()
        report = optimizer.memory_report()
        reports[setting] = [asdict(use) for use in (report.sharded, report.host, report.unsharded)]
    return reports


@pytest.mark.parametrize(
    ("tensor", "expert", "pipeline", "dtype"),
    [
        (2, 1, 1, torch.float32),
        (2, 1, 2, torch.bfloat16),
        (1, 2, 1, torch.bfloat16),
        (1, 2, 2, torch.float32),
        (2, 2, 1, torch.bfloat16),
        (1, 1, 2, torch.bfloat16),
    ],
    ids=str,
)
def test_the_plan_is_what_a_real_run_reports(cli, pool4, tensor, expert, pipeline, dtype):
    experts = pipeline * torch.Size(EXPERTS).numel() if expert > 1 else 0
    data = cli(
        *("plan", "--params", pipeline * torch.Size(DENSE).numel() + experts, "--ranks", 4),
        *("--tensor-parallel-size", tensor, "--pipeline-parallel-size", pipeline),
        *(("--expert-parallel-size", expert, "--expert-params", experts) if experts else ()),
        *("--dtype", dtype, "--width", 4, "--json"),
    ).data
    settings = [name for name in SETTINGS if tensor == 1 or "3" not in name]
    assert list(data["bytes"]) == ["unsharded", *settings]
    for reports in pool4.run(measured, data["parallel_sizes"], dtype, settings):
        for name, report in reports.items():
            plans = data["bytes"][name], data["host_bytes"][name], data["bytes"]["unsharded"]
            for real, plan in zip(report, plans, strict=True):
                expected = {key: size for key, size in plan.items() if key != "total"}
                assert real == pytest.approx(expected, abs=8), name  # two step counts


JOB = ("plan", "--params", "8B", "--ranks", 16)
WITH_EXPERTS = ("--expert-parallel-size", 4, "--expert-params", "6B")


def test_advice_leaves_out_what_is_refused_or_would_not_average(cli):
    def advice(gpu, *flags, **expected):
        return cli(*JOB, *flags, "--gpu", gpu, "--json", **expected).data["gpu"]["recommended"]

    assert advice("1TB", "--tensor-parallel-size", 2) == advice("1TB", *WITH_EXPERTS) == "stage_2"
    assert advice("1TB", "--tensor-parallel-size", 16) == "unsharded"
    assert advice("1TB", "--pipeline-parallel-size", 2) == "unsharded"
    assert advice("20GB", *WITH_EXPERTS).startswith("stage_3")
    assert advice("20GB", "--tensor-parallel-size", 2, error="larger --tensor-parallel") is None


def test_the_pages_example_is_the_commands_output(cli):
    page = (ROOT / "docs" / "cli.md").read_text()
    command, output = page.split("$ shardwise plan")[2].split("```")[0].split("\n", 1)
    assert cli("plan", *command.split()).out == output
    assert 'process_group=mesh["dp"]' in output


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (("--tensor-parallel-size", 3), "--tensor-parallel-size 3 does not divide --ranks 16"),
        (("--tensor-parallel-size", 8, "--pipeline-parallel-size", 4), "8 times --pipeline"),
        (("--tensor-parallel-size", 8, *WITH_EXPERTS), "the 2 data-parallel ranks"),
        (("--pipeline-parallel-size", 4, "--shard-group-size", 8), "the 4 data-parallel ranks"),
        (("--tensor-parallel-size", 2, "--shard-group-size", 2), "Leave --shard-group-size out"),
        (("--tensor-parallel-size", 2, "--no-reshard-after-forward"), "are for stage 3"),
        (("--expert-parallel-size", 2), "with --expert-params"),
        (("--expert-params", "8B"), "less than --params"),
        (("--tensor-parallel-size", 16, "--width", 1000), "does not divide --width"),
        (("--pipeline-parallel-size", 16, "--width", 8192), "more stages than the model has"),
    ],
)
def test_sizes_that_do_not_fit(cli, flags, error):
    cli(*JOB, *flags, error=error)


def test_a_pipeline_at_stage_2_peaks_with_its_full_gradients(cli):
    flags = "--params", "8B", "--ranks", 16, "--dtype", "bf16", "--pipeline-parallel-size", 2
    plan = cli("plan", *flags, "--json").data
    above = {name: peak - plan["bytes"][name]["total"] for name, peak in plan["peak_bytes"].items()}
    assert above["stage_2"] > 8e9 > max(above["stage_1"], above["stage_3"])
