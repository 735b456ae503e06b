import copy
import inspect
import math
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from shardwise.adapters import fairscale as ours
from shardwise.adapters import xla
from shardwise.adapters.fairscale import OSS, ShardedDataParallel, ShardedGradScaler
from tests.drop_ins.common import (
    ADAM,
    CLASSES,
    SGD,
    SMALL_BUCKETS,
    Reference,
    among,
    assert_same_weights,
    from_first_rank,
    own_group,
    train,
    two_groups,
)
from tests.support.reference import (
    assert_close,
    assert_matches,
    assert_same_on_all_ranks,
    batch,
    make_model,
    reference_backward,
    square_loss,
    this_rank,
    world_size,
)


def real():
    # Imported late because it takes seconds.
    from fairscale.nn.data_parallel import ShardedDataParallel
    from fairscale.optim import OSS
    from fairscale.optim.grad_scaler import ShardedGradScaler

    return SimpleNamespace(
        OSS=OSS, ShardedDataParallel=ShardedDataParallel, ShardedGradScaler=ShardedGradScaler
    )


def sharded(optimizer_class=torch.optim.SGD, hyperparameters=SGD, model=None, **wrapper_options):
    model = make_model() if model is None else model
    optimizer = OSS(
        model.parameters(), optimizer_class, bucket_cap_mb=SMALL_BUCKETS, **hyperparameters
    )
    return ShardedDataParallel(model, optimizer, **wrapper_options), optimizer


def _signatures():
    for name in ours.__all__:
        our, their = (inspect.signature(getattr(each, name)).parameters for each in (ours, real()))
        assert list(our) == list(their)
        # fairscale's scaler keeps the default group as it was on import.
        for key in our.keys() - {"process_group"}:
            assert our[key].default == their[key].default


def test_the_signatures_are_fairscales(pool2):
    pool2.run(_signatures)


def script(library, optimizer_class, hyperparameters, wrapper, norm_type):
    model = make_model()
    optimizer = library.OSS(two_groups(model), optimizer_class, **hyperparameters)
    model = DDP(model) if wrapper == "ddp" else library.ShardedDataParallel(model, optimizer)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    norms = []
    for step in range(4):
        model.zero_grad()
        with model.no_sync():
            square_loss(model, step + 10, this_rank()).backward()
        square_loss(model, step, this_rank()).backward()
        norms.append(optimizer.clip_grad_norm(0.3, norm_type))
        optimizer.step()
        scheduler.step()
    names = ["rank", "global_rank", "world_size", "group", "backend", "broadcast_fp16"]
    facts = [type(optimizer.optim), list(model.state_dict())]
    facts += [getattr(optimizer, name) for name in names]
    saved = optimizer.state_dict(all_ranks=True)
    return model, (norms, saved["state"]), (facts, saved["param_groups"])


def _same_script(*arguments):
    our, their = script(ours, *arguments), script(real(), *arguments)
    assert_matches(our[0], their[0])
    assert_close(our[1], their[1])
    assert our[2] == their[2]


@pytest.mark.parametrize(
    "arguments",
    [
        (*CLASSES[0], "sharded", 2),
        (*CLASSES[0], "sharded", math.inf),
        (*CLASSES[1], "sharded", 1),
        (*CLASSES[0], "ddp", 2),
    ],
)
def test_one_script_gives_the_same_with_fairscale(pool, arguments):
    pool.run(_same_script, *arguments)


def _state_crosses_over(ours_first):
    first, second = [ours, real()][:: 1 if ours_first else -1]
    model = make_model()
    optimizer = first.OSS(two_groups(model), torch.optim.AdamW, **ADAM)
    wrapped = first.ShardedDataParallel(model, optimizer)
    train(wrapped, optimizer, range(3), zero_grad=wrapped.zero_grad)
    optimizer.consolidate_state_dict(recipient_rank=0)
    saved = from_first_rank(optimizer.state_dict() if this_rank() == 0 else None)

    model = copy.deepcopy(model)
    optimizer = second.OSS(two_groups(model), torch.optim.AdamW, lr=1.0)
    optimizer.load_state_dict(saved)
    wrapped = second.ShardedDataParallel(model, optimizer)
    train(wrapped, optimizer, range(3, 6), zero_grad=wrapped.zero_grad)
    assert_matches(model, Reference(torch.optim.AdamW, ADAM, two_groups).train(range(6)).model)


@pytest.mark.parametrize("ours_first", [True, False])
def test_state_dicts_go_both_ways(pool, ours_first):
    pool.run(_state_crosses_over, ours_first)


