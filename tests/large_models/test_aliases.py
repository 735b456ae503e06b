"""Other names for a sharded weight's memory behave as in plain PyTorch, or raise."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

import shardwise
from shardwise._stage3 import store, weight
from shardwise._stage3.gather import Gatherer
from tests.core.pair import Pair
from tests.large_models.support import Block, Net, no_lone_reads, stage_3, whole_weights
from tests.support.reference import assert_close, batch, this_rank


def flat_vector(model):
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.parameters())
    return [flat]


ALIASES = {
    "detach": lambda model: [param.detach() for param in model.parameters()],
    "data": lambda model: [param.data for param in model.parameters()],
    "rows": lambda model: [param.data[1:].t() for param in model.parameters()],
    "state dict": lambda model: list(model.state_dict().values()),
    "views of a state dict": lambda model: [v.view(-1) for v in model.state_dict().values()],
    "numpy": lambda model: [param.detach().numpy() for param in model.parameters()],
    "parameters": lambda model: [nn.Parameter(p.data, False) for p in model.parameters()],
    "flat vector": flat_vector,
}


def with_aliases(how, is_before, depth=4):
    """A pair, and each side's aliases."""
    model = Net(depth)
    early = ALIASES[how](model) if is_before else None
    with mock.patch.object(copy, "deepcopy", return_value=Net(depth)):
        pair = stage_3(model=model, momentum=0.9, lr=0.02)
    return pair, early or ALIASES[how](model), ALIASES[how](pair.reference)


def values(aliases):
    return [torch.as_tensor(each).clone() for each in aliases]


def train_unread(pair, steps):
    """`pair.train` also reads every weight."""
    for _ in range(steps):
        pair.backward()
        pair.step()
        pair.zero_grad()


def _follow(how, is_before):
    with no_lone_reads():
        pair, ours, theirs = with_aliases(how, is_before, depth=3)
        for steps in (1, 2):
            pair.train(steps)
            assert_close(values(ours), values(theirs))
        for each in (*ours, *theirs):
            each *= 0.5
        pair.train(1)
        for model, _ in pair.sides:
            model.head.weight.data.add_(1)
            model.first.load_state_dict(Net(seed=3).first.state_dict())
        assert_close(values(ours), values(theirs))
        pair.train(1)
        del ours, each
        pair.train(1).model(batch(0, 0))
        assert whole_weights(pair.model) == []


