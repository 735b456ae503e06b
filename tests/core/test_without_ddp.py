"""Dropping DDP changes nothing: each script runs under DDP, and without it, on the same ranks."""

import contextlib
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

import shardwise
from shardwise._grads.replica_sync import ReplicaSync
from shardwise.integration import DataParallel, is_sharded
from tests.support.pool import Pool
from tests.support.reference import assert_close, assert_same_on_all_ranks, batch, this_rank

FORMS = {"found": {}, "given": {"module": True}, "stage 3": {"module": True, "stage": 3}}
every_form = pytest.mark.parametrize("form", FORMS)


class Side:
    """`form` is None for DDP with the plain optimizer."""

    def __init__(self, form, model, params=None, kind=optim.SGD, ddp=None, **options):
        self.form, self.model, self.run = form, model, model
        self.optimizer = kind(model.parameters() if params is None else params, lr=0.05)
        if form is None:
            self.run = DistributedDataParallel(model, find_unused_parameters=True, **(ddp or {}))
            return
        options = {**FORMS[form], **options}
        if options.get("module") is True:
            options["module"] = model
        self.optimizer = shardwise.shard_optimizer(self.optimizer, **options)

    def backward(self, step):
        (self.run(batch(step, this_rank())) - 1).square().mean().backward()

    def no_sync(self):
        return (self.optimizer if self.form else self.run).no_sync()

    def train(self, *others, steps=3, between=lambda: None):
        seen = []
        for step in range(steps):
            self.backward(step)
            seen.append(between())
            for optimizer in (*others, self.optimizer):
                optimizer.step()
            self.model.zero_grad()
        return seen, self.result()

    def result(self):
        with torch.no_grad():
            output = self.run.eval()(batch(9, 0))
        self.run.train()
        return output, {name: each.clone() for name, each in self.model.state_dict().items()}


def compare(script, form, *args):
    results = []
    for each in (None, form):
        torch.manual_seed(0)
        results.append(script(each, *args))
    assert_close(results[1], results[0])


def layers(*middle):
    return nn.Sequential(nn.Linear(7, 7), *middle, nn.Linear(7, 3))


# What begins equal.


def unequal_model():
    torch.manual_seed(this_rank())
    frozen = nn.Linear(7, 7).requires_grad_(False)
    return layers(frozen, nn.utils.parametrizations.spectral_norm(nn.Linear(7, 7)))


def trainable(model):
    return [param for param in model.parameters() if param.requires_grad]


def seeded_by_rank(form):
    model = unequal_model()
    return Side(form, model, trainable(model)).train()


@pytest.mark.parametrize("form", ["given", "stage 3"])
def test_a_given_model_begins_as_rank_0s(pool, form):
    pool.run(compare, seeded_by_rank, form)


def run_found_and_unequal(part):
    model = layers(nn.Linear(7, 7).requires_grad_(False), nn.BatchNorm1d(7))
    changed = {"frozen": model[1].weight, "buffer": model[2].running_var, "shape": None}[part]
    if this_rank() and changed is None:
        model[1].extra = nn.Linear(2, 2)
    elif this_rank():
        changed.data.view(-1)[-1] += 1
    side = Side("found", model, [*model[0].parameters(), *model[3].parameters()])
    before = [param.detach().clone() for param in model.parameters()]
    side.backward(0)
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    with pytest.raises(RuntimeError, match=r"module=model.*_ddp_params_and_buffers_to_ignore"):
        side.optimizer.step()
    assert_close(list(model.parameters()), before)


def seeded(function, *args):
    torch.manual_seed(0)
    return function(*args)


@pytest.mark.parametrize("part", ["frozen", "buffer", "shape"])
def test_a_found_model_that_differs_is_refused(pool2, part):
    pool2.run(seeded, run_found_and_unequal, part)


def made_equal_later(form, how):
    model = unequal_model()
    if form is None:
        return Side(form, model, trainable(model)).train()
    side = Side(form, model, trainable(model))
    if how == "ddp":
        side.run = DistributedDataParallel(model)
    else:
        dist.broadcast_object_list(state := [model.state_dict()])
        model.load_state_dict(state[0])
    return side.train()


@pytest.mark.parametrize("how", ["ddp", "load"])
def test_a_found_model_may_be_made_equal_before_the_first_step(pool2, how):
    pool2.run(compare, made_equal_later, "found", how)


