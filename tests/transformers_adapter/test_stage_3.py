"""Sharded weights, offload and hybrid sharding, beside the real `Trainer` and `Accelerator`."""

import re
from contextlib import contextmanager, nullcontext
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from transformers import AutoModelForCausalLM, LlamaForCausalLM, Seq2SeqTrainer

import shardwise
from shardwise.adapters.transformers import ShardedTrainer
from shardwise.integration import Controls, is_sharded
from tests.support import forks
from tests.support.launch import ROOT, forked_ranks
from tests.support.reference import assert_close, assert_matches, batch, make_model
from tests.transformers_adapter.test_accelerate import Loop, start
from tests.transformers_adapter.test_trainer import (
    SAVING,
    assert_same_run,
    build,
    sequences,
    tiny_llama,
    trained,
)


def assert_still_sharded(model):
    assert all(is_sharded(param) for param in model.parameters() if param.dim() > 1)


@contextmanager
def counting_whole_state_dicts():
    """Gives a list, which gains an entry for each sharded weight that a state dict gathers."""
    gathered, real = [], nn.Module._save_to_state_dict

    def spy(module, destination, prefix, keep_vars):
        if not keep_vars:
            gathered.extend(prefix for p in module.parameters(recurse=False) if is_sharded(p))
        real(module, destination, prefix, keep_vars)

    with mock.patch.object(nn.Module, "_save_to_state_dict", spy):
        yield gathered


ALL = {
    "offload_optimizer": True,
    "offload_parameters": True,
    "offload_gradients": True,
    "reshard_after_forward": False,
}


def trains_and_resumes(folder, stage, sharding):
    def run(name, resume=None):
        given = {"sharding": sharding}
        return trained(folder / name, stage, resume, given=given, max_steps=3, **SAVING["steps"])

    theirs = trained(folder / "theirs", None, max_steps=3, **SAVING["steps"])
    assert_same_run(ours := run("ours"), theirs)
    report = ours.memory_report()
    assert (report.host.state > 0) == ("offload_optimizer" in sharding)
    assert (report.host.parameters > 0) == ("offload_parameters" in sharding)
    assert (report.host.gradients > 0) == ("offload_gradients" in sharding)
    is_kept = report.sharded.parameters >= report.unsharded.parameters
    assert is_kept == (stage < 3 or "reshard_after_forward" in sharding)
    share = (report.sharded.state + report.host.state) / report.unsharded.state
    assert share == pytest.approx(1 / sharding.get("shard_group_size", 2), abs=0.1)
    assert_same_run(run("resumed", folder / "ours" / "checkpoint-2"), theirs)


@pytest.mark.parametrize(("stage", "sharding"), [(1, {"offload_optimizer": True}), (3, ALL)])
def test_offload(two, tmp_path, stage, sharding):
    two.run(trains_and_resumes, tmp_path, stage, sharding)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_hybrid_sharding(four, tmp_path, stage):
    four.run(trains_and_resumes, tmp_path, stage, {"shard_group_size": 2})


def starts_from_a_folder(folder):
    def load(context):
        with context:
            return {"model": AutoModelForCausalLM.from_pretrained(folder / "pretrained")}

    theirs = trained(folder, None, given=load(nullcontext()))
    assert_still_sharded((given := load(shardwise.init_sharded()))["model"])
    # With no stage, it follows the model.
    assert_same_run(ours := trained(folder, 1, given=given), theirs)
    assert ours.memory_report().stage == 3
    with pytest.raises(ValueError, match="stage 2 cannot train"):
        trained(folder, 2, given=load(shardwise.init_sharded()))


def test_a_model_loaded_under_init_sharded(two, tmp_path):
    tiny_llama().save_pretrained(tmp_path / "pretrained")
    two.run(starts_from_a_folder, tmp_path)


class Generating(ShardedTrainer, Seq2SeqTrainer):
    pass


