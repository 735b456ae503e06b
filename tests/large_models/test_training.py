"""Stage 3 against the reference, with no change to the model."""

import copy
import gc
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import shardwise
from shardwise.integration import is_sharded
from tests.large_models.support import (
    Block,
    Net,
    loss_with,
    no_lone_reads,
    small_stage_3,
    stage_3,
    whole_weights,
)
from tests.support.graces import graces
from tests.support.reference import (
    assert_close,
    assert_matches,
    batch,
    reference_backward,
    square_loss,
    this_rank,
    world_size,
)


@pytest.fixture(params=[3, 4], ids=["3ranks", "4ranks"])
def ranks(request):
    return request.getfixturevalue(f"pool{request.param}")


def _matrices(model):
    return [param for param in model.parameters() if param.dim() == 2]


def _train_class(name, transport):
    groups = _matrices if name == "Muon" else nn.Module.parameters
    with no_lone_reads():
        pair = stage_3(getattr(torch.optim, name), groups=groups, options={"transport": transport})
        if name == "Muon":  # its steps are in bfloat16, so it gets the very same gradients
            for _ in range(3):
                pair.backward()
                for ours, theirs in zip(*map(_matrices, (pair.model, pair.reference)), strict=True):
                    assert_close(ours.grad, theirs.grad)
                    theirs.grad = ours.grad.clone()
                pair.step(), pair.zero_grad()
            pair.check()
        else:
            pair.train(between=lambda: pair.clip(0.5))
        pair.check_state()
    assert pair.optimizer.stage == 3


@pytest.mark.parametrize("transport", ["auto", "point_to_point", "native"])
@pytest.mark.parametrize("name", ["SGD", "AdamW", "Adagrad", "Adafactor", "Muon"])
def test_classes(pool3, name, transport):
    pool3.run(_train_class, name, transport)


def _holds_a_share():
    model = Net(block=partial(Block, 64))
    model.blocks[0].requires_grad_(False)
    before = [(name, id(p), p.shape, p.dtype, p.stride()) for name, p in model.named_parameters()]
    total = sum(param.nbytes for param in model.parameters())
    vectors = sum(param.nbytes for param in model.parameters() if param.dim() < 2)
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer = shardwise.ShardedOptimizer(trained, torch.optim.AdamW, stage=3, module=model)
    assert before == [(n, id(p), p.shape, p.dtype, p.stride()) for n, p in model.named_parameters()]
    assert all(isinstance(param, nn.Parameter) for param in model.parameters())
    assert whole_weights(model) == []
    report = optimizer.memory_report()
    assert (report.stage, report.unsharded.parameters) == (3, total)
    assert 0 <= report.sharded.parameters - vectors - (total - vectors) / world_size() < 200


def test_each_rank_holds_a_share_and_the_parameters_stay(ranks):
    ranks.run(_holds_a_share)


class Tied(Net):
    def __init__(self):
        super().__init__()
        self.blocks[2].up.weight = self.blocks[0].up.weight
        self.last = nn.Linear(7, 7)
        self.last.weight = self.first.weight

    def forward(self, x):
        return super().forward(self.last(x))


class Outside(Net):
    def forward(self, x):
        x = functional.linear(x @ self.blocks[3].up.weight.T, self.blocks[1].down.weight)
        return super().forward(x + self.blocks[2].up.weight[:4]) + self.blocks[0].up.weight.mean()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.LSTM(7, 5, 2, bidirectional=True), nn.GRU(10, 3)])

    def forward(self, x):
        self.layers[0].flatten_parameters()
        return self.layers[1](self.layers[0](x)[0])[0]


def convolutions():
    layers = nn.Conv2d(2, 3, 2), nn.GroupNorm(1, 3), nn.ConvTranspose2d(3, 2, 2)
    image = nn.Linear(7, 18), nn.Unflatten(1, (2, 3, 3))
    return nn.Sequential(*image, *layers).to(memory_format=torch.channels_last)


def attention():
    layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.Linear(7, 8), nn.Unflatten(0, (2, 2)), nn.TransformerEncoder(layer, 2))


def parametrized():
    model = Net()
    nn.utils.parametrizations.weight_norm(model.first)
    nn.utils.parametrizations.weight_norm(model.blocks[1].up)
    return model


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(context, grad):
        x, weight = context.saved_tensors
        return grad @ weight, grad.T @ x