def wrapped_on_one_rank(form):
    model = layers(nn.BatchNorm1d(7))
    average = nn.ModuleList([model, nn.Linear(2, 2)]) if this_rank() == 0 else None
    return Side(form, model).train(), average is None


def test_a_wrapper_that_one_rank_has_is_not_the_model(pool2):
    pool2.run(compare, wrapped_on_one_rank, "found")


def run_alike():
    trunk, head = nn.Linear(7, 7), nn.Linear(7, 3)
    models = [nn.Sequential(trunk, each) for each in (head, nn.Linear(7, 3))]
    with pytest.raises(RuntimeError, match=r"whose .* is whose.*ModuleList"):
        Side("found", models[0], trunk.parameters()).train()


def test_models_that_cannot_be_told_apart_are_refused(pool2):
    pool2.run(seeded, run_alike)


def frozen_heap(form):
    model = layers(nn.BatchNorm1d(7))
    gc.freeze()
    return Side(form, model).train()


def test_a_model_is_found_after_gc_freeze():
    with Pool(2) as pool:
        pool.run(compare, frozen_heap, "found")


# Buffers.


class Tracks(nn.Module):
    """Its buffer shapes its output, and follows its inputs from some pass on."""

    def __init__(self, how, first_pass):
        super().__init__()
        self.how, self.wait = how, first_pass
        self.register_buffer("mean", torch.zeros(7))
        self.register_buffer("mask", torch.ones(1, dtype=torch.bool).expand(7), persistent=False)
        self.array = self.mean.numpy() if how == "numpy" else None

    def forward(self, x):
        output, mean = x - self.mean.clone(), x.detach().mean(0)
        self.wait -= 1
        if not self.training or self.wait >= 0:
            pass
        elif self.how == "data":
            self.mean.data.add_(mean)
        elif self.how == "numpy":
            self.array += mean.numpy()
        elif self.how == "one rank" and this_rank() == 1:
            self.mean.add_(mean)
        elif self.how == "assigned":
            self.mean = self.mean + mean
        return output


def tracking(form, how, first_pass):
    model = layers(nn.BatchNorm1d(7), Tracks(how, first_pass))
    if form is None:
        model[2].mask = model[2].mask.clone()  # DDP cannot write to an expanded buffer
    return Side(form, model).train(steps=4)


@every_form
@pytest.mark.parametrize("first_pass", [0, 2])
@pytest.mark.parametrize("how", ["data", "numpy", "one rank", "assigned"])
def test_buffers_stay_equal_however_they_are_written(pool3, form, how, first_pass):
    pool3.run(compare, tracking, form, how, first_pass)


def written_before_the_step(form):
    model = layers(Tracks("never", 0))
    model[1].mask = None
    return Side(form, model).train(between=lambda: model[1].mean.add_(this_rank() + 1) is None)


@every_form
def test_a_buffer_that_is_written_after_backward(pool2, form):
    pool2.run(compare, written_before_the_step, form)


def own_buffers(form, how):
    torch.manual_seed(0)
    model = layers(nn.BatchNorm1d(7))
    model[1].running_mean += this_rank()
    if how == "listed":
        model._ddp_params_and_buffers_to_ignore = ["1.running_mean"]
        return Side(form, model).train()
    options = {"broadcast_buffers": False}
    side = Side(form, model, ddp=options, **(options if how == "option" else {}))
    if form and how == "wrapper":
        side.run = DataParallel(model, [side.optimizer], sync_buffers=None)
    return side.train()


@pytest.mark.parametrize(
    ("form", "how"),
    [*((form, how) for form in FORMS for how in ("listed", "option")), ("found", "wrapper")],
)
def test_buffers_can_stay_each_ranks_own(pool2, form, how):
    pool2.run(compare, own_buffers, form, how)


class Caches(nn.Module):
    def forward(self, x):
        with torch.inference_mode():
            self.register_buffer("steps", torch.arange(3.0 + this_rank()), persistent=False)
            self.register_buffer("rank", torch.full((2,), this_rank()), persistent=False)
        return x


def run_caches():
    side = Side("found", layers(Caches()))
    side.backward(0)
    assert side.model[1].steps.tolist() == list(range(3 + this_rank()))
    assert side.model[1].rank.tolist() == [0, 0]


def test_a_buffer_whose_shape_differs_between_ranks_is_left_alone(pool2):
    pool2.run(seeded, run_caches)


def run_resized():
    model = layers(nn.BatchNorm1d(7))
    model.register_buffer("observed", torch.zeros(2))
    Side("found", model).train()
    assert model.observed.resize_(64).numel() == 64


