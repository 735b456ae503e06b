"""Saving a sharded run in torch's own ways."""

import copy
import random

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.checkpoint.runs import Run, assert_equal, optimizer_for
from tests.checkpoint.test_resume import build_interleaved
from tests.support.reference import assert_close, make_model, this_rank


def consolidate_then_step():
    run = Run.build().train(range(1))
    run.optimizer.consolidate_state_dict(to=-1)
    assert len(run.optimizer.state_dict()["state"]) == 6
    run.train(range(1, 2))
    assert [entry["step"] for entry in run.optimizer.state_dict()["state"].values()] == [2] * 6


def test_a_state_dict_is_never_stale(pool2):
    pool2.run(consolidate_then_step)


def load_shuffled(ranks):
    plain, run = build_interleaved(None).follow(range(2), ranks), build_interleaved(2)
    saved = copy.deepcopy(plain.optimizer.state_dict())
    saved["state"] = dict(random.Random(0).sample(list(saved["state"].items()), k=4))
    untouched = copy.deepcopy(saved)
    run.model.load_state_dict(plain.model.state_dict())
    run.optimizer.load_state_dict(saved)
    assert_close(run.train(range(2, 4)).weights(), plain.follow(range(2, 4), ranks).weights())
    assert_equal(saved["state"], untouched["state"])
    assert saved["param_groups"] == untouched["param_groups"]


def test_shuffled_keys_land_on_their_own_tensors_and_the_dict_is_unchanged(pool):
    pool.run(load_shuffled, pool.size)


def load_weights_later():
    run = Run.build(dtype=torch.bfloat16, lr=0.0)
    for seed in (1, 2):  # before and after the first step
        loaded = make_model(seed).bfloat16()
        run.model.load_state_dict(loaded.state_dict())
        assert_equal(run.train(range(1)).weights(), list(loaded.parameters()))


def test_weights_loaded_after_the_optimizer_was_built_survive_a_step(pool2):
    pool2.run(load_weights_later)


def save_in_parts(folder):
    model = nn.Sequential(nn.Linear(7, 300), nn.Linear(300, 300), nn.Linear(300, 2))
    Run(model, optimizer := optimizer_for(model.parameters(), 2)).train(range(1))
    if this_rank() == 0:
        torch.save(model[2].state_dict(), folder / "layer.pt")
        assert (folder / "layer.pt").stat().st_size < 602 * 4 + 3000
        save_file(model.state_dict(), folder / "model.safetensors")
        assert_equal(load_file(folder / "model.safetensors"), dict(model.state_dict()))
    optimizer.close()


def test_one_layer_saves_at_its_own_size_and_safetensors_takes_the_model(pool2, tmp_path):
    pool2.run(save_in_parts, tmp_path)


def save_pretrained(folder):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=11, n_embd=8, n_layer=1, n_head=2))
    tokens = torch.arange(5)[None] + this_rank()
    run = Run(model, optimizer_for(model.parameters(), 2), lambda *_: model(tokens).logits.std())
    run.train(range(1))
    model.save_pretrained(folder)
    if this_rank() == 0:
        assert_equal(GPT2LMHeadModel.from_pretrained(folder).state_dict(), model.state_dict())


def test_save_pretrained(pool2, tmp_path):
    pool2.run(save_pretrained, tmp_path)