class OwnFunction(Net):
    def forward(self, x):
        x = Product.apply(Product.apply(x, self.first.weight), self.blocks[0].up.weight)
        return super().forward(Product.apply(x, self.blocks[1].down.weight))


class Clamped(Block):
    def forward(self, x):
        self.up.weight.data.clamp_(-0.2, 0.2)
        return super().forward(x)


class WritesUnseen(Block):
    def forward(self, x):
        if self.training:
            self.up.weight[0].data.clamp_(-0.01, 0.01)
            self.down.weight.detach().numpy()[1] = 0.1
        return super().forward(x)


class KeepsAView(Block):
    def forward(self, x):
        self.kept = getattr(self, "kept", self.up.weight.detach().t())
        return super().forward(x) + (x @ self.kept).mean()


MODELS = {
    "tied": Tied,
    "outside": Outside,
    "recurrent": Recurrent,
    "convolutions": convolutions,
    "attention": attention,
    "parametrized": parametrized,
    "own function": OwnFunction,
    "a write in forward": partial(Net, block=Clamped),
    "writes that move no version": partial(Net, block=WritesUnseen),
    "a view kept from forward": partial(Net, block=KeepsAView),
}


def _train_model(name):
    torch.manual_seed(0)
    with no_lone_reads():
        stage_3(model=MODELS[name](), momentum=0.9).train()


@pytest.mark.parametrize("name", MODELS)
def test_models(ranks, name):
    ranks.run(_train_model, name)


def _parts(block, x, reentrant):
    def first(x):
        x = block.norm(x)
        return (block.up(x) + Product.apply(x, block.up.weight)).tanh()

    return x + block.down(checkpoint(first, x, use_reentrant=reentrant))


class CheckpointsInside(Block):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant

    def forward(self, x):
        return _parts(self, x, self.reentrant)


class SharesWithTheRoot(Net):
    def __init__(self, **options):
        super().__init__(depth=3, **options)
        self.blocks[1].up.weight = self.extra = nn.Parameter(torch.randn(11, 7) / 3)


def _checkpointed(where, reentrant, frozen):
    def around(block, x):
        return checkpoint(block, x, use_reentrant=reentrant)

    block = partial(CheckpointsInside, reentrant) if where in ("inside", "both") else Block
    model, loss = SharesWithTheRoot(block=block), square_loss
    model.blocks.requires_grad_(not frozen)
    if where != "inside":
        call = partial(_parts, reentrant=reentrant) if where == "parts" else around
        loss = loss_with(call=lambda *_: call)
    with no_lone_reads():
        small_stage_3(model=model, loss=loss).train()


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("where", ["around", "inside", "both", "parts"])
def test_activation_checkpointing(pool3, pool4, where, reentrant, frozen):
    (pool3 if reentrant == frozen else pool4).run(_checkpointed, where, reentrant, frozen)


def _selective(policy, where):
    def call(block, x):
        # Its weight is whole for the forward pass, and gathered for one operation in the second.
        def run(x):
            x = block(x) if where == "around" else block.down(block.up(x))
            return x @ model.first.weight.to(x.dtype).as_strided((7, 7), (7, 1))

        model = next(m for m, _ in pair.sides if block in list(m.blocks))
        contexts = partial(create_selective_checkpoint_contexts, lambda *_, **__: policy)
        return checkpoint(run, x, use_reentrant=False, context_fn=contexts)

    def loss(model, step, rank):
        return model(batch(step, rank), range(rank % 3, 4), call).square().mean()

    pair = stage_3(loss=loss)
    with no_lone_reads():
        pair.train()


@pytest.mark.parametrize("policy", [CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_RECOMPUTE])
@pytest.mark.parametrize("where", ["around", "parts"])
def test_selective_checkpointing_sees_no_gather(pool3, policy, where):
    pool3.run(_selective, policy, where)


def _under(context):
    def loss(model, step, rank):
        with context():
            return square_loss(model, step, rank)

    return loss


def _autocast():
    pair = stage_3(loss=_under(partial(torch.autocast, "cpu", torch.bfloat16)))
    for step in range(3):
        pair.loss(pair.model, step, this_rank()).backward()
        for rank in range(world_size()):
            pair.loss(pair.reference, step, rank).backward()
        for param in pair.reference.parameters():
            param.grad /= world_size()
        pair.check_gradients()
        pair.step(), pair.zero_grad()
        pair.check()
        pair.reference.load_state_dict(pair.model.state_dict())  # bfloat16 would amplify rounding


