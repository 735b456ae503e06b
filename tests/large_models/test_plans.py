"""Stage 3 replays a plan: few messages, no waste, and the same results whatever each rank runs."""

import random
import time
from functools import reduce
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise._comm import plan
from shardwise._comm.group import Group
from shardwise._comm.plan import BACKWARD, FORWARD, Step
from shardwise._grads import reduce_scatter
from shardwise._stage3.gather import Gatherer
from shardwise.integration import is_sharded
from tests.core.pair import Pair
from tests.large_models.support import Net, loss_with, no_lone_reads, stage_3
from tests.large_models.test_training import Outside
from tests.support import launch
from tests.support.graces import graces
from tests.support.pool import Pool
from tests.support.reference import assert_close, batch, square_loss, this_rank

# Through shared memory there is no prefetching.
TRANSPORTS = pytest.mark.parametrize("transport", ["auto", "native"])


def exchanges(run):
    control = Group(dist.group.WORLD).control
    before = control.count
    run()
    return control.count - before


def bare_step(pair):
    """Without the checks, which gather too."""
    pair.zero_grad(), pair.backward(), pair.step()


def steady_exchanges(step, pair):
    """The fewest of three steps, as a plan is now and then built anew."""
    counts = [exchanges(lambda: step(pair)) for _ in range(7)]
    pair.check()
    return min(counts[-3:])


def accumulate(pair):
    pair.zero_grad()
    with pair.optimizer.no_sync():
        pair.backward()
    pair.backward(), pair.step()


def checkpointed(reentrant):
    return loss_with(call=lambda *_: lambda block, x: checkpoint(block, x, use_reentrant=reentrant))


def frozen_top(depth):
    model = Net(depth)
    model.blocks[1:].requires_grad_(False), model.head.requires_grad_(False)
    return model


def experts(step, rank):
    return [0, 1 + (step + rank) % 3, *range(4, experts.depth)]


def weights_outside(depth):
    model = Outside()
    model.blocks.extend(Net(depth - 4).blocks)
    return model


LOOPS = {
    "plain": (Net, square_loss, bare_step),
    "no root block": (
        lambda depth: torch.nn.Sequential(*Net(depth).blocks),
        square_loss,
        bare_step,
    ),
    "accumulation": (Net, square_loss, accumulate),
    "checkpointing": (Net, checkpointed(False), bare_step),
    "reentrant": (Net, checkpointed(True), bare_step),
    "frozen top": (frozen_top, square_loss, bare_step),
    "weights outside their blocks": (weights_outside, square_loss, bare_step),
    "experts": (Net, loss_with(layers=experts), bare_step),
}


def _counts(name, transport):
    (build, loss, step), counts = LOOPS[name], []
    for experts.depth in 6, 9:
        with no_lone_reads():
            model, options = build(experts.depth), {"transport": transport, "bucket_cap_mb": None}
            pair = stage_3(model=model, loss=loss, options=options, lr=0.001)
            counts.append(steady_exchanges(step, pair))
            pair.optimizer.close()
    return counts


@TRANSPORTS
@pytest.mark.parametrize("name", LOOPS)
def test_exchanges_do_not_grow_with_the_blocks(pool2, name, transport):
    for few, many in pool2.run(_counts, name, transport):
        assert few == many < 20


def _gathers(transport):
    with no_lone_reads():
        pair = stage_3(model=Net(8), options={"transport": transport})
        for _ in range(4):
            bare_step(pair)
        with (
            mock.patch.object(Gatherer, "join", side_effect=AssertionError("a wasted gather")),
            mock.patch.object(
                Gatherer, "start", autospec=True, side_effect=Gatherer.start
            ) as start,
        ):
            bare_step(pair)
    pair.check()
    return start.call_count, sum(call.kwargs["is_prefetch"] for call in start.call_args_list)


@TRANSPORTS
def test_a_steady_step_wastes_no_gather_and_prefetches_all_but_the_first(pool2, transport):
    for gathers, prefetches in pool2.run(_gathers, transport):
        assert gathers <= 2 * 9
        assert prefetches == (0 if transport == "auto" else gathers - 1)


def _beside_stage_3():
    with no_lone_reads():
        pair = Pair(model=Net(8))
        alone = steady_exchanges(bare_step, pair)
        frozen = shardwise.shard_parameters(Net().requires_grad_(False))
        frozen(batch(0, 0))
        return alone, steady_exchanges(bare_step, pair)


def test_a_stage_2_optimizer_does_not_pay_for_a_stage_3_model():
    with Pool(2) as pool:  # where no earlier test's model awaits the collector on one rank
        for alone, beside in pool.run(_beside_stage_3):
            assert alone == beside


def _random_passes(seed, transport):
    """Runs of equal steps, so that plans are made; then another, so that they are left."""

    def layers(step, rank):
        generator = random.Random(f"{seed} {step // 4} {rank if step // 4 % 2 else 0}")
        chosen = generator.sample(range(6), generator.randrange(7))
        return sorted(chosen) if generator.random() < 0.7 else chosen + chosen[:1]

    with no_lone_reads():
        options = {"transport": transport, "bucket_cap_mb": None}
        pair = stage_3(model=Net(6), loss=loss_with(layers=layers), options=options)
        for step in range(22):
            (accumulate if step % 7 == 6 else bare_step)(pair)
        pair.check()


@TRANSPORTS
@pytest.mark.parametrize("seed", range(3))
def test_ranks_may_leave_the_plan_at_any_step(pool3, seed, transport):
    pool3.run(_random_passes, seed, transport)


