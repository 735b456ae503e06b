"""Tensor parallelism under the Trainer and Fabric, against one plain process on whole batches."""

import copy

import lightning
import pytest
import torch
from lightning.fabric.plugins import MixedPrecision
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler

from shardwise.adapters.lightning import FabricShardedStrategy, ShardedStrategy
from tests.lightning_adapter.support import adamw, make_fabric, make_trainer, sgd, state_elements
from tests.support.reference import assert_close, this_rank, world_size

ROWS = torch.randn(32, 7, generator=torch.Generator().manual_seed(0))
BATCH, MAX_NORM = 8, 0.5


def build(seed=0):
    """Two layers to cut, and a plain one."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(7, 12), nn.Tanh(), nn.Linear(12, 5), nn.Tanh(), nn.Linear(5, 3))


def parallelize(model, mesh):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return parallelize_module(model, mesh["tensor_parallel"], plan)


def loss_of(model, rows):
    return (model(rows) - 1).float().square().mean()


def whole(model):
    entries = model.state_dict().values()
    return [each.full_tensor() if isinstance(each, DTensor) else each.clone() for each in entries]


def plain(configure=sgd, epochs=1, accumulate=1):
    """The weights, the optimizer, and each batch's loss and each step's norm.

    The rows come in the order of a `DistributedSampler`.
    """
    model, losses, norms = build(), [], []
    optimizer = configure(model)
    orders = (torch.randperm(32, generator=torch.Generator().manual_seed(n)) for n in range(epochs))
    for index, rows in enumerate(ROWS[torch.cat(list(orders))].split(BATCH), 1):
        losses.append(loss_of(model, rows))
        (losses[-1] / accumulate).backward()
        if index % accumulate == 0:
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM))
            optimizer.step()
            optimizer.zero_grad()
    return model, optimizer, torch.stack(losses).detach(), torch.stack(norms)


def loader(strategy):
    replicas = strategy.distributed_sampler_kwargs["num_replicas"]
    return DataLoader(ROWS, batch_size=BATCH // replicas, shuffle=True)


class Net(lightning.LightningModule):
    """Each rank starts from other weights."""

    def __init__(self, configure=sgd, device="cpu", parallelize=parallelize):
        super().__init__()
        self.net = None
        self._configure, self._built_on, self._parallelize = configure, device, parallelize

    def configure_model(self):
        if self.net is None:
            with torch.device(self._built_on):
                self.net = build(this_rank())
            if self.device_mesh is not None:
                self._parallelize(self.net, self.device_mesh)

    def training_step(self, rows):
        loss = loss_of(self.net, rows)
        self.log("loss", loss, sync_dist=True)
        return loss

    def validation_step(self, rows):
        self.log("validation", loss_of(self.net, rows), sync_dist=True)
        self.log("rows", float(len(rows)), sync_dist=True, reduce_fx="sum")

    def configure_optimizers(self):
        return self._configure(self)

    def train_dataloader(self):
        return loader(self.trainer.strategy)


def fit(module, strategy, epochs=1, ckpt_path=None, **options):
    trainer = make_trainer(strategy, max_epochs=epochs, gradient_clip_val=MAX_NORM, **options)
    trainer.fit(module, ckpt_path=ckpt_path)
    return trainer


def assert_validates_as(trainer, module, reference):
    [logged] = trainer.validate(module, loader(trainer.strategy), verbose=False)
    assert_close(logged, {"validation": loss_of(reference, ROWS).item(), "rows": float(len(ROWS))})


def trains_as_one_process(device, options):
    reference, optimizer, losses, _ = plain(accumulate=2)
    module, strategy = Net(device=device), ShardedStrategy(tensor_parallel_size=2, **options)
    trainer = fit(module, strategy, accumulate_grad_batches=2)
    assert module.device_mesh is strategy.device_mesh
    assert strategy.device_mesh.mesh_dim_names == ("data_parallel", "tensor_parallel")
    assert strategy.device_mesh.shape == (world_size() // 2, 2)
    assert_close(whole(module), whole(reference))
    assert_close([row["loss"] for row in trainer.logger.rows], losses[1::2].tolist())
    assert state_elements(trainer.optimizers) < 1.4 * state_elements([optimizer]) / world_size()
    assert strategy.reduce_boolean_decision(True)
    assert_validates_as(trainer, module, reference)


@pytest.mark.parametrize(
    ("pool", "device", "options"),
    [
        ("pool4", "cpu", {}),
        ("pool4", "meta", {"offload_optimizer": True, "offload_gradients": True}),
        ("pool2", "meta", {}),
    ],
)
def test_the_trainer_equals_one_process(request, pool, device, options):
    request.getfixturevalue(pool).run(trains_as_one_process, device, options)


def evaluates_rank_0s_model():
    assert_validates_as(make_trainer(ShardedStrategy(tensor_parallel_size=2)), Net(), build())


def test_with_no_optimizer_all_ranks_evaluate_one_model(pool4):
    pool4.run(evaluates_rank_0s_model)


def resumes_anywhere(path, is_folder):
    saving = ShardedStrategy(tensor_parallel_size=2, save_distributed_checkpoint=is_folder)
    fit(Net(adamw), saving).save_checkpoint(path)
    reference, optimizer, *_ = plain(adamw)
    assert path.is_dir() == is_folder
    assert_close(whole(Net.load_from_checkpoint(path)), whole(reference))
    if not is_folder:
        saved = torch.load(path)
        assert {type(each) for each in saved["state_dict"].values()} == {torch.Tensor}
        assert_close(saved["optimizer_states"][0]["state"], optimizer.state_dict()["state"])
    expected = whole(plain(adamw, epochs=2)[0])
    for size, device in ((4, "meta"), (None, "cpu")):
        module = Net(adamw, device)
        fit(module, ShardedStrategy(tensor_parallel_size=size), epochs=2, ckpt_path=path)
        assert_close(whole(module), expected)


@pytest.mark.parametrize("is_folder", [False, True], ids=["file", "folder"])
def test_a_trainers_checkpoint_resumes_on_another_mesh_and_on_none(pool4, tmp_path, is_folder):
    pool4.run(resumes_anywhere, tmp_path / "last.ckpt", is_folder)


def set_up(configure=sgd, size=2, is_empty=False, is_folder=False, **options):
    strategy = FabricShardedStrategy(
        parallelize_fn=parallelize, tensor_parallel_size=size, sharded_checkpoint=is_folder
    )
    fabric = make_fabric(strategy, **options)
    with fabric.init_module(empty_init=is_empty):
        model = build(this_rank())
    assert model[0].weight.is_meta == is_empty
    model = fabric.setup(model)
    return fabric, model, fabric.setup_optimizers(configure(model))


def run_epoch(fabric, model, optimizer, accumulate=1, epoch=0):
    norms, batches = [], fabric.setup_dataloaders(loader(fabric.strategy))
    batches.sampler.seed = epoch
    for index, rows in enumerate(batches, 1):
        with fabric.no_backward_sync(model, enabled=index % accumulate > 0):
            fabric.backward(loss_of(model, rows) / accumulate)
        if index % accumulate == 0:
            norms.append(fabric.clip_gradients(model, optimizer, max_norm=MAX_NORM))
            optimizer.step()
            optimizer.zero_grad()
    return torch.stack(norms)


def fabric_trains_as_one_process(size):
    reference, _, _, norms = plain(accumulate=2)
    fabric, model, optimizer = set_up(size=size, is_empty=True)
    assert fabric.strategy.device_mesh.shape == (world_size() // 2, 2)
    assert_close(run_epoch(fabric, model, optimizer, accumulate=2), norms)
    assert_close(whole(model), whole(reference))


@pytest.mark.parametrize(("pool", "size"), [("pool4", 2), ("pool2", None)])
def test_fabric_equals_one_process(request, pool, size):
    request.getfixturevalue(pool).run(fabric_trains_as_one_process, size)


def fabric_resumes(path, is_folder):
    fabric, model, optimizer = set_up(adamw, is_folder=is_folder)
    run_epoch(fabric, model, optimizer)
    average = {"weights": [model.module[0].weight.detach()]}
    fabric.save(path, {"model": model, "optimizer": optimizer, "average": average})
    fabric, model, optimizer = set_up(adamw, size=4)
    rest = fabric.load(path, {"model": model, "optimizer": optimizer})
    assert_close(rest["average"]["weights"], whole(plain(adamw)[0])[:1])
    run_epoch(fabric, model, optimizer, epoch=1)
    assert_close(whole(model), whole(plain(adamw, epochs=2)[0]))


@pytest.mark.parametrize("is_folder", [False, True], ids=["file", "folder"])
def test_fabrics_checkpoint_resumes_on_another_mesh(pool4, tmp_path, is_folder):
    pool4.run(fabric_resumes, tmp_path / "last.ckpt", is_folder)


def keeps_precision(precision):
    """In 16 bits a cut sum rounds otherwise, so the reference is torch on the same mesh."""
    scalers = [
        torch.amp.GradScaler("cpu", 2.0**18, enabled=precision == "16-mixed") for _ in range(2)
    ]
    plugins = [MixedPrecision(precision, "cpu", scalers[0])] if precision == "16-mixed" else []
    fabric, model, optimizer = set_up(plugins=plugins, precision=None if plugins else precision)
    reference = copy.deepcopy(model.module)
    dtype = torch.float16 if precision == "16-mixed" else torch.bfloat16
    params, scaler = list(reference.parameters()), scalers[1]
    theirs = torch.optim.SGD(params, lr=0.125)
    optimizer.param_groups[0].update(lr=0.125, momentum=0)
    for rows in ROWS.split(BATCH):
        fabric.backward(loss_of(model, rows))
        optimizer.step()
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype, enabled="mixed" in precision):
            output = reference(rows.to(params[0].dtype))
        scaler.scale((output.float() - 1).square().mean()).backward()
        grads = [p.grad.full_tensor() if isinstance(p, DTensor) else p.grad for p in params]
        if all(grad.isfinite().all() for grad in grads):
            for param in params:
                param.grad /= scaler.get_scale()
            theirs.step()
        else:
            scaler.update(scaler.get_scale() / 2)
        theirs.zero_grad()
    assert_close(whole(model), whole(reference))
    assert not torch.equal(whole(model)[0], build()[0].weight.to(params[0].dtype))
    if plugins:
        assert scalers[0].get_scale() == scaler.get_scale() < 2.0**18


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed", "16-mixed"])
def test_precision(pool2, precision):
    pool2.run(keeps_precision, precision)


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"stage": 3}, "stage 3.*Pass stage=2"),
        ({"sharding_strategy": "FULL_SHARD"}, "stage 3.*Pass stage=2"),
        ({"stage": 1}, "stage 1.*Pass stage=2"),
        ({"device_mesh": (2, 2)}, "hybrid sharding. Leave that out"),
        ({"overlap_gather": True}, "overlap_gather. Leave that out"),
        ({"config": {"zero_optimization": {"stage": 2}}}, "DeepSpeed config"),
        ({"start_method": "spawn"}, "Leave start_method out"),
        ({"data_parallel_size": 0}, "positive whole number or 'auto'"),
        ({"sharded_checkpoint": True, "save_distributed_checkpoint": False}, "Keep one"),
    ],
)
def test_options_that_are_refused_at_construction(options, fix):
    with pytest.raises(ValueError, match=fix):
        ShardedStrategy(tensor_parallel_size=2, **options)


def test_parallelize_fn_is_fabrics_alone():
    with pytest.raises(TypeError, match="in configure_model"):
        ShardedStrategy(parallelize_fn=parallelize)


def test_there_is_a_mesh_only_with_a_size_and_after_the_launch():
    assert not hasattr(ShardedStrategy(device_mesh=(2, 2)), "device_mesh")
    with pytest.raises(RuntimeError, match="configure_model"):
        ShardedStrategy(tensor_parallel_size=2).device_mesh  # noqa: B018


def with_fsdp(model, mesh):
    fully_shard(parallelize(model, mesh), mesh=mesh["data_parallel"])


def trainer_refuses():
    def refused(fix, module, **options):
        with pytest.raises(ValueError, match=fix):
            fit(module, ShardedStrategy(**options))

    refused("must be the number of ranks, which is 2", Net(), tensor_parallel_size=3)
    refused("must be the number of ranks", Net(), tensor_parallel_size=2, data_parallel_size=2)
    refused("Pass stage=2", Net(), tensor_parallel_size="auto", stage=3)
    refused("Pass stage=2", Net(), tensor_parallel_size=1, stage=3)
    refused("Remove the calls of fully_shard", Net(parallelize=with_fsdp), tensor_parallel_size=2)
    refused("call parallelize_module", Net(parallelize=lambda *_: None), tensor_parallel_size=2)
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("data_parallel", "tensor_parallel"))
    for group in (None, mesh["data_parallel"]):
        module = Net()
        module.net = parallelize(build(), mesh)
        refused("Give the strategy tensor_parallel_size=2", module, process_group=group)
    module = Net()
    module.train_dataloader = lambda: DataLoader(ROWS, 4, sampler=DistributedSampler(ROWS))
    refused("got different batches", module, tensor_parallel_size=2)


def test_what_the_trainer_refuses(pool2):
    pool2.run(trainer_refuses)


def fabric_refuses():
    fabric = make_fabric(FabricShardedStrategy(parallelize_fn=parallelize))
    model = build()
    with pytest.raises(RuntimeError, match="then build the optimizer"):
        fabric.setup(model, sgd(model))
    model = fabric.setup(build().append(nn.Dropout()))
    with pytest.raises(ValueError, match="got different batches"):
        model(ROWS[this_rank()])
    torch.manual_seed(this_rank())
    with torch.no_grad(), pytest.warns(UserWarning, match="Give them one seed"):
        model(ROWS)
    with pytest.raises(RuntimeError, match="nothing would average its gradient"):
        model(ROWS)


def test_what_fabric_refuses(pool2):
    pool2.run(fabric_refuses)
