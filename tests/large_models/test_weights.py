"""A sharded model as scripts handle it: read, written, copied, built and given back."""

import copy
import io
import os
import warnings
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import shardwise
from shardwise._stage3 import store
from shardwise._stage3.weight import Weight
from shardwise.integration import is_sharded, unshard_parameters
from tests.large_models.support import (
    Block,
    Net,
    no_lone_reads,
    small_stage_3,
    stage_3,
    whole_weights,
)
from tests.support import launch
from tests.support.graces import graces
from tests.support.reference import assert_close, assert_matches, batch, square_loss, this_rank

READS = [
    "p + 1",
    "p.T @ p",
    "p.data.clone()",
    "p.detach().numpy().copy()",
    "p.tolist()",
    "list(p)[2]",
    "torch.stack([p, p])",
    "torch.nn.utils.parameters_to_vector(model.parameters())",
    "torch._foreach_norm(list(model.parameters()))",
    "torch.ones(7).to(p)",
    "p.double()",
    "p.contiguous() + 0",
    "torch.zeros_like(p)",
    "p.new_tensor(p)",
    "torch.from_dlpack(p.detach()).clone()",
    "torch.ops.aten.neg(p)",
    "copy.deepcopy(p)",
    "copy.copy(p)",
    "reloaded(p)",
    "type(p)(p.data + 1)",
    "len(repr(p))",
    "torch.func.functional_call(model, dict(model.named_parameters()), torch.ones(7))",
    "torch.func.grad(lambda w: torch.func.functional_call(model, w, torch.ones(7)).sum())"
    "({name: q.detach() for name, q in model.named_parameters()})",
    "torch.vmap(model)(torch.ones(2, 7))",
    "model.blocks[1].up(torch.ones(7))",
    "model.forward(torch.ones(7))",
]