def test_autocast(ranks):
    ranks.run(_autocast)


def _on_cpu():
    stage_3(loss=_under(torch.autograd.graph.save_on_cpu)).train()


def test_the_scripts_own_saved_tensor_hooks(pool3):
    pool3.run(_on_cpu)


def _live_bytes(least):
    storages = (each for each in gc.get_objects() if type(each) is torch.Tensor and each.is_cpu)
    sizes = {
        each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in storages
    }
    return sum(size for size in sizes.values() if size >= least)


def _keeps_no_weights(is_autocast):
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(12)))
    shardwise.shard_parameters(model)
    model[0].weight.sum()  # the transport makes its buffers
    gc.collect()
    before, saved = _live_bytes(2**17), []
    with (
        torch.autocast("cpu", torch.bfloat16, enabled=is_autocast),
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
    ):
        output = model(torch.ones(2, 256, requires_grad=True))
    assert saved and all(tensor.numel() <= 512 for tensor in saved)
    assert _live_bytes(2**17) - before <= 3 * 2**18
    output.sum().backward()


@pytest.mark.parametrize("is_autocast", [False, True])
def test_a_forward_pass_keeps_only_a_few_blocks(pool2, is_autocast):
    pool2.run(_keeps_no_weights, is_autocast)


def _accumulate(syncs):
    with no_lone_reads():
        pair = stage_3()
        for _ in range(2):
            for _ in range(2):
                with torch.enable_grad() if syncs else pair.optimizer.no_sync():
                    pair.backward()
            pair.backward()
            pair.step(), pair.zero_grad()
        pair.check()


@pytest.mark.parametrize("syncs", [False, True])
def test_accumulation(ranks, syncs):
    ranks.run(_accumulate, syncs)


def _different_layers(transport):
    def layers(step, rank):
        generator = torch.Generator().manual_seed(7 * step + rank)
        return torch.randint(4, ((step + 2 * rank) % 6,), generator=generator).tolist()

    with no_lone_reads():
        pair = stage_3(
            torch.optim.AdamW, loss=loss_with(layers=layers), options={"transport": transport}
        )
        pair.train(6)


@pytest.mark.parametrize("transport", ["auto", "native"])
def test_ranks_that_run_different_layers(ranks, transport):
    ranks.run(_different_layers, transport)


def _one_rank_idle():
    def loss(model, step, rank):
        return torch.zeros(()) if rank == step % 3 else square_loss(model, step, rank)

    with no_lone_reads():
        stage_3(loss=loss).train()


def test_a_rank_that_runs_nothing_serves_from_its_step(pool3):
    pool3.run(_one_rank_idle)


def _own_collective(transport):
    def loss(model, step, rank):
        x = model.first(batch(step, rank))
        x = model.blocks[0](x) if rank == step % 3 else x
        if is_sharded(model.first.weight):
            dist.barrier()
            x.register_hook(lambda _: dist.barrier())
        return model.head(model.blocks[1](x)).square().mean()

    with graces(0.05):
        stage_3(loss=loss, options={"transport": transport}).train()


@pytest.mark.parametrize("transport", ["auto", "point_to_point"])
def test_others_wait_in_the_models_own_collective(pool3, transport):
    pool3.run(_own_collective, transport)


def _compiled(how):
    torch._dynamo.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    model = Net()
    reference = copy.deepcopy(model)
    for number, block in enumerate(model.blocks) if how == "before" else ():
        model.blocks[number] = torch.compile(block, backend=backend, fullgraph=True)
    optimizer = shardwise.shard_optimizer(
        torch.optim.SGD(model.parameters(), 0.1), stage=3, module=model
    )
    for number, block in enumerate(model.blocks):
        if how == "after":
            model.blocks[number] = torch.compile(block, backend=backend)
        elif how == "in place":
            block.compile(backend=backend)
    run = torch.compile(model, backend=backend) if how == "whole" else model
    plain, counts = torch.optim.SGD(reference.parameters(), 0.1), []
    for step in range(3):
        loss = square_loss(run, step, this_rank())
        assert whole_weights(model) == []
        loss.backward()
        reference_backward(reference, step)
        for each in (optimizer, plain):
            each.step(), each.zero_grad()
        counts.append(len(graphs))
    assert_matches(model, reference)
    assert 0 < counts[0] == counts[-1]


@pytest.mark.parametrize("how", ["before", "after", "in place", "whole"])
def test_compile(pool3, how):
    pool3.run(_compiled, how)


