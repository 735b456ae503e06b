"""QLoRA, and the 8-bit optimizers that `Trainer` builds, beside the real `Trainer`."""

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaConfig

from tests.support.reference import assert_close
from tests.transformers_adapter.test_trainer import logs, trained


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    return save_wide_llama(tmp_path_factory.mktemp("model"))


def save_wide_llama(folder):
    """State is quantised from 4,096 elements on."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    AutoModelForCausalLM.from_config(LlamaConfig(**sizes, num_attention_heads=2)).save_pretrained(
        folder
    )
    return folder


def load(pretrained, storage=None):
    """With `storage`, as frozen 4-bit weights that are packed into that type, under LoRA."""
    import peft

    if storage is None:
        return AutoModelForCausalLM.from_pretrained(pretrained)
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_quant_storage=storage
    )
    model = AutoModelForCausalLM.from_pretrained(pretrained, quantization_config=four_bits)
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=64, target_modules=["q_proj", "up_proj"]))


def result(trainer):
    return logs(trainer), [
        p.detach().clone() for p in trainer.model.parameters() if p.requires_grad
    ]


@torch.compiler.set_stance("force_eager")
def matches(folder, pretrained, optim, storage, stages):
    from bitsandbytes.optim import GlobalOptimManager

    def run(name, stage, resume=None):
        GlobalOptimManager.get_instance().initialize()
        # With no clipping the two ranks' mean is exact, and nothing rounds to another code.
        arguments = {"optim": optim, "max_grad_norm": 0, "max_steps": 4}
        saving = {"save_strategy": "steps", "save_steps": 2}
        given = {"model": load(pretrained, storage)}
        resume = resume and folder / resume / "checkpoint-2"
        return trained(folder / name, stage, resume, given=given, **arguments, **saving)

    expected = result(run("theirs", None))
    for stage in stages:
        assert_close(result(ours := run("ours", stage)), expected)
        report = ours.memory_report()
        assert report.sharded.state < report.unsharded.state
        packed = [p.nbytes for p in ours.model.parameters() if hasattr(p, "quant_state")]
        assert report.unshardable == (sum(packed) if stage == 3 else 0)
        assert ("stay whole" in str(report)) == (stage == 3 and storage is not None)
    for stage, resume in [(stages[0], "theirs"), (stages[-1], "ours"), (None, "ours")]:
        assert_close(result(run("resumed", stage, resume)), expected)
    dist.barrier()


@pytest.mark.parametrize(
    ("optim", "storage", "stages"),
    [
        ("adamw_bnb_8bit", None, [1, 2, 3]),
        ("adamw_torch_8bit", None, [1, 3]),
        ("paged_adamw_8bit", torch.uint8, [1, 2, 3]),
        ("paged_adamw_32bit", torch.bfloat16, [3]),
    ],
    ids=["bitsandbytes", "torchao", "QLoRA", "QLoRA packed as floats"],
)
def test_it_trains_saves_and_resumes(two, tmp_path, pretrained, optim, storage, stages):
    two.run(matches, tmp_path, pretrained, optim, storage, stages)