def reloaded(value):
    torch.save(value, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


def _run(code, model):
    names = {**globals(), "np": np, "model": model, "p": model.blocks[1].up.weight}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        exec(code, names)
    return names.get("seen")


def _read(code, reader):
    pair = small_stage_3().train(1)
    pair.model(batch(0, 0))
    with no_lone_reads() if reader is None else graces(0.05):
        if reader in (None, this_rank()):
            assert_close(*(_run(f"seen = {code}", model) for model, _ in pair.sides))
        dist.barrier()
    pair.train(1)


@pytest.mark.parametrize("reader", [None, 1], ids=["together", "alone"])
@pytest.mark.parametrize("code", READS)
def test_reads(pool3, code, reader):
    pool3.run(_read, code, reader)


UNSEEN = [
    "torch.tensor(p)",
    "torch.as_tensor(p, dtype=torch.float64)",
    "torch.asarray(p, copy=True)",
    "torch.jit.trace(torch.neg, torch.ones(11, 7))(p)",
    "other = torch.ones(11, 7); other.data = p; other + 1",
    "torch.ones(2).set_(p)",
    "p.as_subclass(torch.Tensor).sum()",
    "def keeps(block, x):\n"
    "    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):\n"
    "        return x * model.first.weight\n"
    "model(torch.ones(7), call=keeps).sum().backward()",
]


@pytest.mark.parametrize("code", UNSEEN)
def test_what_gets_past_dispatch_raises_and_reads_no_placeholder(code):
    model = shardwise.shard_parameters(Net(), offload_parameters=True)
    with pytest.raises(RuntimeError, match="full_parameters"):
        _run(code, model)
    with shardwise.full_parameters(model):
        _run(code, model)
    assert torch._neg_view(torch.ones(2)).clone().tolist() == [-1, -1]


TRANSFORMS = [
    "torch.jit.trace(model, torch.ones(7))(torch.zeros(7))",
    "torch.func.grad(lambda x: model(x).sum())(torch.ones(7))",
    "torch.func.jvp(lambda x: p @ x, (torch.ones(7),), (torch.ones(7),))",
]


@pytest.mark.parametrize("code", TRANSFORMS)
def test_a_transform_that_cannot_gather_names_a_fix_that_works(code):
    model = shardwise.shard_parameters(Net(), offload_parameters=True)
    with pytest.raises(RuntimeError, match="deepcopy"):
        _run(code, model)
    assert_close(*(_run(f"seen = {code}", each) for each in (copy.deepcopy(model), Net())))
    assert_close(model(torch.ones(7)), Net()(torch.ones(7)))


WRITES = [
    "with torch.no_grad(): p.mul_(0.5).add_(0.1)",
    "with torch.no_grad(): p[3] = 0",
    "with torch.no_grad(): p[2:5].t()[1].zero_()",
    "with torch.no_grad(): torch._foreach_mul_(list(model.parameters()), 0.9)",
    "with torch.no_grad(): torch.neg(p, out=p)",
    "with torch.no_grad(): p.set_(p * 2)",
    "with torch.no_grad(): p.set_(model.blocks[2].up.weight); p.data = p.data.clone()",
    "with torch.inference_mode(): p.copy_(p.flip(0))",
    "with torch.no_grad(): model.first.weight.t_()",
    "with torch.no_grad(): dist.all_reduce(p) if is_sharded(p) else p.mul_(3)",
    "dist.all_reduce(p.data) if is_sharded(p) else p.data.mul_(3)",
    "p.data.clamp_(-0.1, 0.1)",
    "p.data[:, 0] = 1",
    "p.data -= 0.1",
    "p.data = p.data * 2",
    "p.data = torch.full((7, 11), 0.1).t()",
    "p[0].data.zero_()",
    "p.detach().numpy()[4] = 0.5",
    "torch.manual_seed(3); nn.init.xavier_uniform_(p)",
    "torch.manual_seed(3); model.apply(lambda m: type(m) is nn.Linear and m.reset_parameters())",
    "model.load_state_dict(Net(depth=3, seed=5).state_dict())",
    "model.state_dict()['blocks.1.up.weight'].mul_(2)",
    "seen = model.state_dict(); seen['head.weight'].data[0] = 1",
    "for q in model.state_dict().values(): q.copy_(q * 0.5)",
    "v = nn.utils.parameters_to_vector(model.parameters()).detach() / 2\n"
    "nn.utils.vector_to_parameters(v, model.parameters()); model.head.bias.data = v[-3:].clone()",
    "with shardwise.full_parameters(model): p.data.mul_(2)",
    "with shardwise.full_parameters([p], source=2), torch.no_grad(): p.add_(0.25)",
    "model.double().float()",
]


def _write(code):
    pair = small_stage_3(torch.optim.AdamW).train(1)
    with no_lone_reads():
        held = [_run(code, model) for model, _ in pair.sides]
        pair.train(2)
        del held
        pair.model(batch(0, 0))
        assert whole_weights(pair.model) == []


@pytest.mark.parametrize("code", WRITES)
def test_writes(pool3, code):
    pool3.run(_write, code)


def _load_in_little_memory():
    model, other, most = shardwise.shard_parameters(Net()), Net(seed=1), []
    for module in model.modules():
        module.register_load_state_dict_post_hook(lambda *_: most.append(len(whole_weights(model))))
        module.register_state_dict_post_hook(lambda *_: most.append(len(whole_weights(model))))
    with no_lone_reads():
        model.load_state_dict(other.state_dict())
        assert_close(model.state_dict(), other.state_dict())
    assert max(most) == 1


def test_state_dicts_take_a_weight_at_a_time(pool3):
    pool3.run(_load_in_little_memory)


def _views_follow():
    pair = stage_3()
    views = [model.blocks[0].up.weight.data[2:] for model, _ in pair.sides] if this_rank() else []
    pair.train(2)
    if views:
        assert_close(*views)


def test_a_view_that_the_script_keeps_follows_the_steps(pool3):
    pool3.run(_views_follow)


def _averages():
    pair = stage_3()
    copies = [copy.deepcopy(model).requires_grad_(False) for model, _ in pair.sides]
    stock = [AveragedModel(m, multi_avg_fn=get_ema_multi_avg_fn(0.5)) for m, _ in pair.sides]
    teacher = shardwise.shard_parameters(copy.deepcopy(copies[0]))
    assert {type(param) for param in copies[0].parameters()} == {nn.Parameter}
    for _ in range(3):
        pair.train(1)
        for ema, averaged, (model, _) in zip(copies, stock, pair.sides, strict=True):
            averaged.update_parameters(model)
            for ours, theirs in zip(
                ema.state_dict().values(), model.state_dict().values(), strict=True
            ):
                ours.lerp_(theirs, 0.1)
        for ours, theirs in zip(teacher.parameters(), pair.model.parameters(), strict=True):
            ours.data.lerp_(theirs.data, 0.1)
    x = batch(0, 0)
    for ours, theirs in (
        copies,
        stock,
        (teacher, copies[1]),
        (reloaded(pair.model), pair.reference),
    ):
        assert_close(ours(x), theirs(x))
    assert whole_weights(teacher) == []


def test_averages_and_copies(pool3):
    pool3.run(_averages)


def _lone_evaluation(transport):
    pair, x = stage_3(options={"transport": transport}), batch(9, 0)
    with graces(0.05):
        for reader in (0, 2, 0):
            pair.train(1)
            dist.barrier()
            if this_rank() == reader:
                with torch.inference_mode():
                    assert_close(pair.model(x), pair.reference(x))
                own = pair.model.state_dict()
                assert_close(own, pair.reference.state_dict())
                own = copy.deepcopy(own)
                pair.model.load_state_dict(Net(seed=3).state_dict())  # an average, say
                assert_close(pair.model(x), Net(seed=3)(x))
                pair.model.load_state_dict(own)
            dist.barrier()
        pair.train(1)


@pytest.mark.parametrize("transport", ["auto", "point_to_point"])
def test_one_rank_evaluates_alone_and_tries_other_weights(pool3, transport):
    pool3.run(_lone_evaluation, transport)


ENDS_ALONE = """
import torch, torch.distributed as dist, shardwise
from tests.large_models.support import Net
dist.init_process_group("gloo")
model = shardwise.shard_parameters(Net(), transport="point_to_point")
if dist.get_rank() < 2:
    torch.testing.assert_close(model.state_dict(), Net().state_dict())
    print("saved")
dist.destroy_process_group()
"""


def test_ranks_end_while_a_vote_that_some_left_is_open(tmp_path):
    (script := tmp_path / "script.py").write_text(ENDS_ALONE)
    assert launch.fresh_ranks(script, ranks=3, timeout=120).stdout.count("saved") == 2


def _lone_write():
    pair = stage_3().train(1)
    with graces(0.05):
        if this_rank() == 1:
            pair.model.head.weight.data.zero_()
        pair.backward()
        with pytest.raises(RuntimeError, match=r"Rank 1 has written to head\.weight, but rank 0"):
            pair.optimizer.step()
        with shardwise.full_parameters(pair.model, source=1):
            pass
        pair.optimizer.zero_grad(), pair.plain.zero_grad()
        pair.reference.head.weight.data.zero_()
        pair.train()


def test_a_write_on_one_rank_is_refused_at_the_step(pool3):
    pool3.run(_lone_write)


def _source_rank():
    pair, other = stage_3().train(1), Net(seed=4)
    with shardwise.full_parameters(pair.model, source=1):
        assert len(whole_weights(pair.model)) == 10
        if this_rank() == 1:
            pair.model.load_state_dict(other.state_dict())
    pair.reference.load_state_dict(other.state_dict())
    pair.train()
    with (
        pytest.raises(ValueError, match="one of the 3 ranks"),
        shardwise.full_parameters(pair.model, source=3),
    ):
        pass
    with shardwise.full_parameters(pair.model):
        pair.train(2)


def test_full_parameters(pool3):
    pool3.run(_source_rank)


def _close():
    pair = stage_3().train()
    with graces(0.05):
        pair.optimizer.close()
    assert {type(param) for param in pair.model.parameters()} == {nn.Parameter}
    kinds = ("forward_pre", "forward", "state_dict_pre", "state_dict")
    assert not any(getattr(m, f"_{kind}_hooks") for m in pair.model.modules() for kind in kinds)
    with mock.patch.object(store.WeightStore, "gather", side_effect=AssertionError):
        pair.check()
        for model, _ in pair.sides:
            model.zero_grad()
            square_loss(model, 0, 0).backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
        pair.check()


def test_close_gives_back_an_ordinary_model(pool3):
    pool3.run(_close)


def _deep():
    layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0, batch_first=True)
    model = nn.Sequential(Net(seed=None), nn.Linear(3, 8), nn.TransformerEncoder(layer, 3))
    for param in model[0].blocks[1].parameters():
        param.data.normal_(std=0.1)
    return model


