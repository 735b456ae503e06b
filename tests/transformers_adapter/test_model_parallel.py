"""`ShardedTrainer` with tensor and expert parallelism, beside the real `Trainer` on one process."""

import os
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate import ParallelismConfig
from accelerate.state import AcceleratorState
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from transformers import AutoConfig, AutoModelForCausalLM, default_data_collator
from transformers.distributed import DistributedConfig

import shardwise
from shardwise.adapters.transformers import ShardedAccelerator, ShardedDistributedConfig
from tests.support.reference import assert_close, assert_same_on_all_ranks
from tests.transformers_adapter.test_trainer import build, logs

SIZES = {
    "vocab_size": 37,
    "hidden_size": 16,
    "intermediate_size": 22,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "initializer_range": 0.2,
}
MODELS = {
    "llama": {"tie_word_embeddings": True},
    # Its q_norm and k_norm sum their gradients over the mesh, in hooks of their own.
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
}
GLOBAL_BATCH = 4
ARGUMENTS = {
    "max_steps": 3,
    "gradient_accumulation_steps": 2,
    "max_grad_norm": 0.5,
    "adam_epsilon": 1e-3,
    "save_strategy": "steps",
    "save_steps": 2,
    "include_num_input_tokens_seen": "all",
}


def sequences(count, seed):
    """Each has another number of labels, so that a wrong count of tokens shows."""
    tokens = torch.randint(37, (count, 7), generator=torch.Generator().manual_seed(seed))
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(7) <= number % 5, -100)}
        for number, row in enumerate(tokens)
    ]


