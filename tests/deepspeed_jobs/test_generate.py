"""`generate` at stage 3, on one rank and on ranks that stop at different lengths."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers as hf

from shardwise._stage3.gather import Gatherer
from tests.deepspeed_jobs import jobs
from tests.deepspeed_jobs.jobs import config_of
from tests.support.graces import graces
from tests.support.reference import assert_close

PROMPT = torch.tensor([[3, 4, 5]])


class Samples(hf.TrainerCallback):
    def __init__(self):
        self.tokens = []

    def on_step_end(self, args, state, control, model, **_):
        if state.is_world_process_zero:
            self.tokens.append(model.generate(PROMPT, max_new_tokens=3, do_sample=False))


def sample_on_rank_0(folder, pretrained, config):
    trainer = jobs.trainer_for(folder, pretrained, config, max_steps=3)
    trainer.add_callback(samples := Samples())
    return jobs.finish(trainer), samples.tokens


def test_rank_0_generates_alone_while_training(ours, pretrained, tmp_path):
    job = (sample_on_rank_0, tmp_path, pretrained[True])
    expected = ours.run(*job, None)
    assert [len(tokens) for _, tokens in expected] == [3, 0]
    assert_close(ours.run(*job, config_of(3)), expected)


def predict(folder, config, **options):
    """One rank is done long before the other, and the trainer then gathers their tokens."""
    args = jobs.arguments_for(
        folder,
        config,
        hf.Seq2SeqTrainingArguments,
        predict_with_generate=True,
        per_device_eval_batch_size=2,
    )
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    t5 = hf.T5Config(**sizes, vocab_size=jobs.VOCABULARY, decoder_start_token_id=0)
    trainer = hf.Seq2SeqTrainer(hf.AutoModelForSeq2SeqLM.from_config(t5), args)
    length = 2 + 5 * dist.get_rank()
    with graces(60), mock.patch.object(Gatherer, "_read_remotely", side_effect=AssertionError):
        result = trainer.predict(
            jobs.sequences(8, 1), min_new_tokens=length, max_new_tokens=length, **options
        )
    return result.predictions


@pytest.mark.parametrize(
    "options", [{"do_sample": True}, {"num_beams": 2}, {"synced_gpus": True}], ids=str
)
def test_ranks_generate_to_different_lengths_with_no_remote_read(ours, tmp_path, options):
    plain = {name: value for name, value in options.items() if name != "synced_gpus"}
    expected = ours.run(predict, tmp_path, None, **plain)
    assert_close(ours.run(predict, tmp_path, config_of(3), **options), expected)