def predicts(folder):
    def run(stage, kind, **arguments):
        trainer = build(folder, stage, kind=kind, max_steps=2, **arguments)
        trainer.model.config.pad_token_id = 0
        if stage:
            assert_still_sharded(trainer.model)  # before it moved to the device
        loss = trainer.evaluate()["eval_loss"]
        return loss, trainer.predict(sequences(5, 2)).predictions

    assert_close(run(3, None), run(None, None))
    generate = {"predict_with_generate": True, "generation_max_length": 14}
    assert_close(run(3, Generating, **generate), run(None, Seq2SeqTrainer, **generate))


def test_it_evaluates_predicts_and_generates_without_training(two, tmp_path):
    two.run(predicts, tmp_path)


def saves_on_one_rank(folder):
    with counting_whole_state_dicts() as gathered:
        ours = trained(folder / "ours", 3, max_steps=2, **SAVING["load best"])
        ours.save_model(folder / "final")
    assert bool(gathered) == (dist.get_rank() == 0)
    assert_still_sharded(ours.model)
    dist.barrier()
    assert_matches(ours.model, LlamaForCausalLM.from_pretrained(folder / "final"))


def test_the_whole_model_comes_only_to_the_rank_that_writes(two, tmp_path):
    two.run(saves_on_one_rank, tmp_path)


def resumes_from_many_files(folder):
    theirs = trained(folder, None, **SAVING["steps"])
    checkpoint = folder / "checkpoint-2"
    if dist.get_rank() == 0:
        saved = LlamaForCausalLM.from_pretrained(checkpoint)
        saved.save_pretrained(checkpoint, max_shard_size="2KB")
        (checkpoint / "model.safetensors").unlink()
    dist.barrier()

    class InThisRanksOrder(set):
        """Forked ranks share their hash seed, which launched ones do not."""

        def __iter__(self):
            return iter(sorted(super().__iter__(), reverse=dist.get_rank() == 1))

    with (
        mock.patch.object(transformers.trainer_utils, "set", InThisRanksOrder, create=True),
        counting_whole_state_dicts() as gathered,
    ):
        ours = trained(folder / "ours", 3, checkpoint)
    assert not gathered
    assert_same_run(ours, theirs)


def test_a_checkpoint_that_is_split_over_files(two, tmp_path):
    two.run(resumes_from_many_files, tmp_path)


def tunes_lora(folder, settings):
    def run(name, stage, resume=None):
        with shardwise.init_sharded() if name == "ours" else nullcontext():
            base = tiny_llama()
        model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=3, **settings))
        arguments = {"max_steps": 4, "activation_checkpointing": True, **SAVING["load best"]}
        return trained(folder / name, stage, resume, given={"model": model}, **arguments)

    theirs = run("theirs", None)
    with counting_whole_state_dicts() as gathered:
        ours, resumed = run("ours", 3), run("resumed", 3, folder / "ours" / "checkpoint-2")
    assert not [name for name in gathered if "layers" in name]
    assert_still_sharded(ours.model)
    assert_same_run(ours, theirs)
    assert_same_run(resumed, theirs)
    file = "checkpoint-4/adapter_model.safetensors"
    assert_close(load_file(folder / "ours" / file), load_file(folder / "theirs" / file))


@pytest.mark.parametrize(
    "settings",
    [{"modules_to_save": ["lm_head"]}, {"target_modules": ["embed_tokens", "up_proj"]}],
    ids=["with a trained head", "with the frozen embedding saved"],
)
def test_lora_saves_and_loads_without_gathering_the_base_model(two, tmp_path, settings):
    two.run(tunes_lora, tmp_path, settings)


def saves_under_accelerate(folder):
    def prepare(seed):
        accelerator, model = start(3), tiny_llama()
        with torch.no_grad():
            model.lm_head.weight.add_(seed)
        return accelerator, *accelerator.prepare(model, torch.optim.SGD(model.parameters()))

    with counting_whole_state_dicts() as gathered:
        accelerator, model, _ = prepare(0)
        accelerator.save_model(model, folder / "model")
        model.save_pretrained(folder / "pretrained", state_dict=accelerator.get_state_dict(model))
        accelerator.save_state(folder / "state")
        assert bool(gathered) == (dist.get_rank() == 0)
        gathered.clear()
        dist.barrier()
        accelerator, model, _ = prepare(1)
        accelerator.load_state(folder / "state")
        assert not gathered
    assert_still_sharded(model)
    assert_matches(model, tiny_llama())
    assert_matches(model, LlamaForCausalLM.from_pretrained(folder / "pretrained"))
    assert_close(*(load_file(folder / name / "model.safetensors") for name in ("model", "state")))