def _built_sharded():
    torch.manual_seed(0)
    reference, made, most = _deep(), [], []

    def watch(module, name, param):
        made.append(param)
        listed = mock.Mock(named_parameters=lambda: enumerate(made))
        most.append(len(whole_weights(listed)))

    torch.manual_seed(this_rank())
    watching = nn.modules.module.register_module_parameter_registration_hook
    with no_lone_reads(), shardwise.init_sharded(), watching(watch):
        model = _deep()
    assert max(most) <= 3 and whole_weights(model) == []
    assert "HF_DEACTIVATE_ASYNC_LOAD" not in os.environ
    assert_matches(model, reference)
    with pytest.raises(ValueError, match="pass module=model"):
        shardwise.ShardedOptimizer(model.parameters(), torch.optim.SGD)
    model.double(), reference.double()
    assert len(whole_weights(model)) <= 1
    stage_3(model=model).train()


def test_init_sharded(pool3):
    pool3.run(_built_sharded)


def _loaded_by_rank_0():
    """As transformers loads a model for DeepSpeed."""
    saved = Net(seed=1)
    for param in saved.parameters():
        param.data.normal_()
    with no_lone_reads():
        with shardwise.init_sharded():
            model = Net()
        with mock.patch.object(store.WeightStore, "gather", side_effect=AssertionError("gathered")):
            outline = {name: (v.shape, v.dtype) for name, v in model.state_dict().items()}
        assert outline == {name: (v.shape, v.dtype) for name, v in saved.state_dict().items()}
        params = list(model.parameters())
        with shardwise.full_parameters(params[this_rank() :] + params[: this_rank()], source=0):
            if this_rank() == 0:
                model.load_state_dict(saved.state_dict())
    assert_matches(model, saved)