class Stream(torch.utils.data.IterableDataset):
    """Only rank 0 reads one, and deals out the batches."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def with_noise(rows):
    batch = default_data_collator(rows)
    batch["input_ids"][:, 0] = random.randrange(37)
    return batch


def load(source, sizes=None, kind=ShardedDistributedConfig, **keywords):
    # transformers puts the mesh on whichever accelerator torch was built for.
    with mock.patch("torch._C._get_accelerator", lambda: torch.device("cpu")):
        config = None if sizes is None else kind(**sizes)
        return AutoModelForCausalLM.from_pretrained(source, distributed_config=config, **keywords)


def trainer_of(folder, model, sharding=None, given=None, **arguments):
    """With no `sharding`, the real `Trainer`. The global batch is the same on any mesh."""
    ranks = dist.get_world_size() // (model.tp_size or 1) if dist.is_initialized() else 1
    batch = {f"per_device_{use}_batch_size": GLOBAL_BATCH // ranks for use in ("train", "eval")}
    data = {"train_dataset": sequences(24, 0), "eval_dataset": sequences(8, 1)}
    given = {"model": model, **data, **(given or {})}
    if sharding is not None:
        given["sharding"] = sharding
    stage = None if sharding is None else 1  # which names no stage
    return build(folder, stage, given=given, **{**ARGUMENTS, **batch, **arguments})


def run(folder, source, sizes=None, sharding=None, resume=None, dtype=None, **arguments):
    """Train, evaluate and save. Returns what must not depend on the mesh."""
    model = load(source, sizes, dtype=dtype)
    if adapter := arguments.pop("adapter", None):
        model = PeftModel.from_pretrained(model, adapter, is_trainable=True)
    trainer = trainer_of(folder, model, sharding, **arguments)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    trainer.evaluate()
    predicted = trainer.predict(type(trainer.train_dataset)(sequences(7, 2)))  # it ends short
    trainer.save_model(folder / "final")
    if dist.is_initialized():
        dist.barrier()
        report = trainer.memory_report()
        assert report.ranks < 4 or report.sharded.state < 0.7 * report.unsharded.state
    (file,) = (folder / "final").glob("*.safetensors")
    predictions = predicted.predictions
    logits = predictions[0] if isinstance(predictions, tuple) else predictions
    return {
        "logs": logs(trainer),
        "counts": [trainer.state.num_input_tokens_seen, trainer.state.total_flos],
        "labels": torch.tensor(predicted.label_ids),
        "probabilities": torch.tensor(logits).softmax(-1),
        "weights": load_file(file),
    }


def alone(*args, **kwargs):
    # TrainingArguments and Accelerate leave settings in the environment.
    with mock.patch.dict(os.environ):
        try:
            return run(*args, **kwargs)
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)


def assert_all_close(results, expected):
    for result in results:
        assert_close(result, expected)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    for name, own in MODELS.items():
        torch.manual_seed(0)
        config = AutoConfig.for_model(name, **SIZES, **own)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder / name)
    return folder


@pytest.fixture(scope="module")
def plain(sources):
    """By model, what one process gives. Its files are in `sources / "plain" / model`."""
    return {name: alone(sources / "plain" / name, sources / name) for name in MODELS}


def saved_state(folder):
    return torch.load(folder / "checkpoint-2" / "optimizer.pt", weights_only=True)


MESHES = {
    "tp 2, dp 2": ("llama", {"tp_size": 2}, {}),
    "tp 2, ep 4, dp 2": ("qwen3_moe", {"tp_size": 2, "ep_size": 4}, {"offload_optimizer": True}),
    "ep 2, dp 4, stage 3": ("qwen3_moe", {"ep_size": 2}, {"stage": 3}),
}


@pytest.mark.parametrize("mesh", MESHES)
def test_it_trains_saves_and_resumes_like_one_process(four, sources, plain, tmp_path, mesh):
    name, sizes, sharding = MESHES[mesh]
    source, saved = sources / name, tmp_path / "first" / "checkpoint-2"
    assert_all_close(four.run(run, saved.parent, source, sizes, sharding), plain[name])
    ours, theirs = saved_state(saved.parent), saved_state(sources / "plain" / name)
    assert_close(ours["state"], theirs["state"])
    assert ours["param_groups"] == theirs["param_groups"]
    assert_all_close(four.run(run, tmp_path / "same", source, sizes, sharding, saved), plain[name])
    assert_close(alone(tmp_path / "alone", source, resume=saved), plain[name])


def test_experts_move_between_meshes_and_formats(two, sources, plain, tmp_path):
    """The real Trainer saves a tensor for each expert, and would skip those when it resumes."""
    source, expected = sources / "qwen3_moe", plain["qwen3_moe"]
    theirs = sources / "plain" / "qwen3_moe" / "checkpoint-2"
    sizes = {"tp_size": 2, "ep_size": 2}
    # With one batch at a time this changes nothing, but Trainer would divide the count by tp_size.
    arguments = {"average_tokens_across_devices": False}
    assert_all_close(two.run(run, tmp_path / "a", source, sizes, {}, **arguments), expected)
    ours = tmp_path / "a" / "checkpoint-2"
    assert_all_close(two.run(run, tmp_path / "b", source, {"ep_size": 2}, {}, ours), expected)
    assert_all_close(two.run(run, tmp_path / "c", source, sizes, {}, theirs), expected)
    assert_all_close(two.run(run, tmp_path / "d", source, {"tp_size": 1}, {}, theirs), expected)


def test_lora_on_a_stream_with_a_parallelism_config(four, sources, tmp_path):
    source, adapter = sources / "llama", tmp_path / "adapter"
    lora = LoraConfig(r=2, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    torch.manual_seed(0)
    get_peft_model(load(source), lora).save_pretrained(adapter)
    arguments = {"adapter": adapter, "given": {"train_dataset": Stream(sequences(24, 0))}}
    expected = alone(tmp_path / "plain", source, **arguments)
    arguments["parallelism_config"] = ParallelismConfig(tp_size=2, dp_replicate_size=2)
    for resume in (None, tmp_path / "ours" / "checkpoint-2"):
        results = four.run(run, tmp_path / "ours", source, {"tp_size": 2}, {}, resume, **arguments)
        assert_all_close(results, expected)


def whole(model):
    return {
        name: param.full_tensor() if isinstance(param, DTensor) else param
        for name, param in model.named_parameters()
    }


def trains_bf16_as_torch_does(folder, source):
    """Tensor parallelism rounds otherwise than one process, so this follows a plain loop on it."""
    ours, theirs = (load(source, {"tp_size": 2}, DistributedConfig, dtype="bfloat16") for _ in "ab")
    arguments = {"gradient_accumulation_steps": 1, "max_grad_norm": 0, "optim": "adamw_torch"}
    arguments |= {"lr_scheduler_type": "constant", "train_sampling_strategy": "sequential"}
    # The earliest counts as the best, so that it is not the last.
    arguments |= {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    arguments |= {"metric_for_best_model": "epoch", "greater_is_better": False, "bf16": True}
    given = {"compute_metrics": lambda _: {"epoch": trainer.state.epoch}}
    trainer = trainer_of(folder, ours, {}, given, weight_decay=0, **arguments)
    trainer.train()
    optimizer = torch.optim.AdamW(theirs.train().parameters(), 1e-2, eps=1e-3, weight_decay=0)
    for start in (0, GLOBAL_BATCH):
        with torch.autocast("cpu"):
            loss = theirs(**default_data_collator(sequences(24, 0)[start:][:GLOBAL_BATCH])).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert trainer.state.global_step == 3
    torch.testing.assert_close(whole(ours), whole(theirs), rtol=0, atol=0)


def test_bf16_and_the_best_model(two, sources, tmp_path):
    two.run(trains_bf16_as_torch_does, tmp_path, sources / "llama")


def shares_batches(folder, source):
    def trainer(**arguments):
        return trainer_of(folder, model, {}, {"data_collator": with_noise}, **arguments)

    model = load(source, {"tp_size": 2})
    # Trainer seeds the workers by rank. A pool's ranks may not start any, so call that directly.
    with mock.patch("torch.initial_seed", lambda: 0):
        trainer(dataloader_num_workers=1).get_train_dataloader().worker_init_fn(0)
    draws = [None, None]
    dist.all_gather_object(draws, random.random())
    assert draws[0] == draws[1]

    seeded_by_rank = trainer()
    random.seed(dist.get_rank())
    with pytest.raises(RuntimeError, match="Do not seed or split the data by rank"):
        seeded_by_rank.train()
    assert seeded_by_rank.accelerator.gather_for_metrics(["text"]) == ["text"]

    trainer(max_steps=2).train()
    dist.barrier()
    if dist.get_rank() == 1:  # as if fewer ranks had saved it
        (folder / "checkpoint-2" / "rng_state_1.pth").unlink()
    trainer(max_steps=4).train(str(folder / "checkpoint-2"))

    def draws_on_rank_0(rows):
        torch.rand(1)
        return default_data_collator(rows)

    given = {"train_dataset": Stream(sequences(24, 0)), "data_collator": draws_on_rank_0}
    trainer_of(folder, model, {}, given, max_steps=1).train()
    assert_same_on_all_ranks([torch.rand(1)])


def test_ranks_that_share_a_batch_draw_the_same_or_raise(two, sources, tmp_path):
    two.run(shares_batches, tmp_path, sources / "llama")


def refuses(folder, source):
    model = load(source, {"tp_size": 2})
    for sharding, arguments, words in [
        ({"stage": 1}, {}, "Use sharding={'stage': 2}"),
        ({"stage": 3}, {}, "Stage 3 .* Use sharding={'stage': 2}"),
        ({"overlap_gather": True}, {}, "overlap_gather.* Leave it out"),
        ({"shard_group_size": 2}, {}, "shard_group_size.* Leave it out"),
        ({}, {"train_sampling_strategy": "batch_rebalance"}, "group_by_length"),
        ({}, {"parallelism_config": ParallelismConfig(tp_size=4)}, "loaded with tp_size=2"),
        ({}, {"parallelism_config": ParallelismConfig(cp_size=2)}, "Remove cp_size"),
    ]:
        with pytest.raises(ValueError, match=words):
            trainer_of(folder, model, sharding, **arguments)
    with pytest.raises(ValueError, match=r"Stage 3 .* Use sharding={'stage': 2}"):
        build(folder, 3, given={"model_init": lambda: load(source, {"tp_size": 2})})
    with pytest.raises(ValueError, match=r"loaded with tp_size=1.*ShardedDistributedConfig"):
        trainer_of(folder, load(source), {}, parallelism_config=ParallelismConfig(tp_size=2))
    with pytest.raises(ValueError, match=r"wrapped in FSDP.*ShardedDistributedConfig"):
        trainer_of(folder, load(source, {"fsdp_size": 2}, DistributedConfig), {})
    with pytest.raises(ValueError, match="Leave pp_size out"):
        trainer_of(folder, load(source, {"pp_size": 2}, tie_word_embeddings=False), {})
    sharded = shardwise.ShardedOptimizer([torch.nn.Parameter(torch.ones(2))], torch.optim.SGD)
    with pytest.raises(ValueError, match="Pass a plain optimizer"):
        trainer_of(folder, model, {}, {"optimizers": (sharded, None)})
    with pytest.raises(ValueError, match="need a multiple of 4 ranks"):
        ShardedDistributedConfig(tp_size=4)
    with pytest.raises(ValueError, match="offload_optimizer"):
        ShardedDistributedConfig(tp_size=2, fsdp_cpu_offload=True)

    by_hand = load(source)
    parallelize_module(by_hand.model.layers[0].mlp.up_proj, mesh_of(model), ColwiseParallel())
    with pytest.raises(ValueError, match=r"up_proj.weight is a DTensor.*your own loop"):
        trainer_of(folder, by_hand, {})
    older = load(source)
    older._tp_size = 2  # all that shows it, where the pieces are plain tensors
    with pytest.raises(ValueError, match=r"transformers 5.27 or later"):
        trainer_of(folder, older, {})
    for split in (model, older):
        with pytest.raises(ValueError, match="Use ShardedTrainer"):
            ShardedAccelerator(cpu=True).prepare(split)


def mesh_of(model):
    return model.lm_head.weight.device_mesh


def trains_only_under_ours(folder, source):
    model = load(source, {"ep_size": 2})
    with pytest.raises(RuntimeError, match="only ShardedTrainer averages"):
        trainer_of(folder, model, save_strategy="no").train()


def test_what_cannot_work_is_refused(two, sources, tmp_path):
    two.run(refuses, tmp_path, sources / "llama")
    two.run(trains_only_under_ours, tmp_path, sources / "qwen3_moe")