def test_a_buffer_can_still_be_resized(pool2):
    pool2.run(seeded, run_resized)


def run_constant(form):
    model = layers(nn.BatchNorm1d(7, affine=False).eval())
    model.scale = nn.Parameter(torch.ones(3), requires_grad=False)
    side, _kept = Side(form, model, trainable(model)), model.state_dict()
    for _ in range(2):
        with mock.patch.object(
            ReplicaSync, "run", autospec=True, side_effect=ReplicaSync.run
        ) as run:
            side.backward(0)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            side.optimizer.step()
    return run.call_count


@every_form
def test_constant_buffers_and_frozen_parameters_cost_no_broadcast(pool2, form):
    assert pool2.run(seeded, run_constant, form) == [0, 0]


# Gradients that no sharded optimizer holds.


class Lookup(nn.Embedding):
    def forward(self, x):
        if this_rank() == 1 and self.skips:
            return x
        return x + super().forward((x[: 2 + this_rank(), 0].abs() * 3).long().clamp(max=7)).sum(0)


def sparse_table(form, is_built_sharded):
    is_building = is_built_sharded and form == "stage 3"
    with shardwise.init_sharded() if is_building else contextlib.nullcontext():
        model = layers(Lookup(8, 7, sparse=True))
    model[1].skips = False
    side = Side(form, model, [*model[0].parameters(), *model[2].parameters()])
    assert not is_sharded(model[1].weight)
    return side.train(optim.SparseAdam(model[1].parameters(), lr=0.1))


@pytest.mark.parametrize(
    ("form", "is_built_sharded"), [*((f, False) for f in FORMS), ("stage 3", True)]
)
def test_a_sparse_table_with_its_own_optimizer(pool3, form, is_built_sharded):
    pool3.run(compare, sparse_table, form, is_built_sharded)


def run_sparse_on_one_rank():
    model = layers(Lookup(8, 7, sparse=True))
    model[1].skips = True
    side, own = Side("found", model, model[0].parameters()), []
    model[1].weight.register_hook(lambda grad: own.append(grad.to_dense()))
    side.backward(0)
    dist.broadcast_object_list(first := [own])
    assert model[1].weight.grad.is_sparse
    assert_close(model[1].weight.grad.to_dense(), first[0][0] / 2)


def test_a_sparse_gradient_that_one_rank_lacks(pool2):
    pool2.run(seeded, run_sparse_on_one_rank)


class Shifts(nn.Module):
    """Each rank uses another of these, and none uses the last."""

    def __init__(self):
        super().__init__()
        self.shifts = nn.ParameterList(torch.randn(7) for _ in range(4))

    def forward(self, x):
        return x + self.shifts[this_rank()]


def split(model):
    return ([p for p in model.parameters() if (p.dim() > 1) == kind] for kind in (True, False))


def plain_for_vectors(form, clip):
    model = layers(Shifts())
    matrices, vectors = split(model)
    clips = {
        "norm": lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
        "value": lambda: nn.utils.clip_grad_value_(model.parameters(), 0.02),
    }
    return Side(form, model, matrices).train(optim.AdamW(vectors, lr=0.1), between=clips[clip])


@every_form
@pytest.mark.parametrize("clip", ["norm", "value"])
def test_a_plain_optimizer_beside_and_the_stock_clip_over_all(pool3, form, clip):
    pool3.run(compare, plain_for_vectors, form, clip)


def by_hand_with_accumulation(form):
    model = layers()
    matrices, vectors = split(model)
    side = Side(form, model, matrices)
    vectors[0].requires_grad_(form is None)
    for step in range(3):
        vectors[0].requires_grad_()
        side.backward(step)
        with side.no_sync():
            side.backward(step + 3)
        side.backward(step + 6)
        with torch.no_grad():
            for vector in vectors:
                vector -= 0.1 * vector.grad
        side.optimizer.step()
        model.zero_grad(set_to_none=False)
    return side.result()


@every_form
def test_a_line_of_the_script_steps_the_rest(pool2, form):
    pool2.run(compare, by_hand_with_accumulation, form)


def only_the_rest(form):
    model = layers()
    side, plain = Side(form, model, model[0].parameters()), optim.SGD(model[1].parameters(), 0.1)
    loss = model[1](batch(0, this_rank())).square().mean()
    loss.backward()
    for param in model[1].parameters() if form is None else ():
        dist.all_reduce(param.grad.div_(dist.get_world_size()))
    seen = [param.grad.clone() for param in model[1].parameters()]
    plain.step()
    return seen, side.result()


