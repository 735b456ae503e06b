"""`ShardedTrainer` beside the real `Trainer`, on the same script."""

import copy
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState
from torch.nn.parallel import DistributedDataParallel
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.optimization import LayerWiseDummyOptimizer

import shardwise
from shardwise.adapters.transformers import ShardedTrainer
from tests.support import forks
from tests.support.launch import ROOT, forked_ranks, torchrun
from tests.support.reference import assert_close, assert_matches

STAGES = pytest.mark.parametrize("stage", [1, 2, 3])


def tiny_llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 37, "hidden_size": 12, "intermediate_size": 19, "num_hidden_layers": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True))


def sequences(count, seed):
    tokens = torch.randint(37, (count, 9), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": row} for row in tokens]


def build(folder, stage, *, given=None, kind=None, **arguments):
    """With no stage, the real `Trainer`. `given` are the trainer's own keywords."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    arguments = copy.deepcopy(arguments)  # Trainer writes into accelerator_config
    arguments = {
        "use_cpu": True,
        "max_steps": 6,
        "per_device_train_batch_size": 2,
        "learning_rate": 1e-2,
        # The default would blow up the rounding of gradients that are nearly zero.
        "adam_epsilon": 1e-4,
        "weight_decay": 0.1,
        "warmup_steps": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": "none",
        **arguments,
    }
    given = {"train_dataset": sequences(28, 0), "eval_dataset": sequences(6, 1), **(given or {})}
    if "model" not in given and "model_init" not in given:
        given["model"] = tiny_llama()
    if stage:
        given["sharding"] = {**({"stage": stage} if stage > 1 else {}), **given.get("sharding", {})}
    kind = kind or (ShardedTrainer if stage else Trainer)
    settings = Seq2SeqTrainingArguments if issubclass(kind, Seq2SeqTrainer) else TrainingArguments
    return kind(args=settings(str(folder), **arguments), **given)


def trained(folder, stage, resume=None, **arguments):
    trainer = build(folder, stage, **arguments)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    if dist.is_initialized():
        dist.barrier()  # rank 0 has written its files
    return trainer


def logs(trainer):
    keys = ("loss", "grad_norm", "learning_rate", "eval_loss")
    return [{key: log[key] for key in keys if key in log} for log in trainer.state.log_history]


def assert_same_run(ours, theirs):
    assert_matches(ours.model, theirs.model)
    assert_close(logs(ours), logs(theirs))
    assert any("grad_norm" in log for log in logs(ours))


def matches(folder, stage, arguments):
    ours = trained(folder / "ours", stage, **arguments)
    assert_same_run(ours, trained(folder / "theirs", None, **arguments))
    assert ours.optimizer.optimizer.stage == stage
    assert isinstance(ours.model_wrapped, DistributedDataParallel) == (stage == 1)
    report = ours.memory_report()
    assert report.sharded.state <= 0.7 * report.unsharded.state
    assert (report.sharded.gradients < report.unsharded.gradients) == (stage > 1)
    assert (report.sharded.parameters < report.unsharded.parameters) == (stage == 3)


CASES = {
    "defaults": {},
    "7 batches, accumulation 3": {
        "gradient_accumulation_steps": 3,
        "optim": "sgd",
        "learning_rate": 0.5,
    },
    "no clipping": {"max_grad_norm": 0, "optim": "sgd", "eval_strategy": "steps", "eval_steps": 2},
    "whole tensors": {"optim": "adafactor"},
    "activation checkpointing": {"activation_checkpointing": True, "optim": "adamw_torch"},
    "each batch reduced": {
        "gradient_accumulation_steps": 2,
        "accelerator_config": {"gradient_accumulation_kwargs": {"sync_each_batch": True}},
    },
}


@STAGES
@pytest.mark.parametrize("case", CASES)
def test_it_gives_the_same_weights_and_logs(two, tmp_path, stage, case):
    two.run(matches, tmp_path, stage, CASES[case])


def matches_in_bf16(folder):
    def autocast():
        return {"bf16": True, "optim": "sgd"}

    def bf16_weights():
        return {"given": {"model": tiny_llama().bfloat16()}}

    for make in (autocast, bf16_weights):
        ours, theirs = (trained(folder, stage, **make()) for stage in (1, None))
        assert_same_run(ours, theirs)
    assert_same_run(*(trained(folder, stage, **autocast()) for stage in (3, 2)))
    given = {"model": tiny_llama().bfloat16(), "sharding": {"master_weights": True}}
    assert trained(folder, 2, given=given).memory_report().sharded.master_weights > 0


def test_bf16_gets_masters_only_on_request(two, tmp_path):
    two.run(matches_in_bf16, tmp_path)


def saved_state(checkpoint):
    saved = torch.load(checkpoint / "optimizer.pt", weights_only=True)
    return saved["state"], saved["param_groups"]


def resumes_both_ways(folder, stage, arguments):
    ours = trained(folder / "ours", stage, **arguments)
    theirs = trained(folder / "theirs", None, **arguments)
    assert_same_run(ours, theirs)
    mine, real = (folder / name / "checkpoint-2" for name in ("ours", "theirs"))
    assert {file.name for file in mine.iterdir()} == {file.name for file in real.iterdir()}
    assert_close(saved_state(mine)[0], saved_state(real)[0])
    assert saved_state(mine)[1] == saved_state(real)[1]
    assert_same_run(trained(folder / "a", None, mine, **arguments), theirs)
    assert_same_run(trained(folder / "b", stage, real, **arguments), theirs)


BEST = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}
SAVING = {
    "steps": {"save_strategy": "steps", "save_steps": 2},
    "best": {"save_strategy": "best", **BEST},
    "load best": {
        "save_strategy": "steps",
        "save_steps": 2,
        "load_best_model_at_end": True,
        **BEST,
    },
    "adafactor": {"save_strategy": "steps", "save_steps": 2, "optim": "adafactor"},
}


@pytest.mark.parametrize(
    ("case", "stage"),
    [("steps", 1), ("adafactor", 1), ("best", 2), ("load best", 2), ("adafactor", 2)]
    + [(case, 3) for case in SAVING if case != "best"],
)
def test_checkpoints_go_both_ways(two, tmp_path, stage, case):
    two.run(resumes_both_ways, tmp_path, stage, SAVING[case])


def saves(folder):
    trained(folder, 2, **SAVING["steps"])


def resumes(folder, stage):
    ours, theirs = (trained(folder / "next", s, folder / "checkpoint-2") for s in (stage, None))
    assert_same_run(ours, theirs)


def test_a_checkpoint_resumes_on_more_ranks(two, three, tmp_path):
    two.run(saves, tmp_path)
    for stage in (1, 2, 3):
        three.run(resumes, tmp_path, stage)


def own_optimizer(model, sharded_at=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    if sharded_at:
        optimizer = shardwise.shard_optimizer(optimizer, stage=sharded_at, module=model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    return {"model": model, "optimizers": (optimizer, scheduler)}


def takes_any_optimizer(folder, stage):
    theirs = trained(folder, None, given=own_optimizer(tiny_llama()))
    assert_same_run(trained(folder, stage, given=own_optimizer(tiny_llama())), theirs)
    assert_same_run(trained(folder, 1, given=own_optimizer(tiny_llama(), stage)), theirs)

    given = {"optimizer_cls_and_kwargs": (torch.optim.RMSprop, {"lr": 1e-3, "eps": 1e-3})}
    assert_same_run(*(trained(folder, s, given=copy.deepcopy(given)) for s in (stage, None)))

    class Custom(ShardedTrainer):
        def create_optimizer(self, model=None):
            self.optimizer, self.lr_scheduler = own_optimizer(self.model)["optimizers"]

    custom = trained(folder, stage, kind=Custom)
    assert_same_run(custom, theirs)
    assert custom.memory_report().ranks == 2

    class Mixed(ShardedTrainer, Seq2SeqTrainer):
        pass

    mixed = trained(folder, stage, kind=Mixed, given=own_optimizer(tiny_llama()))
    assert_same_run(mixed, theirs)
    assert mixed.memory_report().ranks == 2


@STAGES
def test_an_optimizer_of_the_user_is_sharded_however_it_comes(two, tmp_path, stage):
    two.run(takes_any_optimizer, tmp_path, stage)


def trains_twice(folder, stage):
    for given in ({}, {"model_init": tiny_llama}):
        pair = []
        for each in (stage, None):
            pair.append(trainer := build(folder, each, given=given, max_steps=3))
            if each:  # after this the real Trainer would train without DDP
                trainer.evaluate()
            trainer.train()
            trainer.train()
        assert_same_run(*pair)


@STAGES
def test_train_can_follow_evaluate_and_be_called_again(two, tmp_path, stage):
    two.run(trains_twice, tmp_path, stage)


class Reporter(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, optimizer, **kwargs):
        self.report = optimizer.memory_report()


def refuses(folder):
    for sharding, error, words in [
        ({"stag": 2}, TypeError, "Did you mean 'stage'"),
        ({"stage": 3, "module": tiny_llama()}, TypeError, "Leave `module` out"),
        ({"stage": 2, "offload_parameters": True}, ValueError, "stage.3"),
        ({"offload_optimizer": "nvme"}, (TypeError, ValueError), "(?i)nvme"),
        ({"reduce_in_step": True}, ValueError, "before step"),
    ]:
        with pytest.raises(error, match=words):
            build(folder, 1, given={"sharding": sharding})
    with pytest.raises(RuntimeError, match=r"sharded by train\(\)"):
        build(folder, 1).memory_report()
    arguments = build(folder, None).args
    arguments.deepspeed = "ds_config.json"
    with pytest.raises(ValueError, match=r"Remove `deepspeed`.*`shardwise run`"):
        ShardedTrainer(tiny_llama(), arguments)
    arguments.deepspeed, arguments.fsdp = None, True
    with pytest.raises(ValueError, match=r"Remove `fsdp`.*stage=3"):
        ShardedTrainer(tiny_llama(), arguments)
    with pytest.raises(ValueError, match="during backward"):
        trained(folder, 1, given={"optimizers": (LayerWiseDummyOptimizer({}), mock.Mock())})
    given = {**own_optimizer(tiny_llama(), 1), "sharding": {"bucket_cap_mb": 1}}
    with pytest.raises(ValueError, match="would be ignored"):
        trained(folder, 1, given=given)
    trained(folder, 1, given={"callbacks": [reporter := Reporter()]}, max_steps=1)
    assert reporter.report.ranks == 2


def test_what_cannot_be_honoured_is_refused(two, tmp_path):
    two.run(refuses, tmp_path)


def test_one_process_needs_no_group(tmp_path):
    # TrainingArguments and Accelerate leave settings in the environment.
    with mock.patch.dict(os.environ):
        try:
            resumes_both_ways(tmp_path, 1, SAVING["best"])
            given = {"sharding": {"offload_optimizer": True, "offload_parameters": True}}
            ours = trained(tmp_path / "offloaded", 3, given=given, **SAVING["load best"])
            assert_same_run(ours, trained(tmp_path / "plain", None, **SAVING["load best"]))
            assert ours.memory_report().host.parameters > 0
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)


EXAMPLE = ROOT / "examples" / "transformers_trainer.py"


def test_the_example_runs_under_torchrun(tmp_path):
    on_cpu = {"CUDA_VISIBLE_DEVICES": ""}
    output = forked_ranks(EXAMPLE, tmp_path, env=on_cpu, server=forks.ACCELERATE).stdout
    assert "2 ranks" in output
    assert "%|" not in output
    assert saved_state(tmp_path / "checkpoint-20")[0]


@pytest.mark.gpu
def test_the_example_runs_on_a_gpu(tmp_path):
    ranks = min(2, torch.cuda.device_count())
    torchrun(EXAMPLE, tmp_path, ranks=ranks)
    assert saved_state(tmp_path / "checkpoint-20")[0]
