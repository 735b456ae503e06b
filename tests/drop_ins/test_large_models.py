"""Stage 3, offload and hybrid sharding, as keywords of each drop-in."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from shardwise.adapters import fairscale, torch_zero, xla
from shardwise.integration import Controls, is_sharded
from tests.drop_ins.common import ADAM, Reference, train
from tests.support.reference import assert_close, assert_matches, make_model, this_rank

CLIP = 0.5


class OwnUpdate(xla.ZeroRedundancyOptimizer):
    """An update of its own, as torch_xla's users write one."""

    def _update_parameters(self, **kwargs):
        self.base_optimizer.step()
        self.allgather_weights_and_update_full_parameter()


def build(kind, model, options):
    options = {**options, **ADAM, "module": model}
    arguments = model.parameters(), torch.optim.AdamW
    if kind.startswith("xla"):
        made = OwnUpdate if "subclass" in kind else xla.ZeroRedundancyOptimizer
        extra = {"use_grad_acc_hook": "main_grad" in kind, "save_master_weights": True}
        return model, made(*arguments, max_norm=CLIP, **extra, **options)
    if kind == "torch":
        optimizer = torch_zero.ZeroRedundancyOptimizer(*arguments, **options)
        return DistributedDataParallel(model) if optimizer.stage == 1 else model, optimizer
    optimizer = fairscale.OSS(*arguments, **options)
    return fairscale.ShardedDataParallel(model, optimizer), optimizer


def trains_and_resumes(kind, options):
    def run(model, optimizer, steps):
        clip = (lambda: None) if "xla" in kind else (lambda: optimizer.clip_grad_norm(CLIP))
        train(model, optimizer, steps, clip)

    model, optimizer = build(kind, make_model(), options)
    run(model, optimizer, range(2))
    saved, weights = optimizer.state_dict(), model.state_dict()
    model, optimizer = build(kind, make_model(5), options)
    model.load_state_dict(weights)
    optimizer.load_state_dict(saved)
    run(model, optimizer, range(2, 4))
    reference = Reference(torch.optim.AdamW, ADAM).train(range(4), CLIP)
    assert_matches(model, reference.model)
    assert_close(optimizer.grad_norm, reference.norms[-1])
    assert is_sharded(next(model.parameters())) == (options.get("stage") == 3)
    assert (optimizer.memory_report().host.state > 0) == ("offload_optimizer" in options)
    assert (optimizer.memory_report().host.gradients > 0) == ("offload_gradients" in options)
    assert options.items() <= vars(Controls(optimizer).options).items()
    if "xla" not in kind:
        assert (optimizer.rank, optimizer.world_size) == (this_rank(), 4)


OPTIONS = {
    "stage 3": {"stage": 3},
    "offload": {"offload_optimizer": True},
    "hybrid": {"shard_group_size": 2},
    "all": {
        "stage": 3,
        "offload_optimizer": True,
        "offload_parameters": True,
        "shard_group_size": 2,
    },
}


@pytest.mark.parametrize("kind", ["torch", "fairscale", "xla", "xla main_grad"])
@pytest.mark.parametrize("options", OPTIONS)
def test_the_options_give_the_reference(pool4, kind, options):
    pool4.run(trains_and_resumes, kind, OPTIONS[options])


def offloads_gradients():
    offload = {"offload_gradients": True}
    for kind in ("fairscale", "xla"):
        trains_and_resumes(kind, offload)
    for kind in ("torch", "fairscale", "xla"):
        trains_and_resumes(kind, {"stage": 3, "reshard_after_forward": False, **offload})
    for kind, message in (("torch", "needs stage 2 or 3"), ("xla main_grad", "pass only one")):
        with pytest.raises(ValueError, match=message):
            build(kind, make_model(), offload)
    with pytest.raises(RuntimeError, match="Use stage 1 or 2 without offload"):
        trains_and_resumes("xla subclass", offload)


def test_offloaded_gradients_and_kept_blocks(pool4):
    pool4.run(offloads_gradients)


def runs_a_subclass():
    trains_and_resumes("xla subclass", OPTIONS["hybrid"])
    for options in ("stage 3", "offload"):
        with pytest.raises(RuntimeError, match="Use stage 1 or 2 without offload"):
            trains_and_resumes("xla subclass", OPTIONS[options])


def test_an_xla_subclass_needs_its_pieces_on_the_device(pool4):
    pool4.run(runs_a_subclass)


def takes_a_mesh():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    for kind in ("torch", "fairscale", "xla"):
        trains_and_resumes(kind, {"stage": 3, "process_group": mesh})
    model = make_model()
    optimizer = fairscale.OSS(model.parameters(), torch.optim.AdamW, mesh, **ADAM)
    train(fairscale.ShardedDataParallel(model, optimizer, mesh), optimizer, range(2))
    assert_matches(model, Reference(torch.optim.AdamW, ADAM).train(range(2)).model)


def test_a_mesh_stands_for_a_group(pool4):
    pool4.run(takes_a_mesh)


def refuses():
    model = make_model()
    with pytest.raises(ValueError, match="module=model"):
        torch_zero.ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, stage=3)
    with pytest.raises(ValueError, match="does not work at stage 3"):
        fairscale.OSS(model.parameters(), broadcast_fp16=True, stage=3, module=model)
    model, optimizer = build("torch", make_model(), {"stage": 3})
    with pytest.raises((RuntimeError, ValueError), match="DistributedDataParallel"):
        train(DistributedDataParallel(model), optimizer, range(1))


def test_what_does_not_go_with_stage_3_is_refused(pool2):
    pool2.run(refuses)