def _recipients():
    model, optimizer = sharded()
    reference = Reference(torch.optim.SGD, SGD)
    for step, recipient in enumerate([1, -1]):
        train(model, optimizer, [step])
        reference.train([step])
        assert_close(optimizer.state_dict()["state"], reference.optimizer.state_dict()["state"])
        optimizer.consolidate_state_dict(recipient)
        if recipient in (-1, this_rank()):
            assert_close(optimizer.state_dict()["state"], reference.optimizer.state_dict()["state"])


def test_the_state_reaches_the_recipient_and_is_never_stale(pool3):
    pool3.run(_recipients)


def _silent_faults(passes):
    reference, errors = Reference(torch.optim.SGD, SGD), []
    for step in range(3):
        reference.optimizer.zero_grad()
        for number in range(passes):
            reference_backward(reference.model, 10 * step + number)
        reference.step()
    for library in (real(), ours):
        model = make_model()
        optimizer = library.OSS(model.parameters(), **SGD)
        model = library.ShardedDataParallel(model, optimizer)
        for step in range(3):
            (optimizer if passes == 1 else model).zero_grad()
            for number in range(passes):
                square_loss(model, 10 * step + number, this_rank()).backward()
            optimizer.step()
        pairs = zip(model.parameters(), reference.model.parameters(), strict=True)
        errors.append(max((got - wanted).abs().max() for got, wanted in pairs))
    assert errors[0] > 1e-3
    assert_matches(model, reference.model)


@pytest.mark.parametrize("passes", [1, 3], ids=["optimizer.zero_grad", "accumulation"])
def test_loops_that_fairscale_gets_wrong_give_the_reference(pool, passes):
    pool.run(_silent_faults, passes)


def _several_optimizers():
    model, reference = make_model(), make_model()

    def halves(model):
        params = list(model.parameters())
        return zip([params[:3], params[3:]], CLASSES, strict=True)

    optimizers = [OSS(params, cls, **values) for params, (cls, values) in halves(model)]
    plains = [cls(params, **values) for params, (cls, values) in halves(reference)]
    model = ShardedDataParallel(model, optimizers)
    for step in range(4):
        model.zero_grad(set_to_none=step % 2 == 0)
        reference.zero_grad()
        with model.no_sync():
            square_loss(model, step, this_rank()).backward()
        if step % 2:
            model.reduce()
        reference_backward(reference, step)
        for optimizer, plain in zip(optimizers, plains, strict=True):
            params = plain.param_groups[0]["params"]
            assert_close(optimizer.clip_grad_norm(0.2), nn.utils.clip_grad_norm_(params, 0.2))
            optimizer.step()
            plain.step()
    assert_matches(model, reference)
    assert [optimizer.stage for optimizer in optimizers] == [2, 2]


def test_a_list_of_optimizers(pool):
    pool.run(_several_optimizers)


def _freezing():
    model = make_model()
    model[0].requires_grad_(False)
    reference = Reference(torch.optim.AdamW, ADAM, model=model)
    model, optimizer = sharded(torch.optim.AdamW, ADAM, model, auto_refresh_trainable=False)
    for step in range(4):
        for each in (model.module, reference.model):
            each[0].requires_grad_(step >= 1)
            each[2].requires_grad_(step != 2)
        if step == 1:
            model.refresh_trainable()
            optimizer.refresh_trainable()
        train(model, optimizer, [step], lambda: optimizer.clip_grad_norm(0.3))
        reference.train([step], clip=0.3)
    assert_matches(model, reference.model)


def test_clipping_follows_freezing_and_unfreezing(pool2):
    pool2.run(_freezing)


def matrices(params):
    return [param for param in params if param.dim() > 1]


def _filtered_norm(wrapper):
    results = []
    for library in (ours, real()):
        model = make_model()
        optimizer = library.OSS(model.parameters(), **SGD)
        model = DDP(model) if wrapper == "ddp" else library.ShardedDataParallel(model, optimizer)
        clip = lambda: optimizer.clip_grad_norm(0.2, filter_params_fn=matrices)  # noqa: B023, E731
        norms = train(model, optimizer, range(3), clip, model.zero_grad)
        results.append((norms, list(model.parameters())))
    assert_close(*results)


@pytest.mark.parametrize("wrapper", ["sharded", "ddp"])
def test_the_filter_chooses_the_norm_and_everything_is_scaled(pool2, wrapper):
    pool2.run(_filtered_norm, wrapper)


