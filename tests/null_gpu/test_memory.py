"""Peaks in torch's allocator on 8 ranks: beside FSDP2's, and beside what `shardwise plan` says."""

import io
import json
from contextlib import redirect_stdout

import pytest
import torch

import shardwise
from benchmarks import jobs, null, systems
from shardwise.adapters import cli, deepspeed
from tests.support import null_gpu

# The benchmark's model with fewer blocks, to save time.
MEDIUM = jobs.Job("medium", "bf16", blocks=14, width=2048, tokens_a_rank=8192)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (systems.OURS, systems.FSDP2),
        (systems.OURS_AT_3, systems.FSDP2_AT_3),
        (jobs.OURS_NOT_RESHARDING, systems.FSDP2),
    ],
)
def test_no_more_memory_or_traffic_than_fsdp2(ours, theirs):
    own, peer = (null.counts(MEDIUM, name) for name in (ours, theirs))
    assert own.peak_bytes <= peer.peak_bytes + 2**23  # the biases and norms, which stay replicated
    assert own.bytes_a_parameter <= peer.bytes_a_parameter + 0.01
    assert own.host_waits == 0


def test_with_tensor_parallelism_no_more_memory_or_traffic_than_fsdp2():
    job = jobs.Job("shallow", "bf16", blocks=4, width=2048, tokens_a_rank=8192)
    own, peer = (null.counts(job, n, null.RANKS_OF_MESH) for n in (jobs.TP_OURS, jobs.TP_FSDP2))
    assert own.peak_bytes <= peer.peak_bytes
    assert own.bytes_a_parameter <= peer.bytes_a_parameter + 0.01
    assert own.host_waits == 0


def test_under_autocast_stage_3_sends_no_more_than_ddp_does():
    counts = null.counts(jobs.MEDIUM_WITH_AUTOCAST, systems.OURS_AT_3)
    assert counts.bytes_a_parameter <= 7.0 and counts.host_waits == 0


def _peak_with_no_activations(job, options):
    with torch.device("cuda"):
        model, tokens = jobs._Model(job).bfloat16(), torch.zeros(1, 2, dtype=torch.long)
    optimizer = shardwise.ShardedOptimizer(
        model.parameters(), torch.optim.AdamW, module=model, **options
    )
    for _ in range(4):
        torch.cuda.reset_peak_memory_stats()
        model(tokens).backward()
        optimizer.step(), optimizer.zero_grad()
    return sum(param.numel() for param in model.parameters())


ALL = dict.fromkeys(["offload_optimizer", "offload_parameters", "offload_gradients"], True)
# Pinned memory is real, so offload gets the smallest model that is still mostly blocks.
OFFLOADED = jobs.Job("offloaded", "bf16", blocks=14, width=1536, tokens_a_rank=1)


@pytest.mark.parametrize(
    ("job", "setting", "options"),
    [
        (jobs.MEDIUM, "stage_2", {"stage": 2}),
        (jobs.MEDIUM, "stage_3", {"stage": 3}),
        (jobs.MEDIUM, "stage_3", {"stage": 3, "reshard_after_forward": False}),
        (jobs.LARGE, "stage_3", {"stage": 3}),
        (OFFLOADED, "stage_3_offload_all", {"stage": 3, **ALL}),
    ],
    ids=str,
)
def test_the_plan_is_within_a_twentieth_of_the_peak(job, setting, options):
    report = null_gpu.run(_peak_with_no_activations, job, options, ranks=8, locations=False)
    words = f"plan --params {report.results[0]} --ranks 8 --dtype bf16 --json"
    words += f" --width {job.width} --vocabulary {jobs._VOCABULARY}"
    words += " --no-reshard-after-forward" * ("reshard_after_forward" in options)
    with redirect_stdout(io.StringIO()) as output:
        cli.main(words.split())
    planned = json.loads(output.getvalue())["peak_bytes"][setting]
    assert planned == pytest.approx(max(report.peak_bytes), rel=0.05)


def _allocated_around_offload_states(stage):
    job = jobs.Job("small", "bf16", blocks=2, width=256, tokens_a_rank=1)
    config = {"train_batch_size": 2, "bf16": {"enabled": True}, "optimizer": {"type": "AdamW"}}
    config["zero_optimization"] = {"stage": stage}
    engine, *_ = deepspeed.initialize(model=jobs._Model(job), config=config)
    allocated = []
    for action in (None, engine.offload_states, engine.reload_states):
        if action:
            action()
            allocated.append(torch.cuda.memory_allocated())
        for _ in range(2):
            engine.backward(engine(torch.zeros(1, 2, dtype=torch.long, device=engine.device)))
            engine.step()
        allocated.append(torch.cuda.memory_allocated())
    return allocated, engine.memory_report().sharded


@pytest.mark.parametrize("stage", [2, 3])
def test_offload_states_frees_the_device(stage):
    report = null_gpu.run(_allocated_around_offload_states, stage, races=True)
    assert report.races == []
    report.assert_no_deadlock()
    for (resident, offloaded, *_, reloaded), held in report.results:
        moved = held.total - held.parameters
        assert resident - offloaded >= 0.99 * moved
        assert reloaded == pytest.approx(resident, rel=0.02)
