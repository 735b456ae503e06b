"""The ways to get a transformers model, each at stage 3 and with no DeepSpeed config."""

import copy
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from torch.utils._pytree import tree_leaves
from transformers.integrations import HfDeepSpeedConfig

from shardwise._stage3.api import is_worth_sharding
from shardwise._stage3.weight import Weight
from shardwise.integration import is_sharded
from tests.deepspeed_jobs import jobs
from tests.support.reference import assert_close

STAGE_3 = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_clipping": 0,
    "zero_optimization": {"stage": 3},
}


@contextmanager
def under(config):
    """transformers sees this DeepSpeed config, or with None no such config."""
    jobs.start_anew()
    held = config and HfDeepSpeedConfig(config)  # transformers refers to it weakly
    try:
        yield held
    finally:
        jobs.start_anew()


@contextmanager
def counting_full_weights():
    """Gives a list, with the number of unsharded weights each time that there was one more."""
    counts, original = [0], Weight._set_full_copy

    def counted(weight, tensor):
        result = original(weight, tensor)
        counts.append(sum(each.full_copy is not None for each in weight.store.tracked))
        return result

    with mock.patch.object(Weight, "_set_full_copy", counted):
        yield counts


def save(kind, config, folder):
    """Save a model whole, and as copies that lack a third of it or have a third in other sizes."""
    if dist.get_rank() == 0:
        with under(None):
            model = kind(copy.deepcopy(config))
        for param in model.parameters():  # so that a weight which is initialised again shows
            param.data.add_(torch.randn_like(param), alpha=0.01)
        with mock.patch.object(dist, "is_initialized", return_value=False):
            model.save_pretrained(folder / "whole")
        whole = load_file(folder / "whole" / "model.safetensors")
        # Only what is loaded under its own name, since a conversion needs all of its parts.
        third = sorted(whole.keys() & dict(model.named_parameters()).keys())[::3]
        missing = {key: value for key, value in whole.items() if key not in third}
        mismatched = whole | {key: torch.ones(2, *whole[key].shape) for key in third}
        for name, tensors in (("missing", missing), ("mismatched", mismatched)):
            model.config.save_pretrained(folder / name)
            save_file(tensors, folder / name / "model.safetensors", {"format": "pt"})
    dist.barrier()


def from_config(kind, config, folder):
    return kind._from_config(config), None  # as the Auto classes' `from_config` does


def constructed(kind, config, folder):
    return kind(config), None


def under_zero_init(kind, config, folder):
    import deepspeed

    is_enabled = transformers.integrations.is_deepspeed_zero3_enabled()
    with deepspeed.zero.Init(config_dict_or_path=STAGE_3, enabled=is_enabled):
        return kind(config), None


def whole(kind, config, folder):
    return kind.from_pretrained(folder / "whole", output_loading_info=True)


def in_bf16(kind, config, folder):
    return kind.from_pretrained(folder / "whole", dtype=torch.bfloat16), None


def missing(kind, config, folder):
    return kind.from_pretrained(folder / "missing", output_loading_info=True)


def mismatched(kind, config, folder):
    return kind.from_pretrained(
        folder / "mismatched", ignore_mismatched_sizes=True, output_loading_info=True
    )


def resized(kind, config, folder):
    model = kind.from_pretrained(folder / "whole")
    size = model.get_input_embeddings().num_embeddings
    for tokens in (size, size + 5):
        model.resize_token_embeddings(tokens)
    return model, None


WAYS = [from_config, constructed, under_zero_init, whole, in_bf16, missing, mismatched, resized]


def facts_of(model):
    params, first_names = list(model.named_parameters(remove_duplicate=False)), {}
    tensors = dict([*params, *model.named_buffers()])
    kinds = {
        name: (tensor.dtype, tensor.requires_grad, first_names.setdefault(id(tensor), name))
        for name, tensor in tensors.items()
    }
    return kinds, {name: tensor.detach().clone() for name, tensor in tensors.items()}


def loss_of(model, inputs, seed):
    torch.manual_seed(seed)
    np.random.seed(seed)  # which draws the masks of audio models
    outputs = filter(torch.is_tensor, tree_leaves(dict(model(**inputs))))
    return sum(each.sin().mean() for each in outputs if each.requires_grad)


def assert_trains_alike(model, plain, inputs):
    """Each rank has its own seed, so that the ranks drop different layers."""
    import deepspeed

    model.train(), plain.train()
    sgd = torch.optim.SGD(model.parameters(), lr=0.1)
    engine = deepspeed.initialize(model=model, optimizer=sgd, config=STAGE_3)[0]
    with under(STAGE_3):
        engine.backward(loss := loss_of(engine, inputs, dist.get_rank()))
        engine.step()
    (expected := loss_of(plain, inputs, dist.get_rank())).backward()
    assert_close(loss.detach(), expected.detach())
    for param in plain.parameters():
        gradient = torch.zeros_like(param) if param.grad is None else param.grad
        dist.all_reduce(gradient := gradient.contiguous())
        param.data.sub_(gradient / dist.get_world_size(), alpha=0.1)
    assert_close(*({n: p.detach() for n, p in m.named_parameters()} for m in (model, plain)))
    engine.destroy()


def assert_as_plain(way, kind, config, folder, inputs=None):
    """Returns the most weights that were unsharded at once."""
    with under(None):
        plain, plain_report = way(kind, copy.deepcopy(config), folder)
        plain_draw = torch.rand(1)
    with under(STAGE_3), counting_full_weights() as counts:
        model, report = way(kind, copy.deepcopy(config), folder)
        draw = torch.rand(1)
    (kinds, values), (plain_kinds, plain_values) = facts_of(model), facts_of(plain)
    assert kinds == plain_kinds
    torch.testing.assert_close(values, plain_values, rtol=0, atol=0)
    assert report == plain_report
    assert draw == plain_draw, "the generator is left in another state"
    if way not in (constructed, resized):
        params = (each for each in model.named_parameters() if is_worth_sharding(each[1]))
        assert [name for name, param in params if not is_sharded(param)] == []
    if inputs is not None:
        assert_trains_alike(model, plain, inputs)
    return max(counts)