def _model_parallel():
    partition = [[0, 2], [1, 3]]
    group, ranks = own_group(partition)
    part = partition.index(ranks)
    for norm_type in (2, math.inf):
        model, whole = make_model(part), nn.ModuleList([make_model(0), make_model(1)])
        optimizer = OSS(model.parameters(), group=group, **SGD)
        model = ShardedDataParallel(model, optimizer, group)
        reference = Reference(torch.optim.SGD, SGD, model=whole)
        for step in range(3):
            optimizer.zero_grad()
            square_loss(model, step, this_rank()).backward()
            norm = optimizer.clip_grad_norm(0.2, norm_type)
            optimizer.step()
            reference.optimizer.zero_grad()
            for each, members in zip(reference.model, partition, strict=True):
                reference_backward(each, step, among(members), 2)
            reference.step(0.2, norm_type)
            assert_close(norm, reference.norms[-1])
        assert_same_weights(model, reference.model[part])

    # One model, averaged over all ranks and sharded over two: each gradient counts once.
    model = DDP(make_model())
    optimizer = OSS(model.parameters(), group=group, **SGD)
    norms = train(model, optimizer, range(3), lambda: optimizer.clip_grad_norm(0.2))
    reference = Reference(torch.optim.SGD, SGD).train(range(3), clip=0.2)
    assert_close(norms, reference.norms)
    assert_matches(model, reference.model)

    with pytest.raises(ValueError, match="must share their ranks"):
        ShardedDataParallel(model.module, optimizer, dist.group.WORLD)


def test_the_norm_spans_the_job_when_the_group_does_not(pool4):
    pool4.run(_model_parallel)


def _broadcast_fp16():
    model, optimizer = sharded(hyperparameters={**SGD, "broadcast_fp16": True})
    reference = Reference(torch.optim.SGD, SGD)
    train(model, optimizer, range(1))
    reference.train(range(1))
    for param, wanted in zip(model.parameters(), reference.model.parameters(), strict=True):
        exact = optimizer.full_weight(param)
        assert_close(exact, wanted)
        assert torch.equal(param, exact.half().float())
    assert_same_on_all_ranks(model.parameters())

    theirs = make_model()
    their_optimizer = real().OSS(theirs.parameters(), broadcast_fp16=True, **SGD)
    train(real().ShardedDataParallel(theirs, their_optimizer), their_optimizer, range(1))
    torch.testing.assert_close(
        list(model.parameters()), list(theirs.parameters()), rtol=2**-10, atol=0
    )


def test_broadcast_fp16_rounds_what_travels(pool2):
    pool2.run(_broadcast_fp16)


def _reduce_fp16():
    reference = make_model()
    reference_backward(reference, 0)
    wanted = reference[0].weight.grad

    def gradient(**options):
        model, optimizer = sharded(reduce_fp16=True, **options)
        square_loss(model, 0, this_rank()).backward()
        return optimizer.full_grad(model.module[0].weight)

    rounded = gradient(reduce_buffer_size=0)
    assert torch.equal(rounded, rounded.half().float())
    torch.testing.assert_close(rounded, wanted, rtol=0, atol=2**-9 * wanted.abs().max().item())
    with pytest.warns(UserWarning, match="reduce_buffer_size=0"):
        assert_close(gradient(), wanted)


def test_reduce_fp16_rounds_what_travels(pool2):
    pool2.run(_reduce_fp16)


def _buffers():
    results = []
    for library in (ours, real()):
        torch.manual_seed(this_rank())
        model = nn.Sequential(nn.BatchNorm1d(7), nn.Linear(7, 3), nn.Linear(3, 2))
        model[0].running_mean.normal_()
        model[2].requires_grad_(False)
        optimizer = library.OSS(model[:2].parameters(), **SGD)
        model = library.ShardedDataParallel(model, optimizer)
        train(model, optimizer, range(3), zero_grad=model.zero_grad)
        own = copy.deepcopy(model.state_dict())
        with torch.no_grad():
            results.append((own, model.eval()(batch(0, 0))))
    assert_close(*results)
    assert_same_on_all_ranks([results[0][1]])

    model, _ = sharded(model=nn.BatchNorm1d(7), broadcast_buffers=False)
    model.running_mean.fill_(this_rank())
    model.eval()(batch(0, 0))
    assert model.running_mean[0] == this_rank()
    model.sync_buffers(blocking=True)
    assert model.running_mean[0] == 0


def test_buffers_and_startup_follow_fairscale(pool2):
    pool2.run(_buffers)