def test_rank_0_loads_a_new_model_and_ranks_list_its_parameters_in_any_order(pool3):
    pool3.run(_loaded_by_rank_0)


def _state_dict_of_a_new_model():
    with shardwise.init_sharded():
        model = Net()
    plain = Net()
    for use in (reloaded, copy.deepcopy, lambda state: {k: v.numpy() for k, v in state.items()}):
        assert_close(use(model.state_dict()), use(plain.state_dict()))
    for assign in (False, True):
        other = Net(seed=1)
        other.load_state_dict(model.state_dict(), assign=assign)
        assert_matches(other, plain)
    for each in (model, plain):
        state = each.state_dict()
        state["first.weight"].mul_(2)
        state["head.weight"].data.add_(1)
    assert_matches(shardwise.shard_parameters(model), plain)


def test_the_state_dict_of_a_new_model_gathers_what_is_used(pool2):
    pool2.run(_state_dict_of_a_new_model)


def _weight_norm(is_gathered):
    def build():
        model = Net()
        with shardwise.full_parameters(model.first if is_gathered else [], source=0):
            nn.utils.parametrizations.weight_norm(model.first)
        model.head.weight = nn.Parameter(model.head.weight)
        return model

    with shardwise.init_sharded():
        model = build()
    assert whole_weights(shardwise.shard_parameters(model)) == []
    assert_matches(model, build())
    stage_3(model=model).train()


def _filled_in_a_ranks_own_order(is_meta):
    def build():
        with torch.device("meta" if is_meta else "cpu"):
            model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
        # Ranks that differ in the shapes too get another error, and sooner.
        named = (each for each in model.named_parameters() if is_meta or each[1].dim() == 2)
        places = list(enumerate(named))
        for value, (name, param) in places[:: -1 if torch.distributed.get_rank() else 1]:
            new = nn.Parameter(torch.arange(param.numel()).view(param.shape) + 100.0 * value)
            setattr(model[int(name[0])], name[2:], new)
        return model

    with shardwise.init_sharded():
        model = build()
    if is_meta:
        assert_matches(shardwise.shard_parameters(model), build())
    else:
        with pytest.raises(ValueError, match="in one order, so sort any set"):
            shardwise.shard_parameters(model)


