"""With `overlap_gather`, a step returns early, and no reader can tell."""

import copy
import gc
import io
import pickle
import threading
import time
import warnings
import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch._dynamo.testing import CompileCounter
from torch.distributed.algorithms import Join
from torch.testing._internal.logging_tensor import LoggingTensorMode, capture_logs
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise._comm.group import PeerError
from shardwise._comm.router import Router
from tests.core.pair import Pair
from tests.core.test_hosts import on_hosts
from tests.core.test_optimizers import Lamb
from tests.support.reference import assert_close, batch, make_model, square_loss, this_rank


def overlapping(*args, model=None, options=None, **kwargs):
    model = make_model() if model is None else model
    options = {"overlap_gather": True, "module": model, **(options or {})}
    return Pair(*args, model=model, options=options, **kwargs)


@contextmanager
def slow_link(before=lambda: time.sleep(0.005)):
    """Only for gathers that go on beside the script, which it lists."""
    start_gather, gathers = Router.start_gather, []

    def delayed(*args):
        if threading.current_thread() is not threading.main_thread():
            gathers.append(before())
        start_gather(*args)

    with mock.patch.object(Router, "start_gather", delayed):
        yield gathers


def step(pair):
    pair.zero_grad()
    pair.backward()
    pair.plain.step()
    pair.optimizer.step()


def is_under_way(pair):
    return any(type(param) is not nn.Parameter for param in pair.model.parameters())


def run_returning_early(ddp):
    pair, is_open = overlapping(optim.AdamW, ddp=ddp).train(1), threading.Event()
    with slow_link(lambda: is_open.wait(60) or pytest.fail("step waited")):
        step(pair)
        pair.zero_grad()
        pair.model.zero_grad()
        assert [p.shape for p in pair.model.parameters()] and is_under_way(pair)
        is_open.set()
        pair.model[0](batch(0, 0))
        assert type(pair.model[0].weight) is nn.Parameter and is_under_way(pair)
        pair.train()
    assert not is_under_way(pair)


@pytest.mark.parametrize("ddp", [None, {}], ids=["2", "ddp"])
def test_step_returns_early_and_a_block_waits_for_its_own_weights(pool, ddp):
    pool.run(run_returning_early, ddp)