def test_accelerate_gathers_a_tied_model_only_where_it_writes(two, tmp_path):
    two.run(saves_under_accelerate, tmp_path)


def distils(stage):
    accelerator = start(stage)
    body, head, teacher = make_model()[:3], nn.Linear(5, 3), make_model(1).requires_grad_(False)
    optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()], lr=0.01)
    optimizer, body, head = accelerator.prepare(optimizer, body, head)
    if stage:  # on a CPU, the real one fails to wrap a frozen model in DDP
        teacher = accelerator.prepare(teacher)
    rank = dist.get_rank()
    for step in range(3):
        rows = [batch(10 * step + each, rank) for each in range(2 + rank)]
        losses = ((head(body(row)) - teacher(row)).square().mean() for row in rows)
        with accelerator.no_sync(body), accelerator.no_sync(head):
            for _ in rows[1:]:  # the ranks make different numbers of passes
                accelerator.backward(next(losses))
        accelerator.backward(next(losses))
        optimizer.step()
        optimizer.zero_grad()
    return nn.ModuleList([body, head, teacher])


def trains_several_models():
    assert_still_sharded(ours := distils(3))
    assert_matches(ours, distils(None))


def prepares_many_models():
    layers = [nn.Linear(2, width) for width in range(2, 10)]
    optimizer = torch.optim.SGD(nn.ModuleList(layers).parameters(), lr=0.1)
    with mock.patch.object(nn.Linear, "__hash__", hash_by_rank):
        optimizer, *_ = start(3).prepare(optimizer, *layers)
    assert Controls(optimizer.optimizer).options.module is layers[0]


def hash_by_rank(module):
    """A set then lists the modules in another order on each rank."""
    return getattr(module, "out_features", 0) * (1, -1)[dist.get_rank()]


def test_ranks_agree_on_the_order_of_the_models(two):
    two.run(prepares_many_models)


def test_one_optimizer_for_two_models_beside_a_frozen_one(two):
    two.run(trains_several_models)


def prepares_in_other_ways():
    model = make_model()
    with pytest.raises(ValueError, match="model before its optimizer"):
        start(3).prepare(torch.optim.SGD(model.parameters()))
    with pytest.raises(ValueError, match="not at stage 3"):
        Loop(start(3), shard=True)
    ours = Loop(start("auto"), shardwise.shard_parameters(model), shard=True).run(range(3))
    assert ours.optimizer.optimizer.stage == 3
    assert_matches(ours.model, Loop(start(None)).run(range(3)).model)


def test_an_optimizer_that_comes_first_or_is_sharded_already(two):
    two.run(prepares_in_other_ways)


def test_the_example_fine_tunes_a_local_model_under_a_cap(tmp_path):
    source, output = tmp_path / "pretrained", tmp_path / "tuned"
    tiny_llama().save_pretrained(source)
    words = Tokenizer(models.WordLevel({"?": 0, "the": 1, "is": 2, ".": 3}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(source)
    flags = ("--model", source, "--output", output, "--cap-mb", 500, "--steps", 3, "--lr", 0.01)
    environment = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    script = ROOT / "examples" / "finetune_stage_3.py"
    text = forked_ranks(script, *flags, env=environment, server=forks.ACCELERATE).stdout
    before, after, reloaded = map(float, re.findall(r"held-out loss .*: (\S+)", text))
    assert before > after == reloaded
    assert "2 ranks, stage 3" in text
    assert 0 < int(re.search(r"peak on rank 0: (\d+) MB", text)[1]) < 500
    assert not torch.equal(
        LlamaForCausalLM.from_pretrained(output).lm_head.weight, tiny_llama().lm_head.weight
    )
