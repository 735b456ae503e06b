"""The stock `Trainer` with a DeepSpeed config, beside plain DDP."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoModelForTokenClassification, Trainer

from shardwise._stage3.weight import Weight
from shardwise.adapters.deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from shardwise.integration import is_sharded
from tests.deepspeed_jobs import jobs
from tests.deepspeed_jobs.jobs import BEST, OFFLOAD, config_of, fine_tune
from tests.support.reference import assert_close
from tests.transformers_adapter import test_quantized as quantized

CONFIGS = {
    **{f"stage {stage}": config_of(stage) for stage in range(4)},
    **{f"stage {stage} with offload": config_of(stage, OFFLOAD) for stage in range(4)},
}
CHANGES = {
    "whole": (True, None),
    "more tokens": (True, jobs.with_more_tokens),
    "more tokens, untied": (False, jobs.with_more_tokens),
    "LoRA": (True, jobs.with_lora),
    "LoRA and more tokens": (False, jobs.with_lora_and_more_tokens),
}


@pytest.fixture(scope="module")
def plain(ours, pretrained, tmp_path_factory):
    """DDP's result, by the change to the model."""
    results = {}

    def result(name):
        if name not in results:
            tied, change = CHANGES[name]
            folder = tmp_path_factory.mktemp("plain")
            results[name] = ours.run(
                fine_tune, folder, pretrained[tied], None, change=change, **BEST
            )
        return results[name]

    return result


@pytest.mark.parametrize(
    ("config", "change"),
    [
        ("stage 0", "whole"),
        ("stage 0 with offload", "LoRA"),
        ("stage 1", "LoRA and more tokens"),
        ("stage 1 with offload", "whole"),
        ("stage 2", "more tokens"),
        ("stage 2 with offload", "LoRA"),
        ("stage 3", "whole"),
        ("stage 3", "more tokens"),
        ("stage 3", "LoRA and more tokens"),
        ("stage 3 with offload", "LoRA"),
        ("stage 3 with offload", "more tokens, untied"),
    ],
)
def test_it_trains_resumes_and_keeps_the_best_as_ddp(
    ours, plain, pretrained, tmp_path, config, change
):
    tied, changed = CHANGES[change]
    job = (fine_tune, tmp_path, pretrained[tied], CONFIGS[config])
    for resume in (None, tmp_path / "checkpoint-2"):
        assert_close(ours.run(*job, resume, change=changed, **BEST), plain(change))
    if "LoRA" not in change:
        model, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
        assert not any(report.values())
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied


def test_offload_keeps_the_optimizer_that_was_asked_for(ours, pretrained, tmp_path):
    job = (fine_tune, tmp_path, pretrained[True])
    expected = ours.run(*job, None, optim="sgd")
    assert_close(ours.run(*job, CONFIGS["stage 2 with offload"], optim="sgd"), expected)


def evaluated(folder, pretrained, config):
    """With a new head, which every rank initialises, and no training."""
    args = jobs.arguments_for(folder, config)
    with mock.patch.object(Weight, "_exported", side_effect=AssertionError("a whole copy")):
        model = AutoModelForTokenClassification.from_pretrained(pretrained, num_labels=37)
    assert is_sharded(model.score.weight) == bool(config)
    return Trainer(model, args).predict(jobs.sequences(6, 1)).predictions


def test_stage_3_loads_in_shards_and_predicts_with_no_optimizer(ours, pretrained, tmp_path):
    config = config_of(3, optimizer=jobs.OPTIMIZER, scheduler=jobs.SCHEDULER)
    job = (evaluated, tmp_path, pretrained[True])
    assert_close(ours.run(*job, config), ours.run(*job, None))


