"""`shardwise.integration`, as the author of an adapter uses it."""

import copy
import pickle
import re
import runpy

import pytest
import torch
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

import shardwise
from shardwise import integration
from tests.support.launch import ROOT, forked_ranks
from tests.support.reference import assert_close, assert_matches, batch, make_model, this_rank

EXAMPLE = ROOT / "examples" / "own_adapter.py"


def run_example(file):
    example = runpy.run_path(str(EXAMPLE))
    # In float32, the gradient of the bias before the norm would be nothing but rounding errors.
    model = nn.Sequential(make_model(seed=this_rank()), nn.BatchNorm1d(3)).double()
    reference = DistributedDataParallel(copy.deepcopy(model))
    ours, theirs = (
        example[name](each, optim.SGD(each.parameters(), lr=0.1, momentum=0.9))
        for name, each in (("ShardedTrainer", model), ("Trainer", reference))
    )
    theirs.accumulating = reference.no_sync
    for trainer in (ours, theirs):
        pairs = [(batch(step, this_rank()), batch(step, 9, width=3)) for step in range(6)]
        trainer.fit([(inputs.double(), targets.double()) for inputs, targets in pairs])
    assert_matches(model, reference)
    assert_close(list(model.buffers()), list(reference.buffers()))
    ours.save(file)
    saved = torch.load(file, weights_only=True)
    assert saved["model"].keys() == model.state_dict().keys()
    assert_close(saved["state"]["state"], theirs.optimizer.state_dict()["state"])
    with pytest.raises(ValueError, match="accumulate must be 1 or more"):
        example["ShardedTrainer"](model, None, accumulate=this_rank())


def test_the_example_adapter_gives_ddps_weights_buffers_and_file(pool, tmp_path):
    pool.run(run_example, tmp_path / "saved.pt")


def test_the_example_learns():
    assert float(re.search(r"loss ([\d.]+)", forked_ranks(EXAMPLE).stdout)[1]) < 1


def test_a_wrong_time_for_the_buffers_is_refused():
    with pytest.raises(ValueError, match="'forward', 'step' or None"):
        integration.DataParallel(nn.Linear(1, 1), sync_buffers=True)


def test_the_docs_name_everything_that_is_exported():
    index, page = ((ROOT / "docs" / name).read_text() for name in ("api.md", "integration.md"))
    released = (ROOT / "tests" / "released_api.txt").read_text()
    adapters = set(re.findall(r"^shardwise\.adapters\.(\w+)", released, re.MULTILINE))
    assert [n for n in (*shardwise.__all__, "__version__", *adapters) if f"`{n}" not in index] == []
    members = [name for name in vars(integration.Controls) if not name.startswith("_")]
    assert [name for name in (*integration.__all__, *members) if f"`{name}" not in page] == []


def test_a_normalized_optimizer_that_the_first_release_pickled_loads():
    pickled = pickle.dumps(shardwise.normalize_optimizer(optim.SGD([torch.ones(1)])), protocol=0)
    assert b"shardwise._optim.zero_grad" in pickled
    older = pickled.replace(b"shardwise._optim.zero_grad", b"shardwise._normalize")
    loaded = pickle.loads(older)
    [weight] = loaded.param_groups[0]["params"]
    weight.grad = torch.ones(1)
    loaded.zero_grad(set_grads_to_None=False)
    assert weight.grad == 0