@pytest.mark.parametrize("is_meta", [True, False])
def test_parameters_that_ranks_make_in_different_orders_are_never_mixed_up(pool2, is_meta):
    pool2.run(_filled_in_a_ranks_own_order, is_meta)


@pytest.mark.parametrize("is_gathered", [True, False])
def test_a_constructor_makes_new_parameters_from_a_sharded_one(pool2, is_gathered):
    pool2.run(_weight_norm, is_gathered)


def _replaced_weights():
    with shardwise.init_sharded():
        model = Net()
    kept = model.blocks[2].up.weight if this_rank() == 0 else None
    for block in model.blocks[1:3]:
        block.up.weight = model.blocks[0].up.weight
    shardwise.shard_parameters(model)
    held = len(store.store_of(model.head.weight).weights)
    assert held == sum(map(is_sharded, model.parameters())) + 1
    if kept is not None:
        assert_close(kept.detach(), Net().blocks[2].up.weight.detach())
    dist.barrier()


def test_a_replaced_weight_is_freed_unless_a_rank_still_has_it(pool2):
    pool2.run(_replaced_weights)


def _on_meta(folder, how):
    pair = stage_3(torch.optim.AdamW).train(2)
    shardwise.save_checkpoint(folder, model=pair.model, optimizer=pair.optimizer)
    with torch.device("meta"):
        model = Net()
    params = list(model.parameters())
    optimizer = shardwise.ShardedOptimizer(
        params, torch.optim.AdamW, lr=0.01, stage=3, module=model
    )
    assert list(map(id, params)) == list(map(id, model.parameters()))
    with pytest.raises(RuntimeError, match=r"first\.weight was made on the meta device"):
        model(batch(0, 0))
    if how == "checkpoint":
        with mock.patch.object(store.WeightStore, "gather", side_effect=AssertionError):
            shardwise.load_checkpoint(folder, model=model, optimizer=optimizer)
    else:
        model.load_state_dict(pair.reference.state_dict())
        optimizer.load_state_dict(pair.plain.state_dict())
    pair.model = pair.wrapped = model
    pair.optimizer = optimizer
    pair.train().check_state()


@pytest.mark.parametrize("how", ["checkpoint", "state_dict"])
def test_a_model_on_the_meta_device(pool3, tmp_path, how):
    pool3.run(_on_meta, tmp_path / "run", how)


def _unfilled_buffer():
    with torch.device("meta"):
        model = Net()
        model.register_buffer("table", torch.arange(3), persistent=False)
    shardwise.shard_parameters(model).load_state_dict(Net().state_dict())
    with pytest.raises(RuntimeError, match="table was made on the meta device"):
        model(batch(0, 0))
    model.table.copy_(torch.arange(3))
    assert_close(model(batch(0, 0)), Net()(batch(0, 0)))


def test_a_buffer_that_no_checkpoint_fills_is_named(pool2):
    pool2.run(_unfilled_buffer)


def _taken_over():
    reference = Net()
    model = shardwise.shard_parameters(Net(seed=this_rank()))
    plain = torch.optim.SGD(model.parameters(), 0.1)
    assert_matches(model, reference)
    square_loss(model, 0, 0).backward()
    with pytest.raises(RuntimeError, match="shard_optimizer"):
        plain.step()
    model.zero_grad()
    with pytest.raises(ValueError, match="Pass stage=3"):
        shardwise.ShardedOptimizer(model.parameters(), torch.optim.SGD, stage=2)
    first = stage_3(torch.optim.Adafactor, model=model, options={"stage": "auto", "module": None})
    assert first.train().optimizer.stage == 3
    with pytest.raises(RuntimeError, match="Close it first"):
        unshard_parameters(model)
    with pytest.raises(ValueError, match="close any optimizer"):
        shardwise.shard_parameters(model, shard_group_size=1)
    model.zero_grad()
    stage_3(model=model, options={"offload_parameters": True}).train()
    assert is_sharded(model.head.weight)
    unshard_parameters(model)  # that optimizer has been dropped
    assert not is_sharded(model.head.weight)


def test_an_optimizer_takes_over_sharded_parameters(pool3):
    pool3.run(_taken_over)


