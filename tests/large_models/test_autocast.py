"""Under autocast, blocks travel in 16 bits where that changes no bit of the result."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import shardwise
from shardwise._stage3.gather import Gatherer
from tests.large_models.support import Block, Net, no_lone_reads
from tests.support.graces import graces
from tests.support.reference import batch, this_rank

BF16, FP32 = torch.bfloat16, torch.float32


class Twice(Block):
    """Autocast shares one cast between the uses, and so sums their gradients in 16 bits."""

    def forward(self, x):
        return super().forward(super().forward(x))


class Convolves(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 2, 3, padding=1).to(memory_format=torch.channels_last)
        self.mix = nn.Parameter(torch.randn(7, 7) / 4)

    def forward(self, x):
        return self.conv(x[None, None]).mean((0, 1)) @ self.mix


class Routes(Block):
    """As a mixture's router does, it keeps one layer in fp32."""

    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            hidden = self.up(x.float())
        return x + self.down(hidden.tanh())


class Embeds(Block):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 7)

    def forward(self, x):
        return super().forward(x + self.table(torch.arange(4, device=x.device)))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(7, 7), nn.Linear(7, 7)
        self.head.weight = self.table.weight

    def forward(self, x):
        return self.head(x + self.table(torch.arange(4, device=x.device))).tanh()


class AddsUnsaved(Block):
    """Autograd saves nothing of its second use of a weight, so the forecast is wrong."""

    def forward(self, x):
        return super().forward(x) + self.up.weight[0]


class Changes(Block):
    """From the time that it is told to, it uses a weight exactly."""

    is_exact = False

    def forward(self, x):
        with torch.autocast(x.device.type, enabled=not self.is_exact):
            return super().forward(x.float())


def _selective(block, x):
    saved = [torch.ops.aten.addmm.default, torch.ops.aten._to_copy.default]
    contexts = partial(create_selective_checkpoint_contexts, saved, True)
    return checkpoint(block, x, use_reentrant=False, context_fn=contexts)


CALLS = {
    "plain": lambda block, x: block(x),
    "checkpointed": partial(checkpoint, use_reentrant=False),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "selective": _selective,
}


@contextmanager
def gathers():
    """Lists the block and the dtype of each all-gather that this rank takes part in."""
    found, launch = [], Gatherer._launch

    def spy(self, router, buffer):
        found.append((buffer.weights[0].block.number, buffer.dtype))
        launch(self, router, buffer)

    with mock.patch.object(Gatherer, "_launch", spy):
        yield found


def train(options, block, call="plain", before_step=lambda model, step: None, device="cpu"):
    """Returns the losses and weights, and the last step's gathers of the model's first block."""
    model, losses = Net(block=block).to(device), []
    optimizer = shardwise.ShardedOptimizer(
        model.parameters(), torch.optim.SGD, lr=0.1, module=model, **options
    )
    for step in range(8):
        before_step(model, step)
        with gathers() as gathered:
            with torch.autocast(torch.device(device).type, BF16):
                output = model(batch(step, this_rank()).to(device), call=CALLS[call])
            losses.append(output.float().square().mean())
            losses[-1].backward()
        optimizer.step(), optimizer.zero_grad()
    own = getattr(next(p for p in model.blocks[0].parameters() if p.dim() > 1), "sharded_weight", 0)
    dtypes = {dtype for number, dtype in gathered if own and number == own.block.number}
    return [losses, {name: each.cpu() for name, each in model.state_dict().items()}], dtypes


def same_as_stage_2(block, options, **job):
    """Stage 2 runs autocast on ordinary parameters. Returns the dtypes that a block travels in."""
    expected, _ = train({"stage": 2}, block, **job)
    result, dtypes = train({"stage": 3, **options}, block, **job)
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    return dtypes


def _without_lone_reads(*args, **kwargs):
    with no_lone_reads():
        return same_as_stage_2(*args, **kwargs)


@pytest.mark.parametrize("transport", ["shared_memory", "point_to_point"])
@pytest.mark.parametrize(
    ("block", "dtype"),
    [(Block, BF16), (Twice, BF16), (Convolves, BF16)]
    + [(block, FP32) for block in (Routes, Embeds, Tied, AddsUnsaved)],
)
def test_a_block_travels_rounded_only_if_autocast_rounds_it(pool2, block, dtype, transport):
    assert pool2.run(_without_lone_reads, block, {"transport": transport}) == [{dtype}] * 2