def saved(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@torch.no_grad()
def written(model):
    return model[4].weight.mul_(0.5).clone()


def product(weight):
    return weight.t() @ weight


def tied(model):
    other = nn.Linear(5, 3, bias=False)
    other.weight.data = model[4].weight
    return saved(other)


def tied_and_copied(model):
    """No kernel runs on the alias before it is pickled or copied."""
    other = torch.empty(0)
    other.data = model[4].weight
    return pickle.loads(pickle.dumps(other)), copy.deepcopy(other)


READS = [
    lambda model: model[4].weight.data.clone(),
    lambda model: model[4].weight.T + 0,
    lambda model: nn.Parameter(model[4].weight) + 0,
    lambda model: model[4].weight.tolist(),
    lambda model: torch.cat([param.view(-1) for param in model.parameters()]).detach(),
    lambda model: torch._foreach_norm(list(model.parameters())),
    lambda model: model[4].forward(torch.ones(5)),
    lambda model: torch.inference_mode()(model)(batch(0, 0)),
    lambda model: copy.deepcopy(model)(batch(0, 0)),
    lambda model: pickle.loads(pickle.dumps(model))(batch(0, 0)),
    lambda model: torch.jit.script(model)(batch(0, 0)).detach(),
    lambda model: model.double().float()[4].weight + 0,
    # These get past `__torch_function__`.
    lambda model: torch.tensor(model[4].weight),
    lambda model: torch.as_tensor(model[4].weight, dtype=torch.float64),
    lambda model: torch.autograd.Variable(model[4].weight).numpy().copy(),
    lambda model: model[4].weight.as_subclass(torch.Tensor).detach().numpy().copy(),
    lambda model: torch.no_grad()(torch.empty(0).set_)(model[4].weight) + 0,
    lambda model: torch.jit.script(product)(model[4].weight),
    tied,
    tied_and_copied,
    torch.inference_mode()(tied_and_copied),
    saved,
    written,
]


def run_reads():
    for read in READS:
        pair = overlapping().train(1)
        with slow_link():
            step(pair)
            assert is_under_way(pair)
            if this_rank() == 0 or read is written:
                assert_close(read(pair.model), read(pair.reference))
            dist.barrier()
            pair.train(1)


def test_any_read_on_any_rank_gets_the_new_weights(pool2):
    pool2.run(run_reads)


def run_negated_views():
    """Those that are really negated must stay so."""
    overlapping().train(2)
    values = torch.tensor([1 + 2j])
    assert values.conj().imag.detach().clone().item() == -2
    assert torch.compile(lambda z: z.conj().imag.detach() + 0, backend="aot_eager")(values) == -2


def test_other_lazily_negated_tensors(pool2):
    pool2.run(run_negated_views)


def run_other_assignments():
    """The guard sees every assignment to `.data`, and must leave the others as they were."""
    overlapping().train(2)
    tensor, pair = torch.zeros(2), TwoTensor(torch.zeros(2), torch.zeros(2))
    with LoggingTensorMode(), capture_logs(is_mode=True) as dispatched:
        tensor.data = pair.a
    assert not dispatched
    pair.data = TwoTensor(torch.ones(2), torch.ones(2))
    nn.Linear(2, 2, device="meta").double()
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        tensor.data = torch.zeros(2).to_sparse()


def test_other_assignments_to_data(pool2):
    pool2.run(run_other_assignments)


def run_aliases():
    pair = overlapping().train(1)
    ours, theirs = (model.state_dict() for model, _ in pair.sides)
    with slow_link():
        with pytest.warns(UserWarning, match="overlap_gather has little effect.*state_dict"):
            step(pair)
        assert_close(ours, theirs)
        del ours
        step(pair)
        assert is_under_way(pair)
        pair.check()


def test_step_waits_for_weights_that_have_aliases(pool2):
    pool2.run(run_aliases)


class Unusual(nn.Module):
    """With a weight of its own, one that is tied, one that it never calls, and recomputation."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.scale, self.uncalled = nn.Parameter(torch.ones(7)), nn.Linear(7, 7)
        self.blocks = nn.ModuleList(nn.Linear(7, 7) for _ in range(8))
        self.blocks[5].weight = self.blocks[1].weight

    def forward(self, hidden):
        hidden = hidden * self.scale @ self.uncalled.weight
        for block in self.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=True).tanh()
        return hidden


class Block(nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden).tanh()


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block(7, 7) for _ in range(6))

    def forward(self, hidden):
        for block in self.blocks:
            hidden = block(hidden)
        return hidden


def run_training(optimizer_class, model, options):
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", module="torch")
    pair = overlapping(optimizer_class, model=model(), options=options)
    with slow_link():
        for _ in range(3):
            step(pair)
        was_under_way = is_under_way(pair)
        pair.check_state()
        pair.train(1)
    return was_under_way


@pytest.mark.parametrize(
    ("optimizer_class", "model", "options"),
    [
        (optim.AdamW, Unusual, {}),
        (Lamb, make_model, {"transport": "native"}),
        (optim.AdamW, make_model, {"transport": "point_to_point", "offload_optimizer": True}),
    ],
)
def test_training(pool2, optimizer_class, model, options):
    assert pool2.run(run_training, optimizer_class, model, options) == [True] * 2


def run_across_hosts():
    with on_hosts([0, 1, 0, 1]):
        return run_training(optim.SGD, make_model, {"process_group": dist.new_group()})


def test_across_hosts(pool4):
    assert pool4.run(run_across_hosts) == [True] * 4


def run_two_optimizers():
    """They share the transport, and the first block's call."""
    model, reference = make_model(), make_model()
    options = {"overlap_gather": True, "module": model, "bucket_cap_mb": 1e-4}
    halves = list(model.parameters())[::2], list(model.parameters())[1::2]
    ours = [shardwise.ShardedOptimizer(half, optim.SGD, lr=0.1, **options) for half in halves]
    with slow_link():
        for each, optimizers in (
            (model, ours),
            (reference, [optim.SGD(reference.parameters(), 0.1)]),
        ):
            for number in range(4):
                square_loss(each, number, 0).backward()
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
        for optimizer in ours:
            optimizer.close()
    assert_close(list(model.parameters()), list(reference.parameters()))
    assert [set(vars(each)) for each in model] == [set(vars(each)) for each in reference]


def test_two_optimizers_on_one_model_leave_no_trace(pool2):
    pool2.run(run_two_optimizers)


def run_compiled(whole):
    torch.compiler.reset()
    counter, pair = CompileCounter(), overlapping(model=Deep())
    for module in [pair.model] if whole else pair.model.blocks:
        module.compile(backend=counter, fullgraph=True)
    with slow_link(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step(pair)
        frames = counter.frame_count
        for _ in range(4):
            step(pair)
        was_under_way = is_under_way(pair)
        pair.check()
    told = sum("overlap_gather has little effect" in str(each.message) for each in caught)
    return was_under_way, told, counter.frame_count - frames


@pytest.mark.parametrize(("whole", "expected"), [(False, (True, 0, 0)), (True, (False, 1, 0))])
def test_compiled_blocks_overlap_and_a_compiled_model_is_told_once(pool2, whole, expected):
    assert pool2.run(run_compiled, whole) == [expected] * 2


def run_compiled_late():
    torch.compiler.reset()
    pair = overlapping(model=Deep()).train(1)
    with slow_link():
        step(pair)
        weight, expected = (model.blocks[-1].weight for model, _ in pair.sides)
        assert_close(torch.compile(lambda: 2 * weight, backend="aot_eager")(), 2 * expected)
        step(pair)
        pair.wrapped = torch.compile(pair.model, backend="aot_eager")
        pair.train(3)


def test_compiling_while_a_gather_is_under_way(pool2):
    pool2.run(run_compiled_late)


def run_joined():
    weights = []
    for overlaps in False, True:
        pair = overlapping(options={"overlap_gather": overlaps})
        with slow_link(), Join([pair.optimizer]):
            for _ in range(2 + 3 * this_rank()):
                step(pair)
        weights.append([param.detach().clone() for param in pair.model.parameters()])
    assert_close(*weights)


def test_uneven_inputs(pool2):
    pool2.run(run_joined)


def run_dropped():
    pair = overlapping().train(1)
    with slow_link():
        step(pair)
        weight, expected = pair.model[4].weight, pair.reference[4].weight
        model = weakref.ref(pair.model)
        pair.model.optimizer = pair.optimizer  # as a LightningModule has it, through its trainer
        del pair
        gc.collect()
        gc.collect()  # what the optimizer's finalizer held
        assert model() is None
        assert_close(weight + 0, expected + 0)


def test_a_weight_that_outlives_its_model_and_optimizer(pool2):
    pool2.run(run_dropped)


def run_failed():
    pair = overlapping(optim.Adam, options={"process_group": dist.new_group()}).train(1)
    is_open = threading.Event()

    def fail():
        is_open.wait(60)
        raise PeerError("rank 7 is gone")

    with slow_link(fail):
        step(pair)
        is_open.set()
        with pytest.raises(RuntimeError, match=r"step.*failed.*rank 7 is gone"):
            pair.model(batch(0, 0))
    with pytest.raises(RuntimeError, match="did not finish"):
        pair.optimizer.state_dict()


def test_a_gather_that_fails_raises_in_its_reader(pool2):
    pool2.run(run_failed)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"overlap_gather": True}, ValueError, "pass module=model"),
        ({"overlap_gather": True, "module": nn.Linear(1, 1)}, ValueError, "holds none"),
        ({"overlap_gather": "yes"}, TypeError, "True, False or None"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        Pair(options=options)
