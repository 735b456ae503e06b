"""Turning offload on and off between steps, as DeepSpeed's `offload_states` does."""

import pytest
import torch

from shardwise.integration import Controls
from tests.accelerator.support import device
from tests.accelerator.test_large_models import _races
from tests.core.pair import Pair
from tests.large_models.support import Net
from tests.support.reference import assert_close


def places(optimizer):
    """Whether the state, the masters, the weights' shards and the gradients' are on the device."""
    engine = optimizer._engine
    buckets = engine.parameters.buckets
    kinds = (
        [entry["exp_avg"] for entry in engine.parameters.state.values()],
        [bucket.master for bucket in buckets if bucket.master is not None],
        [bucket.shard.flat for bucket in buckets if bucket.shard],
        [shard.flat for shard in engine.reducer.shards._shards.values()],
    )
    return [{not tensor.is_cpu for tensor in tensors} for tensors in kinds]


def trained(stage, dtype, moves):
    model = Net().to(device(), dtype)
    pair = Pair(torch.optim.AdamW, model=model, options={"stage": stage, "module": model})
    optimizer, controls = pair.optimizer, Controls(pair.optimizer)
    reports = []
    for step in range(6):
        pair.backward()
        if moves and step in (1, 3):  # in the middle of an accumulation
            controls.set_offload(True, stage == 3 and step == 3)
            controls.offload_gradients()
            state, masters, weights, gradients = places(optimizer)
            assert state == {False} and True not in masters and not gradients
            assert weights == ({step == 1} if stage == 3 else set())
        pair.backward()
        if moves and step in (1, 4):  # step 3 is made while all is offloaded
            controls.set_offload(False, False)
            assert False not in set().union(*places(optimizer))
        optimizer.step(), pair.zero_grad()
        reports.append(optimizer.memory_report())
    return [p.detach().cpu() for p in model.parameters()], optimizer.state_dict(), reports[-1]


def same_as_resident(stage, dtype):
    before = _races()
    *found, report = trained(stage, dtype, moves=True)
    *expected, expected_report = trained(stage, dtype, moves=False)
    assert_close(found[0], expected[0])
    assert_close(found[1]["state"], expected[1]["state"])
    assert report == expected_report
    assert _races() == before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("stage", [2, 3])
def test_tensors_move_and_no_number_changes(ranks, stage, dtype):
    ranks.run(same_as_resident, stage, dtype)