@pytest.mark.parametrize("call", list(CALLS)[1:])
def test_with_activation_checkpointing(pool2, call):
    assert pool2.run(_without_lone_reads, Block, {}, call=call) == [{BF16}] * 2


@pytest.mark.parametrize("option", [{"offload_parameters": True}, {"reshard_after_forward": False}])
def test_with_other_options(pool2, option):
    assert pool2.run(_without_lone_reads, Block, option) == [{BF16}] * 2


def _exact_from_step_4(ranks, model, step):
    model.blocks[0].is_exact = step >= 4 and this_rank() in ranks


@pytest.mark.parametrize("ranks", [(0, 1), (1,)], ids=str)
def test_a_block_that_comes_to_need_exact_weights_gets_them_and_travels_once(pool2, ranks):
    change = partial(_exact_from_step_4, ranks)
    assert pool2.run(same_as_stage_2, Changes, {}, before_step=change) == [{FP32}] * 2


def _evaluate_alone(model, step):
    """With and without autocast, between steps whose blocks travel rounded."""
    if step == 5:
        with graces(0.05), torch.no_grad():
            for enabled in (True, False) if this_rank() == 0 else ():
                with torch.autocast("cpu", BF16, enabled=enabled):
                    model.outputs.append(model(batch(0, 0)))
            dist.barrier()


def _outputs_alone(stage):
    with mock.patch.object(Net, "outputs", [], create=True) as outputs:
        train({"stage": stage}, Block, before_step=_evaluate_alone)
    return outputs


def test_one_rank_runs_the_model_alone(pool2):
    ours, expected = (pool2.run(_outputs_alone, stage)[0] for stage in (3, 2))
    assert [each.dtype for each in ours] == [BF16, FP32]
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


def _penalised(stage):
    """Two graphs hold a block's buffer while it is gathered there again."""
    model, found = Net(), []
    optimizer = shardwise.ShardedOptimizer(
        model.parameters(), torch.optim.SGD, lr=0.1, stage=stage, module=model
    )
    for step in range(4):
        inputs = batch(step, this_rank()).requires_grad_()
        forward = torch.autocast("cpu", BF16)(model.__call__)
        outputs = [forward(inputs * scale).float().sum() for scale in (1, 2)]
        slopes = [torch.autograd.grad(each, inputs, create_graph=True)[0] for each in outputs]
        found.append(sum(each.square().sum() for each in slopes))
        found[-1].backward()
        optimizer.step(), optimizer.zero_grad()
    return found


def test_a_gradient_penalty(pool2):
    torch.testing.assert_close(*(pool2.run(_penalised, stage) for stage in (3, 2)), rtol=0, atol=0)


def _compiled():
    return torch.compile(Block(), backend="eager", fullgraph=True)


def _compile_from_step_4(model, step):
    if step == 4:
        model.blocks[0].forward = torch.compile(model.blocks[0].forward, backend="eager")


def _compiled_late():
    return same_as_stage_2(Block, {}, before_step=_compile_from_step_4)


def _compiled_first():
    return same_as_stage_2(_compiled, {})


@pytest.mark.parametrize("job", [_compiled_first, _compiled_late])
def test_a_compiled_block_travels_exactly(pool2, job):
    assert pool2.run(job) == [{FP32}] * 2


def _compiled_as_a_whole(stage):
    """One frame, `Linear.forward`, is compiled for each of the shapes."""
    torch.manual_seed(0), torch.compiler.reset()
    model = nn.Sequential(nn.Linear(7, 13), nn.Tanh(), nn.Linear(13, 5), nn.Linear(5, 3))
    optimizer = shardwise.shard_optimizer(
        torch.optim.SGD(model.parameters(), lr=0.1), stage=stage, module=model
    )
    compiled = torch.compile(model, backend="aot_eager")
    for step in range(4):
        with torch.autocast("cpu"):
            loss = compiled(torch.full((4, 7), step + this_rank() / 3)).float().square().mean()
        loss.backward(), optimizer.step(), optimizer.zero_grad()
    return [param.detach().clone() for param in model.parameters()]


def test_a_model_that_is_compiled_as_a_whole(pool2):
    results = (pool2.run(_compiled_as_a_whole, stage) for stage in (3, 2))
    torch.testing.assert_close(*results, rtol=0, atol=0)