@pytest.mark.parametrize("form", ["found", "given"])
def test_a_pass_that_reaches_only_the_rest(pool2, form):
    pool2.run(compare, only_the_rest, form)


def assigned_or_missing(form, how):
    """The plain optimizer steps first, before anything else could average."""
    model = layers()
    matrices, vectors = split(model)
    side, plain = Side(form, model, matrices), optim.SGD(vectors, lr=0.1)
    for step in range(2):
        loss = model(batch(step, this_rank())).square().mean()
        is_missing = how == "missing" and this_rank() == 1
        if form is None or how == "assigned":
            params = list(model.parameters())
            for param, grad in zip(params, torch.autograd.grad(loss, params), strict=True):
                param.grad = grad * (not is_missing)
                if form is None:
                    dist.all_reduce(param.grad.div_(dist.get_world_size()))
        elif not is_missing:
            loss.backward()
        plain.step()
        side.optimizer.step()
        model.zero_grad()
    return side.result()


@pytest.mark.parametrize("how", ["assigned", "missing"])
def test_a_plain_optimizer_never_steps_a_local_gradient(pool2, how):
    pool2.run(compare, assigned_or_missing, "found", how)


def two_sharded(form):
    torch.manual_seed(this_rank())
    model = layers(nn.BatchNorm1d(7))
    matrices, vectors = split(model)
    side, second = Side(form, model, matrices), optim.AdamW(vectors, lr=0.1, eps=1e-3)
    if form:
        second = shardwise.shard_optimizer(second)
    first_half = side.train(second)
    if form:
        assert not side.optimizer._engine.replica.trainable()
        second.close()
    return first_half, side.train(optim.SGD(vectors, lr=0.1))


@pytest.mark.parametrize("form", ["found", "given"])
def test_another_sharded_optimizer_takes_parameters_and_gives_them_back(pool2, form):
    pool2.run(compare, two_sharded, form)


def run_taken_later(is_loaded):
    alone = [dist.new_group([rank]) for rank in range(2)][this_rank()]
    torch.manual_seed(this_rank())
    model = layers()
    own, side = model[1].weight.detach().clone(), Side("given", model, model[0].parameters())
    if is_loaded:
        own = model[1].weight.data.fill_(0.5).clone()
    experts = shardwise.ShardedOptimizer(model[1].parameters(), optim.SGD, process_group=alone)
    assert_close(model[1].weight.detach(), own)
    (expected,) = torch.autograd.grad(model(batch(0, this_rank())).sum(), model[1].weight)
    model(batch(0, this_rank())).sum().backward()
    assert_close(model[1].weight.grad, expected)
    side.optimizer.step(), experts.step()


@pytest.mark.parametrize("is_loaded", [False, True])
def test_what_an_optimizer_on_another_group_takes_later_is_left_to_it(pool2, is_loaded):
    pool2.run(run_taken_later, is_loaded)


def uneven(form):
    model = layers(nn.BatchNorm1d(7))
    matrices, vectors = split(model)
    side, plain = Side(form, model, matrices), optim.SGD(vectors, lr=0.1)
    with Join([side.optimizer if form else side.run]):
        for step in range(2 + 2 * this_rank()):
            side.backward(step)
            plain.step()
            side.optimizer.step()
            model.zero_grad()
    return side.result()


@pytest.mark.parametrize("form", ["found", "given"])
def test_uneven_inputs(pool2, form):
    pool2.run(compare, uneven, form)


def run_in_groups():
    group = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][this_rank() // 2]

    def script(form):
        torch.manual_seed(this_rank() // 2)
        model = layers(nn.BatchNorm1d(7))
        matrices, vectors = split(model)
        side = Side(form, model, matrices, ddp={"process_group": group}, process_group=group)
        return side.train(optim.SGD(vectors, lr=0.1))

    compare(script, "found")


def test_all_of_it_stays_within_the_process_group(pool4):
    pool4.run(run_in_groups)


def run_freed():
    model = layers(nn.BatchNorm1d(7))
    model.optimizer = Side("given", model, model[0].parameters()).optimizer
    model(batch(0, this_rank())).sum().backward()
    model.optimizer.step()
    assert_same_on_all_ranks([*model.buffers(), model[2].weight.grad])
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_a_model_that_holds_its_optimizer_is_freed(pool2):
    pool2.run(run_freed)
