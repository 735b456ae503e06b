"""Resuming runs that trained other parameters, or with another optimizer, than the script now does.

DeepSpeed saves such runs, and so did earlier releases. The error names the way to go on.
"""

import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer, WhisperConfig
from transformers import WhisperForConditionalGeneration as Whisper

from shardwise import CheckpointError
from tests.deepspeed_adapter.script import assert_same
from tests.deepspeed_jobs import jobs

SAVES = {"save_strategy": "steps", "save_steps": 2}
SAVERS = ["real", "ours"]


def tune_whisper(folder, pretrained, freezes, resume=None):
    jobs.start_anew()
    model = Whisper.from_pretrained(pretrained)  # on DeepSpeed, this fails once the config exists
    arguments = jobs.arguments_for(folder, jobs.config_of(3), **SAVES)
    if freezes:
        model.model.encoder.embed_positions.requires_grad_(False)
    data = [
        {"input_features": (torch.arange(32.0) + at).sin().view(4, 8), "labels": row["labels"]}
        for at, row in enumerate(jobs.sequences(40, 0))
    ]
    return jobs.finish(Trainer(model, arguments, train_dataset=data, eval_dataset=data[:4]), resume)


def tune_llama(folder, pretrained, optimizer, resume=None):
    arguments = jobs.arguments_for(folder, jobs.config_of(2), **SAVES)
    model = AutoModelForCausalLM.from_pretrained(pretrained)
    own = optimizer and optimizer(model.parameters(), lr=0.3), None
    data = {"train_dataset": jobs.sequences(40, 0), "eval_dataset": jobs.sequences(6, 1)}
    return jobs.finish(Trainer(model, arguments, optimizers=own, **data), resume)


def refused(match, job, *arguments):
    with pytest.raises(CheckpointError, match=match):
        job(*arguments)


@pytest.mark.parametrize("saver", SAVERS)
def test_a_weight_that_was_frozen_is_named(request, ours, tmp_path, saver):
    torch.manual_seed(0)
    config = WhisperConfig(**jobs.WHISPER, tie_word_embeddings=False)
    Whisper(config).save_pretrained(model := tmp_path / "model")
    expected = request.getfixturevalue(saver).run(tune_whisper, tmp_path, model, True)
    folder, saved = tmp_path / "resumed", tmp_path / "checkpoint-2"
    advice = "no 'model.encoder.embed_positions.weight'. Freeze"
    ours.run(refused, advice, tune_whisper, folder, model, False, saved)
    assert_same(ours.run(tune_whisper, folder, model, True, saved), expected, 1e-5)


@pytest.mark.parametrize("saver", SAVERS)
def test_optimizers_that_were_dropped_are_named(request, ours, pretrained, tmp_path, saver):
    model = pretrained[False]
    # DeepSpeed's run drops it by itself.
    given = torch.optim.SGD if saver == "real" else None
    expected = request.getfixturevalue(saver).run(tune_llama, tmp_path, model, given)
    folder, saved = tmp_path / "resumed", tmp_path / "checkpoint-2"
    for optimizer in (torch.optim.SGD, torch.optim.AdamW):
        ours.run(refused, "leave out Trainer's", tune_llama, folder, model, optimizer, saved)
    assert_same(ours.run(tune_llama, folder, model, None, saved), expected, 1e-5)


def test_a_run_with_the_scripts_optimizer_resumes_with_it(ours, pretrained, tmp_path):
    job = pretrained[False], torch.optim.AdamW
    expected = ours.run(tune_llama, tmp_path, *job)
    folder, saved = tmp_path / "resumed", tmp_path / "checkpoint-2"
    assert_same(ours.run(tune_llama, folder, *job, saved), expected, 0)
    ours.run(refused, "^The checkpoint at", tune_llama, folder, pretrained[False], None, saved)