def _converted_under_an_optimizer():
    pair = stage_3().train(1)
    pair.model.double()
    assert_close(list(pair.model.parameters()), [p.double() for p in pair.reference.parameters()])
    with pytest.raises(RuntimeError, match="Convert the model first"):
        pair.optimizer.step()
    pair.optimizer.close()


def test_a_conversion_under_an_optimizer_is_refused_at_the_step(pool2):
    pool2.run(_converted_under_an_optimizer)


def _different_models():
    with pytest.raises(ValueError, match="different models"):
        shardwise.shard_parameters(Net(block=partial(Block, 7 + this_rank())))
    with (
        pytest.raises(RuntimeError, match="a sharded weight differently"),
        shardwise.init_sharded(),
    ):
        nn.Linear(3, 4 + this_rank())


def test_ranks_that_build_different_models(pool2):
    pool2.run(_different_models)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stage": 3}, "pass module=model"),
        ({"stage": 3, "module": nn.Linear(1, 1)}, "none of the optimizer's parameters"),
        ({"stage": 3, "module": "model"}, "must be a torch.nn.Module"),
        ({"offload_parameters": True}, "needs stage=3"),
        ({"offload_optimizer": "NVMe"}, "NVMe is not supported"),
        ({"offload_optimizer": "cpu"}, "True or False"),
        ({"shard_group_size": 2}, "does not divide the 1 ranks"),
        ({"shard_group_size": 0}, "positive whole number"),
        ({"stage": 3, "gather_dtype": torch.bfloat16}, "does not work at stage 3"),
        ({"shard_group_size": 1, "sharding_scheme": [{}]}, "use shard_group_size alone"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        shardwise.ShardedOptimizer(Net().parameters(), torch.optim.SGD, **options)


def test_one_rank_shards_nothing():
    with shardwise.init_sharded():
        model = Net()
    assert not any(map(is_sharded, stage_3(model=model).train().model.parameters()))
    with pytest.raises(TypeError, match="Did you mean 'offload_parameters'"):
        shardwise.shard_parameters(model, offload_params=True)


def _each_ranks_own_weights():
    pair, x = stage_3().train(1), batch(0, 0)
    own = Net(seed=5 + this_rank())
    pair.zero_grad()
    pair.model.load_state_dict(own.state_dict())
    with torch.no_grad():
        assert_close(pair.model(x), own(x))
    with pytest.warns(UserWarning, match="different values to .*rank 0's"):
        pair.optimizer.step()
    assert_close(pair.model.head.weight + 0, Net(seed=5).head.weight)


def test_different_writes_are_not_taken_for_the_same(pool):
    pool.run(_each_ranks_own_weights)


def _weights_looked_at(depth, alone):
    model = shardwise.shard_parameters(Net(depth))
    with (
        graces(0) if alone else graces(100),
        mock.patch.object(
            Weight, "free_unused", autospec=True, side_effect=Weight.free_unused
        ) as looked,
    ):
        if this_rank() == 0 or not alone:
            kept = model.state_dict()
            model.load_state_dict(Net(depth, seed=1).state_dict())
    dist.barrier()
    if this_rank() == 0:
        assert_close(kept, Net(depth, seed=1).state_dict())
    dist.barrier()
    return looked.call_count


@pytest.mark.parametrize("alone", [False, True])
def test_state_dicts_take_linear_time(pool2, alone):
    few, many = (pool2.run(_weights_looked_at, depth, alone)[0] for depth in (16, 64))
    assert many < 4.5 * few


def _built_from_a_mapped_file(folder, assigns_data):
    torch.save(torch.full((4, 4), float(this_rank())), file := folder / str(this_rank()))
    mapped = torch.load(file, mmap=True)
    with shardwise.init_sharded():
        model = nn.Linear(4, 4)
        if assigns_data:
            model.weight.data = mapped
        else:
            model.weight = nn.Parameter(mapped)
    assert shardwise.shard_parameters(model).weight.eq(0).all()
    assert mapped.eq(this_rank()).all()


@pytest.mark.parametrize("assigns_data", [False, True])
def test_rank_0s_values_are_not_written_into_a_mapped_file(pool2, tmp_path, assigns_data):
    """Its pages would be copied, and every other rank would end up holding the whole model."""
    pool2.run(_built_from_a_mapped_file, tmp_path, assigns_data)