@pytest.mark.parametrize("is_before", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("how", ALIASES)
def test_an_alias_shows_each_step_and_its_writes_count(pool3, how, is_before):
    pool3.run(_follow, how, is_before)


def _in_scope(how, is_before):
    def cost(pair):
        train_unread(pair, 2)
        launch = mock.patch.object(
            Gatherer, "all_gather", autospec=True, side_effect=Gatherer.all_gather
        )
        with (
            launch as gathers,
            mock.patch.object(weight, "digest", side_effect=AssertionError),
            mock.patch.object(store, "tensors_on", side_effect=AssertionError),
        ):
            train_unread(pair, 1)
        pair.model(batch(0, 0))
        assert whole_weights(pair.model) == []
        return gathers.call_count

    with no_lone_reads():
        pair, ours, _ = with_aliases(how, is_before)
        assert cost(pair) == cost(stage_3(momentum=0.9))
        with torch._C.DisableTorchFunctionSubclass():
            assert all(each.untyped_storage().nbytes() <= 4 for each in ours if each.dim() > 1)


@pytest.mark.parametrize(
    ("how", "is_before"), [("state dict", False), ("state dict", True), ("data", True)]
)
def test_an_alias_that_is_merely_in_scope_costs_nothing(pool2, how, is_before):
    pool2.run(_in_scope, how, is_before)


def _assigned_from_a_file(file):
    torch.save(Net().state_dict(), file := f"{file}-{this_rank()}")
    saved, model = torch.load(file, mmap=True), Net(seed=1)
    model.load_state_dict(saved, assign=True)
    pair = stage_3(model=model).train()
    pair.model(batch(0, 0))
    assert whole_weights(model) == []
    assert_close(saved, pair.reference.state_dict())


def test_a_mapped_file_that_is_still_in_scope_keeps_nothing_whole(pool2, tmp_path):
    pool2.run(_assigned_from_a_file, tmp_path / "weights")


def _tied_swapped_and_closed():
    model = Net()
    model.blocks[1].up.weight = model.blocks[0].up.weight
    pair = stage_3(model=model)
    kept = [each.state_dict() for each, _ in pair.sides]
    pair.train(1)
    assert kept[0]["blocks.1.up.weight"].data_ptr() == kept[0]["blocks.0.up.weight"].data_ptr()
    pair.train(1)
    for each, _ in pair.sides:
        each.first.weight.data = each.first.weight.data * 2
        own, each.head.weight.data = each.head.weight.data, torch.zeros(3, 7)
        each.head.weight.data = own
    del own
    pair.train(1)
    assert_close(*kept)
    pair.optimizer.close()
    for each, _ in pair.sides:
        each.blocks[2].up.weight.data.add_(1)
    assert_close(*kept)


def test_a_state_dict_through_ties_new_data_and_close(pool2):
    pool2.run(_tied_swapped_and_closed)


def _tied_through_data():
    pair = stage_3().train(1)
    pair.model.blocks[1].up.weight.data = pair.model.blocks[0].up.weight.data
    with pytest.raises(RuntimeError, match=r"overlap in memory.*one Parameter in both places"):
        pair.train(1)


def test_weights_that_are_tied_through_data_are_refused(pool2):
    pool2.run(_tied_through_data)


def _on_one_rank():
    pair = stage_3()
    kept = [model.state_dict() for model, _ in pair.sides] if this_rank() == 0 else None
    for _ in range(2):
        pair.train(1)
        if kept:
            assert_close(*kept)


def test_one_rank_keeps_a_state_dict(pool2):
    pool2.run(_on_one_rank)


class Keeps(Block):
    def forward(self, x):
        self.kept = self.up.weight.detach()[1:]
        return super().forward(x)


def _kept_from_forward(when):
    pair = stage_3(model=Net(block=Keeps))

    def write():
        for model, _ in pair.sides:
            model.blocks[1].kept.mul_(0.5)

    with no_lone_reads():
        for _ in range(3):
            pair.zero_grad()
            pair.backward()
            if when == "before the step":
                write()
            pair.step()
            if when == "after the step":
                write()
        pair.check()
        for model, _ in pair.sides:
            model.blocks[2].up.weight.data.add_(1)
        assert_close(*([block.kept for block in model.blocks] for model, _ in pair.sides))


@pytest.mark.parametrize("when", ["before the step", "after the step"])
def test_a_write_through_a_view_that_was_kept_from_forward(pool3, when):
    pool3.run(_kept_from_forward, when)


class WritesLater(Keeps):
    how = None

    def forward(self, x):
        if self.how == "data":
            self.up.weight[-1].data.zero_()
        elif self.how == "numpy":
            self.up.weight.detach().numpy()[0, 0] += 1
        return super().forward(x)


def _begins_to_write(how, options):
    pair = stage_3(model=Net(block=WritesLater), options=options)
    train_unread(pair, 2)
    pair.model.blocks[2].how = how
    pair.backward()
    if how == "kept":
        pair.model.blocks[2].kept.data.mul_(2)
    with pytest.raises(RuntimeError, match=r"blocks\.2\..*that write is lost.*weight\.data\[0\]"):
        pair.optimizer.step()


@pytest.mark.parametrize("options", [{}, {"offload_parameters": True}])
@pytest.mark.parametrize("how", ["data", "numpy", "kept"])
def test_a_write_that_torch_does_not_count_raises_on_every_rank(pool3, how, options):
    pool3.run(_begins_to_write, how, options)


def test_such_a_write_raises_in_a_model_with_no_optimizer():
    model = shardwise.shard_parameters(Net(block=WritesLater), offload_parameters=True)
    model(batch(0, 0))
    model.blocks[0].how = "data"
    model(batch(0, 0))
    with pytest.raises(RuntimeError, match="that write is lost"):
        model(batch(0, 0))


def _after_stage_2():
    earlier = Pair(model=Net()).train(1)
    pair = stage_3(model=earlier.model).train()
    pair.model(batch(0, 0))
    assert whole_weights(pair.model) == []


def test_an_earlier_optimizers_views_keep_nothing_whole(pool2):
    pool2.run(_after_stage_2)
