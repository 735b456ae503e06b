"""Models with tensor parallelism under a DeepSpeed config, whose ranks are all data-parallel."""

from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from transformers.distributed import DistributedConfig

from shardwise.adapters import deepspeed
from tests.deepspeed_jobs import jobs

REFUSED = {"expected_exception": NotImplementedError, "match": '"stage": 3.*ShardedTrainer'}


def load(pretrained):
    # transformers puts the mesh on whichever accelerator torch was built for.
    with mock.patch("torch._C._get_accelerator", lambda: torch.device("cpu")):
        config = DistributedConfig(tp_size=2)
        return AutoModelForCausalLM.from_pretrained(pretrained, distributed_config=config)


def refuses(folder, pretrained):
    def arguments(stage, **more):
        jobs.start_anew()
        return TrainingArguments(folder, deepspeed=jobs.config_of(stage), **jobs.ARGUMENTS | more)

    jobs.start_anew()
    model, older = load(pretrained), AutoModelForCausalLM.from_pretrained(pretrained)
    older._tp_size = 2  # all that shows it, where the pieces are plain tensors
    for split in (model, older):
        with pytest.raises(**REFUSED):
            deepspeed.initialize(model=split, config={"train_batch_size": 2})
    for saving in ("no", "steps"):
        with pytest.raises(**REFUSED):
            Trainer(model, arguments(2, save_strategy=saving))
    at_stage_3 = arguments(3)
    with pytest.raises(**REFUSED):
        Trainer(load(pretrained), at_stage_3)


def test_they_are_refused_before_training(ours, pretrained, tmp_path):
    ours.run(refuses, str(tmp_path), pretrained[True])
