"""`fuse_step` beside the plain optimizer, on the same gradients."""

import copy
import io
import runpy
import warnings
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

import shardwise
from benchmarks.fuse import CASES, measure
from shardwise.adapters.bagua import fuse_optimizer, fuse_step, is_fused_optimizer
from tests.support.launch import ROOT
from tests.support.reference import (
    assert_close,
    assert_matches,
    make_model,
    reference_backward,
    square_loss,
    this_rank,
)

OPTIMIZERS = [
    (optim.SGD, {"lr": 0.1}),
    (optim.SGD, {"lr": 0.1, "momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1}),
    (optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True, "foreach": True}),
    (optim.Adam, {"amsgrad": True, "maximize": True}),
    (optim.AdamW, {}),
    (optim.AdamW, {"fused": True}),
    (optim.AdamW, {"lr": torch.tensor(0.01)}),
    (optim.Adamax, {"foreach": True}),
    (optim.Adadelta, {}),
    (optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.3}),
    (optim.ASGD, {"t0": 2}),
    (optim.NAdam, {}),
    (optim.RAdam, {}),
    (optim.RMSprop, {"centered": True, "momentum": 0.5}),
    (optim.Rprop, {}),
]


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """Threads only wait for one another on tensors this small, and long on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def assorted():
    torch.manual_seed(0)
    tensors = [torch.randn(shape) for shape in [(7, 3), (5,), (), (1,), (0, 2), (3, 3), (70_000,)]]
    tensors += [
        torch.randn(4, 5).t(),
        torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last),
        *(torch.randn(size, dtype=torch.float64) for size in (3, 6)),
        *(torch.randn(size) for size in (3, 1, 8, 5, 2, 7, 6, 4, 3, 2, 9, 4)),
    ]
    return [nn.Parameter(tensor) for tensor in tensors]


class Pair:
    """A fused optimizer and a plain one, on equal parameters in two groups."""

    def __init__(self, kind=optim.AdamW, options=None, make=assorted, **fusing):
        self.params, self.expected = make(), make()
        self.fused, self.plain = (
            kind([{"params": params[:-3]}, {"params": params[-3:], "lr": 0.03}], **options or {})
            for params in (self.params, self.expected)
        )
        assert fuse_optimizer(self.fused, **fusing) is self.fused
        self.generator = torch.Generator().manual_seed(1)

    def both(self):
        return [(self.params, self.fused), (self.expected, self.plain)]

    def step(self, missing=(), method="fuse_step"):
        for index, (ours, theirs) in enumerate(zip(self.params, self.expected, strict=True)):
            values = torch.randn(ours.shape, generator=self.generator)
            for param in (ours, theirs):
                has_grad = index not in missing and param.requires_grad
                param.grad = torch.empty_like(param).copy_(values) if has_grad else None
        getattr(self.fused, method)()
        self.plain.step()
        assert_close(self.params, self.expected)
        ours, theirs = self.fused.state_dict(), self.plain.state_dict()
        assert_close(ours["state"], theirs["state"])
        assert ours["param_groups"] == theirs["param_groups"]


@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
def test_it_is_the_plain_optimizer_whatever_gradients_are_missing(kind, options):
    pair = Pair(kind, options)
    pair.step(missing={0, 1, 12, 21})
    pair.step()
    pair.step(method="step")
    pair.step(missing={5})
    pair.step(missing=range(99))
    pair.step()
    assert [p.stride() for p in pair.params] == [p.stride() for p in pair.expected]
    held = [param for group in pair.fused.param_groups for param in group["params"]]
    assert list(map(id, held)) == list(map(id, pair.params))
    assert type(pair.fused) is kind


def reload(optimizer):
    stream = io.BytesIO()
    torch.save(optimizer.state_dict(), stream)
    stream.seek(0)
    return torch.load(stream, weights_only=True)


def first_moment(optimizer, param):
    state = optimizer.state.get(param, {})
    return state, next((key for key in state if state[key].dim()), None)


def swap_states(pair):
    ours, theirs = reload(pair.fused), reload(pair.plain)
    pair.fused.load_state_dict(theirs)
    pair.plain.load_state_dict(ours)


def replace_a_moment(pair):
    for params, optimizer in pair.both():
        state, key = first_moment(optimizer, params[1])
        if key:
            state[key] = state[key] * 0.5


def repoint_a_moment(pair):
    for params, optimizer in pair.both():
        state, key = first_moment(optimizer, params[5])
        if key:
            state[key].data = state[key] * 2


def rewind_a_count(pair):
    for params, optimizer in pair.both():
        optimizer.state.get(params[1], {}).get("step", torch.zeros(())).fill_(1)


def forget_a_state(pair):
    for params, optimizer in pair.both():
        if not isinstance(optimizer, optim.Adagrad):  # it would never make the state again
            optimizer.state.pop(params[0], None)


def replace_a_weight(pair):
    for params, _ in pair.both():
        params[0].data = params[0].data * 0.5


def freeze_or_unfreeze(pair):
    for params, _ in pair.both():
        params[1].requires_grad_(not params[1].requires_grad)


def edit_the_rate(pair):
    for _, optimizer in pair.both():
        optimizer.param_groups[1]["lr"] *= 0.5


EDITS = [
    swap_states,
    replace_a_moment,
    repoint_a_moment,
    rewind_a_count,
    forget_a_state,
    replace_a_weight,
    freeze_or_unfreeze,
    edit_the_rate,
]
ROUND = st.tuples(
    st.sampled_from([None, *EDITS]),
    st.sets(st.integers(0, 22), max_size=3),
    st.sampled_from(["fuse_step", "fuse_step", "step"]),
)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(OPTIMIZERS), st.lists(ROUND, min_size=3, max_size=8))
def test_any_sequence_of_steps_and_edits_gives_the_plain_result(optimizer, rounds):
    pair = Pair(*optimizer, check_flatten=False)
    for edit, missing, method in rounds:
        if edit:
            edit(pair)
        pair.step(missing, method)


@shardwise.register_elementwise
class Counting(optim.Optimizer):
    """Keeps counts in every place that a class can, and replaces its moment at each step."""

    sizes = ()

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1, "count": 0})
        self.count = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.count += 1
        self.state["count"] = self.state.get("count", 0) + 1
        for group in self.param_groups:
            group["count"] += 1
            for param in group["params"]:
                if param.grad is not None:
                    Counting.sizes += (param.numel(),)
                    state = self.state[param]
                    state["step"] = state.get("step", 0) + 1
                    state["mean"] = state.get("mean", 0) * 0.5 + param.grad
                    counts = self.count + self.state["count"] + group["count"] + state["step"]
                    param.sub_(state["mean"], alpha=group["lr"] / counts)


def test_a_registered_class_counts_each_update_once():
    pair = Pair(Counting)
    for missing in [(), {1}, (), {0, 5}, ()]:
        pair.step(missing)
    assert pair.fused.count == 5


@shardwise.register_elementwise
class CountingInPlace(Counting):
    """Its counts are tensors, which `+=` writes."""

    def __init__(self, params):
        super().__init__(params)
        self.count, self.state["count"] = torch.tensor(0), torch.tensor(0)
        for group in self.param_groups:
            group["count"] = torch.tensor(0)

    def step(self, closure=None):
        self.state["count"] += 1
        super().step()


def test_counts_that_are_written_in_place_advance_once():
    pair = Pair(CountingInPlace)
    for missing in [(), {1}, ()]:
        pair.step(missing)
    assert pair.fused.count == pair.fused.param_groups[0]["count"] == 3


def sizes_stepped(params, optimizer):
    for param in params:
        param.grad = torch.ones_like(param)
    Counting.sizes = ()
    optimizer.fuse_step()
    return sorted(Counting.sizes)


def vectors(count=6):
    torch.manual_seed(0)
    return [nn.Parameter(torch.randn(8)) for _ in range(count)]


def test_small_tensors_are_stepped_as_one_after_any_change():
    params = vectors()
    params[5].requires_grad_(False)
    optimizer = fuse_optimizer(Counting(params))
    assert sizes_stepped(params[:5], optimizer) == [40]
    optimizer.zero_grad()
    optimizer.step()
    optimizer.load_state_dict(reload(optimizer))
    assert sizes_stepped(params[:5], optimizer) == [40]
    optimizer.state.clear()
    params[5].requires_grad_()
    optimizer.add_param_group({"params": (more := vectors(2))})
    assert sizes_stepped(params + more, optimizer) == [16, 48]


def in_one_buffer():
    torch.manual_seed(0)
    return [nn.Parameter(part.view(2, -1)) for part in torch.randn(60).split([6, 10, 8] * 2 + [12])]


@pytest.mark.parametrize("do_flatten", [False, True])
def test_parameters_in_a_buffer_of_the_user_are_fused_where_they_lie(do_flatten):
    pair = Pair(make=in_one_buffer, do_flatten=do_flatten)
    pair.step()
    pair.step(missing={1})
    params = in_one_buffer()
    addresses = [param.data_ptr() for param in params]
    optimizer = fuse_optimizer(Counting(params[:2] + params[3:]), do_flatten)
    assert sizes_stepped(params, optimizer) == [16, 36]
    assert [param.data_ptr() for param in params] == addresses


def test_without_flattening_nothing_moves():
    params = vectors()
    addresses = [param.data_ptr() for param in params]
    assert sizes_stepped(params, fuse_optimizer(Counting(params), do_flatten=False)) == [8] * 6
    assert [param.data_ptr() for param in params] == addresses


def test_parameters_that_share_memory_stay_tied():
    def tied():
        params = vectors()
        params[1].data = params[0].data
        return params

    pair = Pair(optim.SGD, make=tied)
    pair.step()
    assert pair.params[0].data_ptr() == pair.params[1].data_ptr()


@pytest.mark.parametrize("check_flatten", [True, False])
def test_converting_the_model_after_fusing_warns_and_works(check_flatten):
    pair = Pair(optim.SGD, check_flatten=check_flatten)
    for param in pair.params + pair.expected:
        param.data = param.data.double()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pair.step()
        pair.step()
    assert [("contiguous" in str(w.message), w.filename) for w in caught] == [
        (True, __file__)
    ] * check_flatten


@pytest.mark.parametrize("kind", [optim.Adafactor, optim.Muon, type("Own", (optim.SGD,), {})])
def test_an_optimizer_that_is_not_element_wise_stays_unfused(kind):
    def matrices():
        return [nn.Parameter(param.detach().view(2, 4)) for param in vectors()]

    pair = Pair(kind, make=matrices)
    addresses = [param.data_ptr() for param in pair.params]
    pair.step()
    pair.step()
    assert is_fused_optimizer(pair.fused)
    assert [param.data_ptr() for param in pair.params] == addresses


def test_sparse_gradients_and_named_parameters():
    def train(fuse):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 3), nn.Linear(3, 2))
        optimizer = optim.SGD(model.named_parameters(), lr=0.1)
        step = fuse_optimizer(optimizer).fuse_step if fuse else optimizer.step
        for index in range(3):
            optimizer.zero_grad()
            model(torch.tensor([index, 5])).square().sum().backward()
            step()
        return list(model.parameters()), optimizer.param_groups[0]["param_names"]

    (ours, names), (theirs, expected) = train(True), train(False)
    assert_close(ours, theirs)
    assert names == expected


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_loop_with_a_closure_a_scheduler_and_hooks(set_to_none):
    def train(fuse):
        model, events = make_model(), []
        optimizer = optim.Adam(model.parameters(), lr=0.1)
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)
        optimizer.register_step_pre_hook(lambda *_: events.append(-1.0))
        optimizer.register_step_post_hook(lambda *_: events.append(-2.0))
        if fuse:
            fuse_optimizer(optimizer)

        def closure():
            optimizer.zero_grad(**{"set_grads_to_None" if fuse else "set_to_none": set_to_none})
            (loss := square_loss(model, len(events), 0)).backward()
            return loss

        for _ in range(5):
            with torch.no_grad():
                loss = fuse_step(optimizer, closure) if fuse else optimizer.step(closure)
            events.append(loss.item())
            scheduler.step()
        return events, [(param, param.grad) for param in model.parameters()]

    assert_close(train(True), train(False))


def test_a_graph_that_saved_the_old_weights_is_refused():
    model = make_model()
    optimizer = fuse_optimizer(optim.SGD(model.parameters()))
    loss = square_loss(model, 0, 0)
    loss.backward(retain_graph=True)
    optimizer.fuse_step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_copy_is_a_plain_optimizer_and_one_tensor_saves_alone():
    pair = Pair()
    pair.step()
    pair.step()
    twin = copy.deepcopy(pair.fused)
    assert not is_fused_optimizer(twin)
    assert_close(twin.state_dict()["state"], pair.plain.state_dict()["state"])
    for tensor in [pair.params[1], *pair.fused.state[pair.params[1]].values()]:
        assert tensor.untyped_storage().nbytes() == tensor.nbytes


def test_misuse_names_the_fix():
    optimizer = optim.SGD(vectors())
    assert not is_fused_optimizer(optimizer)
    with pytest.raises(RuntimeError, match="Call fuse_optimizer"):
        fuse_step(optimizer)
    with pytest.raises(TypeError, match="built torch optimizer"):
        fuse_optimizer(optim.SGD)
    fuse_optimizer(optimizer)
    with pytest.raises(RuntimeError, match="fused already"):
        fuse_optimizer(optimizer)
    shardwise.shard_optimizer(optimizer)
    with pytest.raises(RuntimeError, match="Use the optimizer that shard_optimizer returned"):
        optimizer.fuse_step()


def test_sharding_a_fused_optimizer_frees_its_flat_buffers():
    optimizer = fuse_optimizer(optim.SGD(vectors()))
    buffers = weakref.ref(optimizer.fuse_step._fusion)
    shardwise.shard_optimizer(optimizer).step()
    assert buffers() is None


def trains_on_ranks(how):
    model, reference = make_model(), make_model()
    optimizer, plain = (optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in (model, reference))
    wrapped = model
    if how == "ddp":
        wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    elif how == "sharded":
        optimizer = shardwise.shard_optimizer(optimizer)
    else:
        optimizer = shardwise.shard_optimizer(fuse_optimizer(optimizer))
    assert fuse_optimizer(optimizer) is optimizer
    for step in range(4):
        optimizer.zero_grad()
        square_loss(wrapped, step, this_rank()).backward()
        optimizer.step() if step == 2 else optimizer.fuse_step()
        plain.zero_grad()
        reference_backward(reference, step)
        plain.step()
    assert_matches(model, reference)


@pytest.mark.parametrize("how", ["ddp", "sharded", "fused, then sharded"])
def test_on_several_ranks(pool, how):
    pool.run(trains_on_ranks, how)


def test_the_example_learns(capsys):
    runpy.run_path(str(ROOT / "examples" / "bagua_fuse.py"))
    first, *_, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert last < first / 2


def test_the_benchmark_compares_equal_results():
    for case in CASES:
        assert measure(*case, tensors=5, elements=3, steps=1)["speed_up"] > 0


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS[:6])
def test_on_a_gpu(kind, options):
    pair = Pair(kind, options, lambda: [nn.Parameter(p.detach().cuda()) for p in assorted()])
    for method in ["fuse_step", "step", "fuse_step", "fuse_step"]:
        pair.step(method=method)
