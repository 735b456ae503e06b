"""One checkpoint for all ranks of a model-parallel job, which loads on any other mesh."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed import pipelining

import shardwise
from shardwise import CheckpointError, load_checkpoint, save_checkpoint
from shardwise.adapters.cli import main
from shardwise.integration import open_checkpoint
from tests.model_parallel.models import (
    ADAM,
    Mixture,
    Pair,
    Transformer,
    assert_equal,
    assert_same_weights,
    loss_of,
    mesh_of,
    parallelize,
    whole,
)
from tests.model_parallel.pipelines import Pipelined, plain, train_plain


def scrambled(pair):
    with torch.no_grad():
        for param in pair.model.parameters():
            param.zero_()
    return pair


def resume(folder, saved, other, steps):
    """Load into `other`, which must then go on as the plain side of `saved` does."""
    load_checkpoint(folder, model=scrambled(other).model, optimizer=other.optimizer)
    other.reference, other.plain = saved.reference, saved.plain
    other.assert_same_state()
    other.train(steps)
    save_checkpoint(folder, model=other.model, optimizer=other.optimizer, async_save=True).result()


def run_other_meshes(folder, options):
    pair = Pair.tensor_parallel(sequence=True, **options).train(range(2))
    save_checkpoint(folder, model=pair.model, optimizer=pair.optimizer)
    resume(folder, pair, Pair.tensor_parallel(dp=1, bucket_cap_mb=2e-4, **options), [2])
    resume(folder, pair, Pair(Transformer(), Transformer(), mesh_of(dp=4), **options), [3])
    resume(folder, pair, Pair.tensor_parallel(offload_optimizer=True, **options), [4])
    return pair.reference.state_dict(), pair.plain.state_dict()


@pytest.mark.parametrize("kind", [optim.AdamW, optim.Adafactor])
def test_tensor_parallelism_resumes_on_other_meshes_and_in_one_process(pool4, tmp_path, kind):
    options = {"kind": kind, "settings": ADAM if kind is optim.AdamW else {"lr": 0.01}}
    weights, state = pool4.run(run_other_meshes, tmp_path / "run", options)[0]
    model = Transformer(seed=1)
    optimizer = kind(model.parameters())
    load_checkpoint(tmp_path / "run", model=model, optimizer=optimizer)
    assert_equal(model.state_dict(), weights)
    assert_equal(optimizer.state_dict()["state"], state["state"])
    stock = {"model": Transformer(seed=2).state_dict()}
    dcp.load(stock, checkpoint_id=tmp_path / "run", no_dist=True)
    assert_equal(stock["model"], weights)


def run_experts(folder):
    pair = Pair.with_experts(stage=3).train(range(2))
    save_checkpoint(folder, model=pair.model, optimizer=pair.optimizer)
    resume(folder, pair, Pair.with_experts(ep=4), [2])
    resume(folder, pair, Pair(Mixture(), Mixture(), mesh_of(dp=4)), [3])
    resume(folder, pair, Pair.with_experts(), [4])
    return pair.reference.state_dict()


def test_experts_resume_on_other_meshes_and_export(pool4, tmp_path):
    weights = pool4.run(run_experts, tmp_path / "run")[0]
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "weights.pt")]) == 0
    exported = torch.load(tmp_path / "weights.pt")
    assert {type(each) for each in exported.values()} == {torch.Tensor}
    assert_equal(exported, dict(weights))


def run_masters(folder, kind):
    def build(dp):
        mesh = mesh_of(dp=dp, tp=4 // dp)
        model = parallelize(Transformer(seed=dp, dtype=torch.bfloat16), mesh["tp"])
        return model, shardwise.ShardedOptimizer(model.parameters(), kind, process_group=mesh["dp"])

    model, optimizer = build(2)
    loss_of(model, 0, [dist.get_rank() // 2]).backward()
    optimizer.step()
    save_checkpoint(folder, model=model, optimizer=optimizer)
    other, loaded = build(1)
    load_checkpoint(folder, model=other, optimizer=loaded)
    state = optimizer.state_dict()["state"]
    torch.testing.assert_close(loaded.state_dict()["state"], state, rtol=0, atol=0)
    exported = open_checkpoint(folder).weights()
    for number, (name, param) in enumerate(other.named_parameters()):
        assert torch.equal(exported[name], state[number]["master_weight"])
        assert torch.equal(whole(param), exported[name].bfloat16())


@pytest.mark.parametrize("kind", [optim.AdamW, optim.Adafactor])
def test_masters_are_saved_whole(pool4, tmp_path, kind):
    pool4.run(run_masters, tmp_path, kind)


def run_plain_optimizer(folder):
    mesh = mesh_of(dp=1, tp=4)
    model, reference = parallelize(Transformer(), mesh["tp"]), Transformer()
    optimizers = [optim.AdamW(m.parameters(), foreach=False, **ADAM) for m in (model, reference)]
    for step in range(3):
        for each, optimizer in zip((model, reference), optimizers, strict=True):
            loss_of(each, step, [0]).backward()
            optimizer.step()
            optimizer.zero_grad()
        save_checkpoint(folder, model=model, optimizer=optimizers[0])
        model = parallelize(Transformer(seed=1), mesh_of(dp=2, tp=2)["tp"])
        optimizers[0] = optim.AdamW(model.parameters(), foreach=False)
        load_checkpoint(folder, model=model, optimizer=optimizers[0])
    assert_same_weights(model, reference)
    with pytest.raises(CheckpointError, match=r"extra\['average'\].*DTensor.*full_tensor"):
        save_checkpoint(folder, extra={"average": model.state_dict()})
    with torch.no_grad():
        model.head.weight.to_local().add_(dist.get_rank())
    with pytest.raises(CheckpointError, match=r"different values for 'embedding.weight'"):
        save_checkpoint(folder, model=model)


def test_a_plain_optimizer_on_dtensors(pool4, tmp_path):
    pool4.run(run_plain_optimizer, tmp_path)


def run_pipeline(folder):
    reference, optimizer = plain()
    layouts = [
        (pipelining.ScheduleInterleaved1F1B, {"pp": 2, "dp": 2}, {"stage": 3}),
        (pipelining.Schedule1F1B, {"pp": 2, "dp": 1, "tp": 2}, {}),
        (pipelining.ScheduleZBVZeroBubble, {"pp": 2, "dp": 2}, {}),
    ]
    for step, (schedule, sizes, options) in enumerate(layouts):
        pipelined = Pipelined(mesh_of(**sizes), schedule, seed=step, **options)
        parts = {"model": pipelined.model, "optimizer": pipelined.optimizer}
        assert not step or load_checkpoint(folder, **parts) == {"step": step - 1}
        pipelined.train([step])
        train_plain(reference, optimizer, [step], sizes["dp"])
        pipelined.assert_equals(reference)
        save_checkpoint(folder, **parts, extra={"step": step})
    del pipelined.model["0" if "0" in pipelined.model else "1"]
    with pytest.raises(CheckpointError, match=r"the model has no '[01]"):
        load_checkpoint(folder, model=pipelined.model)
    return reference.state_dict(), optimizer.state_dict()


def test_a_pipeline_resumes_with_other_stages_and_in_one_process(pool4, tmp_path):
    weights, state = pool4.run(run_pipeline, tmp_path)[0]
    model, optimizer = plain()
    load_checkpoint(tmp_path, model=model, optimizer=optimizer)
    assert_equal(model.state_dict(), weights)
    assert_equal(optimizer.state_dict()["state"], state["state"])
    checkpoint = open_checkpoint(tmp_path)
    assert list(checkpoint.weights()) == list(weights)
    assert_equal(checkpoint.optimizer_state()["state"], state["state"])


def run_colliding_names(folder):
    mesh = mesh_of(pp=2, dp=2)
    pipelined = Pipelined(mesh)
    pipelined.train([0])
    parts = {"model": nn.ModuleList(pipelined.model.values()), "optimizer": pipelined.optimizer}
    with pytest.raises(CheckpointError, match=r"both have a parameter '0.norm.weight'.*ModuleDict"):
        save_checkpoint(folder / "one", **parts)
    with pytest.raises(CheckpointError, match="both have a parameter '#0'"):
        save_checkpoint(folder / "one", optimizer=pipelined.optimizer)
    assert not (folder / "one").exists()
    own = folder / f"stage-{mesh['pp'].get_local_rank()}"
    save_checkpoint(own, **parts)
    saved = [param.detach().clone() for param in pipelined.model.parameters()]
    pipelined.train([1])
    load_checkpoint(own, **parts)
    assert all(map(torch.equal, saved, pipelined.model.parameters()))


def test_stages_whose_names_collide_need_a_path_each(pool4, tmp_path):
    pool4.run(run_colliding_names, tmp_path)
