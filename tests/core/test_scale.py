"""Many ranks, simulated, and two hosts."""

import os

import pytest
import torch

from benchmarks import scale, systems, two_hosts
from benchmarks.models import gpt2_shapes, gpt_1_4b_shapes
from tests.support.launch import SITE


def test_gpt2_is_balanced_on_eight_ranks():
    assert scale.largest_share(gpt2_shapes(), 8, torch.optim.AdamW) < 1.02 / 8


def test_collectives_do_not_grow_with_the_ranks():
    few, many = (
        scale.step_counts([(64, 64)] * 8, ranks, bucket_cap_mb=0.04) for ranks in (2, 1024)
    )
    # A reduce-scatter and an all-gather for each of four buckets.
    assert few.data_collectives == many.data_collectives == 2 * 4
    assert few.host_reads == many.host_reads == 0


def test_control_messages_do_not_grow_with_the_ranks():
    few, many = (scale.step_counts([(64, 64)] * 8, ranks) for ranks in (8, 1024))
    # Two sync points and the summary; the sums of squares, and the comparison of the clip factors.
    assert few.control_messages == many.control_messages == 3 + 2
    assert few.control_bytes == many.control_bytes > 0


def test_host_reads_do_not_grow_with_parameters_or_buckets():
    assert scale.step_counts([(64, 64)] * 100, 4, bucket_cap_mb=1e-9).host_reads == 0


def test_a_large_model_takes_few_collectives_and_ddps_bytes():
    counts = scale.shrunk_step_counts(gpt_1_4b_shapes(), 8, torch.bfloat16)
    assert counts.control_messages + counts.data_collectives <= 64
    assert counts.bytes_a_parameter == pytest.approx(3.5, abs=0.005)


def test_two_hosts_give_the_reference_and_spare_the_link(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SITE), prepend=os.pathsep)
    crossing = two_hosts.link_bytes_a_parameter()
    # Each float crosses once as a gradient and once as a weight.
    assert crossing["shardwise"] == pytest.approx(8, rel=0.05)
    assert crossing["shardwise"] < crossing["DDP, unsharded"]


def test_stage_3_sends_no_more_than_fsdp2():
    ours, theirs = scale.traffic(systems.OURS_AT_3), scale.traffic(systems.FSDP2_AT_3)
    assert 0 < ours[0] <= theirs[0]
    assert 0 < ours[1] <= theirs[1]