def _penalty():
    def loss(model, step, rank):
        value = square_loss(model, step, rank)
        grads = torch.autograd.grad(value, list(model.parameters()), create_graph=True)
        return (
            value + sum(g.square().sum() for g in grads) + sum(map(torch.norm, model.parameters()))
        )

    stage_3(loss=loss, lr=0.01).train()


def test_penalties_on_gradients_and_weights(pool3):
    pool3.run(_penalty)


def _two_optimizers():
    model = Net()
    reference, sides = copy.deepcopy(model), []
    for each in (model, reference):
        blocks = _matrices(each.blocks)
        rest = [p for p in each.parameters() if all(p is not other for other in blocks)]
        sides.append([torch.optim.Adafactor(blocks), torch.optim.SGD(rest, 0.1)])
    sides[0] = [shardwise.shard_optimizer(each, stage=3, module=model) for each in sides[0]]
    for step in range(3):
        square_loss(model, step, this_rank()).backward()
        reference_backward(reference, step)
        for each in (*sides[0], *sides[1]):
            each.step(), each.zero_grad()
    assert_matches(model, reference)
    sides[0][0].close()
    assert is_sharded(model.first.weight)
    sides[0][1].close()
    assert {type(param) for param in model.parameters()} == {nn.Parameter}
    assert_matches(model, reference)


def test_two_optimizers_on_one_model(pool3):
    pool3.run(_two_optimizers)


def _unfreeze(add_group):
    model = Net()
    model.blocks[1].requires_grad_(False)
    chosen = (lambda m: [p for p in m.parameters() if p.requires_grad]) if add_group else None
    pair = stage_3(torch.optim.AdamW, model=model, groups=chosen or nn.Module.parameters).train(2)
    for model, optimizer in pair.sides:
        model.blocks[1].up.requires_grad_()
        if add_group:
            optimizer.add_param_group({"params": model.blocks[1].up.parameters()})
    pair.train().check_state()


@pytest.mark.parametrize("add_group", [False, True])
def test_unfreezing(pool3, add_group):
    pool3.run(_unfreeze, add_group)


def _sixteen_bits():
    results = []
    for stage in (2, 3):
        model = Net().bfloat16()
        optimizer = shardwise.ShardedOptimizer(
            model.parameters(), torch.optim.SGD, lr=0.1, stage=stage, module=model
        )
        for step in range(4):
            square_loss(model, step, this_rank()).backward()
            optimizer.step(), optimizer.zero_grad()
            model.head.weight.data[0] = step  # wins over its master
        results.append([(p.detach().clone(), optimizer.full_weight(p)) for p in model.parameters()])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_masters_are_those_of_stage_2(pool2):
    pool2.run(_sixteen_bits)


def _stale_graph():
    pair = stage_3()
    pair.backward()
    loss = square_loss(pair.model, 0, 0)
    pair.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    x = torch.ones(2, 7)
    loss = pair.model(x).sum()
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    pair.optimizer.close()


def test_autograds_check_on_saved_tensors_stays(pool2):
    pool2.run(_stale_graph)


def _failed_forward(error):
    def fail(block, x):
        handle = block.up.register_forward_hook(lambda *_: (_ for _ in ()).throw(error))
        with handle:
            return block(x)

    pair = stage_3().train(1)
    with pytest.raises(error):
        pair.model(batch(0, 0), call=fail)
    pair.train()
    if error is KeyboardInterrupt:  # torch calls no hook after one, so two blocks stay whole
        for module in (pair.model.blocks[0], pair.model):
            next(iter(module._forward_hooks.values()))(module, (), None)
    assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None
    pair.model(batch(0, 0))
    assert whole_weights(pair.model) == []


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_training_goes_on_after_a_forward_pass_that_raised(pool2, error):
    pool2.run(_failed_forward, error)


def _joined():
    pair = stage_3()
    with graces(0.05), torch.distributed.algorithms.Join([pair.optimizer]):
        for step in range(1 + this_rank()):
            square_loss(pair.model, step, this_rank()).backward()
            pair.optimizer.step(), pair.optimizer.zero_grad()
    for step in range(world_size()):
        for rank in range(step, world_size()):
            (square_loss(pair.reference, step, rank) / world_size()).backward()
        pair.plain.step(), pair.plain.zero_grad()
    pair.check()


def test_join(pool3):
    pool3.run(_joined)