def saved_in_shards(folder, pretrained):
    config = config_of(3, {"stage3_gather_16bit_weights_on_model_save": False})
    trainer = jobs.trainer_for(folder, pretrained, config, max_steps=2)
    trainer.train()
    trainer.save_model()
    assert not list(folder.glob("*.safetensors"))
    assert_close(get_fp32_state_dict_from_zero_checkpoint(folder), trainer.model.state_dict())
    with pytest.raises(AttributeError, match=r"shardwise.*pipeline_parallelism"):
        trainer.model_wrapped.pipeline_parallelism()
    with pytest.raises(AttributeError, match=r"shardwise.*bit16_groups"):
        _ = trainer.model_wrapped.optimizer.bit16_groups


def test_without_the_gather_key_the_weights_are_in_a_checkpoint(ours, pretrained, tmp_path):
    ours.run(saved_in_shards, tmp_path, pretrained[True])


def split_tensors(folder, pretrained):
    with pytest.raises(AttributeError, match=r"shardwise.*Tensor parallelism is not supported"):
        fine_tune(folder, pretrained, config_of(2, tensor_parallel={"autotp_size": 2}))


def test_tensor_parallelism_is_refused_by_name(ours, pretrained, tmp_path):
    ours.run(split_tensors, tmp_path, pretrained[True])


def uncounted(folder, pretrained):
    with (
        mock.patch("torch.cuda.is_available", return_value=False),
        pytest.raises(RuntimeError, match=r"Accelerate counts one.*--use_cpu"),
    ):
        fine_tune(folder, pretrained, config_of(2), use_cpu=False)


def test_ranks_that_would_all_get_the_same_data_are_refused(ours, pretrained, tmp_path):
    ours.run(uncounted, tmp_path, pretrained[True])


def what_the_libraries_read(wide):
    import deepspeed
    from transformers.integrations.deepspeed import prevent_arange_dtype_change
    from trl.models.utils import add_hooks, remove_hooks

    jobs.start_anew()
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}}
    stage_3 = {**config, "zero_optimization": {"stage": 3}}
    with prevent_arange_dtype_change(), deepspeed.zero.Init(config_dict_or_path=stage_3):
        types = torch.arange(3.0).dtype, torch.ones(3).dtype
        layer = torch.nn.Linear(3, 5)
    assert types == (torch.float32, torch.bfloat16)
    assert (layer.weight.ds_shape, layer.weight.ds_numel) == ((5, 3), 15)
    engine, optimizer, *_ = deepspeed.initialize(model=layer, config=stage_3)
    remove_hooks(engine), add_hooks(engine)
    assert optimizer is None and is_sharded(layer.weight)

    model = quantized.load(wide, torch.float32)
    deepspeed.initialize(model=model, config=config)
    found = {(hasattr(param, "quant_state"), param.dtype) for param in model.parameters()}
    assert found == {(True, torch.float32), (False, torch.bfloat16)}


def test_bf16_spares_ranges_and_packed_weights_and_trl_needs_no_optimizer(ours, tmp_path):
    ours.run(what_the_libraries_read, quantized.save_wide_llama(tmp_path))


def qlora(folder, pretrained, config, resume=None):
    saving = {"save_strategy": "steps", "save_steps": 2}
    # The two ranks' mean is then exact, and nothing rounds to another code.
    exact = {"max_grad_norm": 0, "gradient_accumulation_steps": 1}
    args = jobs.arguments_for(folder, config, optim="paged_adamw_8bit", **saving, **exact)
    trainer = Trainer(
        quantized.load(pretrained, torch.uint8), args, train_dataset=jobs.sequences(16, 0)
    )
    trainer.train(resume and str(resume))
    dist.barrier()
    return quantized.result(trainer)


def test_qlora_trains_and_resumes_at_stage_3(ours, tmp_path):
    pretrained = quantized.save_wide_llama(tmp_path / "model")
    expected = ours.run(qlora, tmp_path / "plain", pretrained, None)
    for resume in (None, tmp_path / "checkpoint-2"):
        assert_close(ours.run(qlora, tmp_path, pretrained, config_of(3), resume), expected)