def _random_delays(seed, transport):
    """With timeouts so short that ranks keep giving up on plans, gathers and buckets."""
    delays = random.Random(f"{seed} {this_rank()}")

    def dawdle(*_):
        time.sleep(delays.choice([0] * 12 + [0.01]))

    def call(block, x):
        if is_sharded(block.up.weight):
            dawdle(), x.register_hook(dawdle)
        return block(x)

    def layers(step, rank):
        return [n for n in range(4) if random.Random(f"{seed} {step} {rank} {n}").random() < 0.9]

    with graces(0.005):
        options = {"transport": transport, "bucket_cap_mb": None}
        pair = stage_3(
            loss=loss_with(layers=layers, call=lambda *_: call), options=options, lr=0.01
        )
        for step in range(16):
            dawdle()
            (accumulate if step % 5 == 4 else bare_step)(pair)
            if step % 3 == this_rank():
                assert_close(pair.model(batch(0, 0)), pair.reference(batch(0, 0)))
        pair.check()
    dist.barrier()


@TRANSPORTS
def test_late_ranks_change_no_result(pool3, transport):
    pool3.run(_random_delays, 0, transport)


def _missed_in_backward():
    """Forward keeps to its plan, but backward reads a weight that it never did before."""

    def loss(model, step, rank):
        def call(block, x):
            if (step, rank, block) == (5, 1, model.blocks[3]):
                x.register_hook(lambda grad: grad + 0 * model.blocks[0].up.weight.sum())
            return block(x)

        return model(batch(step, rank), call=call).square().mean()

    with (
        graces(100),
        mock.patch.object(reduce_scatter, "_MOST_HELD_BYTES", 0),
        mock.patch.object(
            Gatherer, "_read_remotely", autospec=True, side_effect=Gatherer._read_remotely
        ) as read,
    ):
        pair = stage_3(loss=loss)
        for _ in range(7):
            bare_step(pair)
        reads = read.call_count
    pair.check()
    return reads


def test_a_gather_that_a_backward_plan_lacks_is_read_remotely_to_keep_memory_bounded(pool2):
    assert pool2.run(_missed_in_backward) == [0, 1]


def _generate():
    model, plain = shardwise.shard_parameters(Net(8)), Net(8)
    counts = []
    with no_lone_reads(), torch.no_grad():
        for token in range(6 + 3 * this_rank()):
            x = batch(token, this_rank())
            counts.append(exchanges(lambda x=x: assert_close(model(x), plain(x))))
        shardwise.sync_buffers(torch.nn.BatchNorm1d(2))  # where the others serve the longest
    return min(counts)


def test_generating_to_different_lengths_takes_one_agreement_a_token(pool3):
    assert pool3.run(_generate) == [2] * 3


def _own_collective():
    def call(step, rank):
        def run(block, x):
            is_skipped = step > 4 and rank == 1
            x = x if is_skipped else block(x)
            if is_sharded(block.up.weight):
                dist.barrier()
            return x

        return run

    with graces(0.05):
        pair = stage_3(model=Net(2), loss=loss_with(call=call))
        for _ in range(6):
            bare_step(pair)
    pair.check()


def test_a_rank_that_skips_blocks_owes_nothing_in_the_models_own_collective(pool2):
    pool2.run(_own_collective)


def _raises():
    def fail(block, x):
        raise ValueError("a bad batch")

    with no_lone_reads():
        pair = stage_3()
        for _ in range(4):
            bare_step(pair)
        if this_rank():
            with pytest.raises(ValueError, match="a bad batch"):
                pair.model(batch(0, 0), call=fail)
        else:
            assert_close(pair.model(batch(0, 0)), pair.reference(batch(0, 0)))
        dist.barrier()
        pair.train(2)


def test_a_pass_that_raises_still_serves_the_others(pool2):
    pool2.run(_raises)


def _closed_on_one_rank():
    model, plain, x = shardwise.shard_parameters(Net()), Net(), batch(0, 0)
    with graces(0.05), torch.no_grad():
        for _ in range(4):
            model(x)
        if this_rank():
            shardwise.integration.unshard_parameters(model.blocks[1])
        dist.barrier()
        for _ in range(4):
            assert_close(model(x), plain(x))
    dist.barrier()


def test_a_plan_ends_when_one_rank_unshards_a_block(pool2):
    pool2.run(_closed_on_one_rank)


USED_AFTER_THE_END = """
import torch, torch.distributed as dist
from tests.large_models.support import stage_3
from tests.support.reference import assert_close, batch
dist.init_process_group("gloo")
pair = stage_3(options={"transport": "native"}).train(4)
dist.destroy_process_group()
assert_close(pair.model(batch(0, 0)), pair.reference(batch(0, 0)))
assert_close(pair.model.state_dict(), pair.reference.state_dict())
print("evaluated")
"""


def test_a_model_with_a_plan_still_runs_once_the_process_group_has_ended(tmp_path):
    (script := tmp_path / "script.py").write_text(USED_AFTER_THE_END)
    assert launch.fresh_ranks(script, timeout=120).stdout.count("evaluated") == 2


def merged(kind, *records):
    steps = (tuple(Step(0, kind, number) for number in record) for record in records)
    result = reduce(plan.merge, (plan._Merged(each, len(each)) for each in steps)).steps
    return result and [step.number for step in result]


def test_records_merge_into_their_union_in_the_order_of_the_blocks():
    assert merged(FORWARD, [0, 3, 9], [0, 1, 9], [0, 2, 3, 9]) == [0, 1, 2, 3, 9]
    assert merged(BACKWARD, [9, 1, 0], [9, 3, 0]) == [9, 3, 1, 0]


def test_passes_in_ever_new_orders_get_no_plan():
    orders = (random.Random(seed).sample(range(20), 20) for seed in range(8))
    assert merged(FORWARD, *orders) is None
