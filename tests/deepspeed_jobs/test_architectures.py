"""transformers builds and loads a model at stage 3 as it does with no DeepSpeed config."""

import copy
from types import ModuleType
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from accelerate import init_empty_weights
from transformers.utils.loading_report import LoadStateDictInfo

from shardwise.adapters.deepspeed import _placement, install
from shardwise.adapters.deepspeed._transformers import ADJUSTMENTS
from shardwise.integration import is_sharded
from tests.accelerator.support import device
from tests.deepspeed_jobs import architectures as ways
from tests.deepspeed_jobs import jobs
from tests.deepspeed_jobs.architectures import STAGE_3, under
from tests.deepspeed_jobs.conftest import INSTALLED
from tests.support.pool import Pool
from tests.support.reference import assert_close

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
LAYERS = {**SIZES, "num_attention_heads": 2}
TEXT = {**LAYERS, "vocab_size": 32, "num_key_value_heads": 2}
IMAGES = {**LAYERS, "image_size": 8, "patch_size": 4}
TOKENS = {"input_ids": torch.arange(3, 19).view(2, 8)}


def waves(*shape):
    return torch.arange(torch.Size(shape).numel()).sin().view(shape)


# By class: its config, its inputs, and the ways to get it.
MODELS = {
    "LlamaForCausalLM": ({**TEXT, "tie_word_embeddings": True}, TOKENS, ways.WAYS),
    # Its experts are fused as they load.
    "MixtralForCausalLM": ({**TEXT, "num_local_experts": 3}, TOKENS, [ways.missing]),
    "MambaForCausalLM": ({**SIZES, "vocab_size": 32}, TOKENS, [ways.from_config]),
    # Its own branch for stage 3 fills the table of positions on rank 0 alone.
    "DistilBertForMaskedLM": (
        {"dim": 16, "hidden_dim": 24, "n_layers": 1, "n_heads": 2, "vocab_size": 32}
        | {"sinusoidal_pos_embds": True, "max_position_embeddings": 8},
        TOKENS,
        [ways.constructed, ways.resized],
    ),
    "ViTForImageClassification": (IMAGES, {"pixel_values": waves(2, 3, 8, 8)}, [ways.mismatched]),
    # Its table of positions is frozen when it is built, and trains when it is loaded.
    "WhisperForConditionalGeneration": (
        jobs.WHISPER,
        {"input_features": waves(2, 4, 8), "decoder_input_ids": TOKENS["input_ids"]},
        [ways.from_config, ways.whole],
    ),
    # It has `weight_norm`, weights that only their constructor fills, and LayerDrop.
    "Wav2Vec2ForCTC": (
        {**LAYERS, "conv_dim": [8], "conv_stride": [4], "conv_kernel": [8], "layerdrop": 0.5}
        | {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
        {"input_values": waves(2, 200)},
        [ways.from_config, ways.under_zero_init, ways.whole],
    ),
    # Its constructor calls `from_config` for its parts.
    "LlavaForConditionalGeneration": (
        {"text_config": TEXT, "vision_config": IMAGES, "image_token_index": 2},
        {"input_ids": torch.tensor([[2, 2, 2, 2, 5, 6]]), "pixel_values": waves(1, 3, 8, 8)},
        [ways.from_config, ways.whole],
    ),
}


def compare(name, folder):
    settings, inputs, chosen = MODELS[name]
    kind = getattr(hf, name)
    config = kind.config_class(**copy.deepcopy(settings))
    ways.save(kind, config, folder)
    for way in chosen:
        trains = way in (ways.from_config, chosen[-1])
        # `weight_norm` makes two weights from a third.
        assert ways.assert_as_plain(way, kind, config, folder, inputs if trains else None) <= 3


@pytest.mark.parametrize("name", MODELS)
def test_it_is_the_plain_model_and_never_whole(ours, tmp_path, name):
    ours.run(compare, name, tmp_path)


class OrderedByRank(set):
    """A set as ranks with different hash seeds have it. Forked ranks share their seed."""

    def __iter__(self):
        return iter(sorted(super().__iter__(), reverse=dist.get_rank() == 1))

    def __sub__(self, other):
        return OrderedByRank(self.difference(other))


def load_in_two_orders(folder):
    original = LoadStateDictInfo.missing_and_mismatched
    ways.save(hf.LlamaForCausalLM, config := jobs.llama_config(), folder)
    with mock.patch.object(
        LoadStateDictInfo, "missing_and_mismatched", lambda info: OrderedByRank(original(info))
    ):
        assert ways.assert_as_plain(ways.missing, hf.LlamaForCausalLM, config, folder) == 1


def test_ranks_may_list_the_missing_weights_in_any_order(ours, tmp_path):
    ours.run(load_in_two_orders, tmp_path)


def builds(pretrained):
    yield lambda: hf.AutoModelForCausalLM.from_config(jobs.llama_config())
    yield lambda: hf.AutoModelForSequenceClassification.from_pretrained(pretrained)


def build_in_bf16(pretrained):
    zero = {"stage": 3, **jobs.OFFLOAD}
    for build in builds(pretrained):
        with under(None):
            plain = build()
        with under({**STAGE_3, "bf16": {"enabled": True}, "zero_optimization": zero}):
            model = build()
        for param in plain.parameters():
            param.data = param.data.bfloat16()
        (kinds, values), (plain_kinds, plain_values) = map(ways.facts_of, (model, plain))
        assert kinds == plain_kinds and is_sharded(model.get_input_embeddings().weight)
        torch.testing.assert_close(values, plain_values, rtol=0, atol=0)


def test_a_config_with_bf16_rounds_the_plain_weights_and_spares_buffers(ours, pretrained):
    ours.run(build_in_bf16, pretrained[True])


def build_for_a_device(pretrained):
    """Its group, like NCCL's, takes no tensor on the CPU."""
    for build in builds(pretrained):
        with under(None):
            plain = build()
        with under(STAGE_3), mock.patch.object(_placement, "local_device", device):
            model = build()
        assert is_sharded(model.get_input_embeddings().weight)
        assert {each.device for each in (*model.parameters(), *model.buffers())} == {device()}
        torch.testing.assert_close(
            ways.facts_of(model)[1], ways.facts_of(plain)[1], rtol=0, atol=0, check_device=False
        )


@pytest.mark.parametrize("backend", ["simccl", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_the_plain_model_reaches_the_device_as_shards(backend, pretrained):
    with Pool(2, backend, INSTALLED) as pool:
        pool.run(install)
        pool.run(build_for_a_device, pretrained[True])


def ask_as_a_script(pretrained):
    with under(STAGE_3):
        model = hf.AutoModelForCausalLM.from_pretrained(pretrained)
        assert hf.integrations.is_deepspeed_zero3_enabled()
        assert model.lm_head.weight.ds_numel == jobs.VOCABULARY * 16
        assert model.resize_token_embeddings(40).weight.ds_shape == (40, 16)
        with pytest.raises(ValueError, match="device_map"):
            hf.AutoModelForCausalLM.from_pretrained(pretrained, device_map="cpu")


def test_a_script_still_sees_stage_3(ours, pretrained):
    ours.run(ask_as_a_script, pretrained[True])


def build_on_the_meta_device(pretrained):
    with under(STAGE_3):
        for context in (torch.device("meta"), init_empty_weights()) * (dist.get_rank() == 0):
            with context:
                model = hf.AutoModelForCausalLM.from_config(jobs.llama_config())
            assert all(param.is_meta for param in model.parameters())
        with torch.device("meta"), pytest.raises(RuntimeError, match="Use from_config"):
            hf.AutoModelForCausalLM.from_pretrained(pretrained)


def test_one_rank_may_build_on_the_meta_device(ours, pretrained):
    ours.run(build_on_the_meta_device, pretrained[True])


def with_trainable_tokens(model):
    config = jobs.lora_config()
    config.trainable_token_indices = [3, 5]
    torch.manual_seed(1)
    return peft.get_peft_model(model, config)


def test_peft_trains_single_tokens(ours, pretrained, tmp_path):
    job = (jobs.fine_tune, tmp_path, pretrained[False])
    results = [
        ours.run(*job, config, change=with_trainable_tokens, max_steps=2)
        for config in (jobs.config_of(3), None)
    ]
    assert_close(*results)


def adjust_another_version():
    class PreTrainedModel(torch.nn.Module):
        pass

    module = ModuleType("modeling_utils")
    module.PreTrainedModel = PreTrainedModel
    module.is_deepspeed_zero3_enabled = hf.integrations.is_deepspeed_zero3_enabled
    ADJUSTMENTS["transformers.modeling_utils"](module)
    with under(STAGE_3), pytest.warns(UserWarning, match="in its own way at stage 3"):
        PreTrainedModel()
        assert module.is_deepspeed_zero3_enabled()


def test_a_version_that_lacks_a_name_keeps_its_branches_and_says_so(ours):
    ours.run(adjust_another_version)