def _averaged_by_the_user():
    model = make_model()
    optimizer = OSS(model.parameters(), **SGD)

    def average():
        for param in model.parameters():
            dist.all_reduce(param.grad.div_(world_size()))

    train(model, optimizer, range(3), average)
    assert_matches(model, Reference(torch.optim.SGD, SGD).train(range(3)).model)

    partition = optimizer.partition_parameters()
    assert len(partition) == world_size()
    held = [{id(param) for param in groups[0]["params"]} for groups in partition]
    assert set.union(*held) == {id(param) for param in model.parameters()}
    assert held[this_rank()] == {id(param) for param in optimizer.state}


def test_oss_alone_leaves_the_gradients_to_the_user(pool):
    pool.run(_averaged_by_the_user)


def _scaler(kind):
    model = make_model()
    if kind == "local gradients":
        optimizer = xla.ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.SGD, grad_clipping=False, **SGD
        )
    else:
        optimizer = OSS(model.parameters(), **SGD)
        model = DDP(model) if kind == "ddp" else ShardedDataParallel(model, optimizer)
    scaler, reference = ShardedGradScaler(init_scale=1024.0), Reference(torch.optim.SGD, SGD)
    for step in range(4):
        optimizer.zero_grad(set_to_none=True)
        poison = math.inf if (step, this_rank()) == (1, 1) else 1.0
        scaler.scale(square_loss(model, step, this_rank()) * poison).backward()
        scaler.unscale_(optimizer)
        optimizer.clip_grad_norm(0.3)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 512
    assert_matches(model, reference.train([0, 2, 3], clip=0.3).model)


@pytest.mark.parametrize("kind", ["sharded", "ddp", "local gradients"])
def test_an_overflow_on_one_rank_skips_the_step_on_all(pool2, kind):
    pool2.run(_scaler, kind)


def _half_precision():
    reference = Reference(torch.optim.SGD, SGD).train(range(3))
    model, optimizer = sharded(model=make_model().half())
    scaler = ShardedGradScaler(init_scale=128.0)
    for step in range(3):
        optimizer.zero_grad()
        scaler.scale(square_loss(model, step, this_rank())).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 128
    got = [param.float() for param in model.parameters()]
    torch.testing.assert_close(got, list(reference.model.parameters()), rtol=0, atol=3e-3)


def test_the_scaler_takes_float16_gradients(pool2):
    pool2.run(_half_precision)


def test_the_scaler_takes_the_state_of_a_disabled_one():
    scaler = ShardedGradScaler(init_scale=8.0)
    scaler.load_state_dict(ShardedGradScaler(enabled=False).state_dict())
    assert scaler.get_scale() == 8
    scaler.load_state_dict(ShardedGradScaler(init_scale=2.0).state_dict())
    assert scaler.get_scale() == 2


def test_the_wrapper_forwards_attributes_and_keeps_gradients_by_default():
    model, optimizer = sharded(model=nn.Linear(7, 3))
    assert model.in_features == 7
    assert not hasattr(model, "nothing")
    train(model.to("cpu", torch.float64), optimizer, range(1))
    model.zero_grad()
    assert model.weight.grad.dtype == torch.float64
    assert not model.weight.grad.any()
    model.zero_grad(set_grads_to_None=True)
    assert model.weight.grad is None


def test_options_that_cannot_hold_raise():
    model = make_model()
    with pytest.raises(TypeError, match=r"OSS of shardwise\.adapters\.fairscale"):
        ShardedDataParallel(model, torch.optim.SGD(model.parameters()))
    with pytest.raises(ValueError, match="at least one"):
        ShardedDataParallel(model, [])
    with pytest.raises(ValueError, match="DistributedDataParallel"):
        ShardedDataParallel(model, OSS(model.parameters(), stage=1))
    with pytest.raises(ValueError, match="pass only one"):
        OSS(model.parameters(), broadcast_fp16=True, gather_dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="cannot be changed later"):
        OSS(model.parameters()).broadcast_fp16 = True
    with pytest.raises(ValueError, match="Remove reduce_in_step"):
        OSS(model.parameters(), reduce_in_step=True).clip_grad_norm(1, filter_params_fn=matrices)


class TakesKeywords(torch.optim.SGD):
    def step(self, closure=None, seen=None):
        super().step()
        seen.append(closure)


def _small_members():
    model, seen = make_model(), []
    optimizer = ours.OSS(model.parameters(), TakesKeywords, lr=0.1)
    wrapped = ours.ShardedDataParallel(model, optimizer)
    model(torch.ones(7)).sum().backward()
    optimizer.step(0, seen=seen)
    return seen, wrapped.device_type, wrapped.is_multi_device_module


def test_a_placeholder_for_the_closure_and_the_wrappers_devices(pool2):
    assert pool2.run(_small_members) == [([0], "cpu", False)] * 2
