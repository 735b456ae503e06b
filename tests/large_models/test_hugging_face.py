"""Hugging Face's models at stage 3, made from small configs."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise
from tests.large_models.support import no_lone_reads, stage_3, whole_weights
from tests.support import forks
from tests.support.graces import graces
from tests.support.pool import pool_fixture
from tests.support.reference import assert_close, assert_matches, this_rank

LLAMA = {
    "vocab_size": 31,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "eos_token_id": None,
}


def build(name):
    import peft
    import transformers as hf

    torch.manual_seed(0)
    if name == "gpt2":
        drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
        sizes = {"vocab_size": 31, "n_positions": 32, "n_embd": 16, "n_layer": 3, "n_head": 2}
        return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **drops, eos_token_id=None))
    if name == "t5":
        sizes = {"vocab_size": 31, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2}
        config = hf.T5Config(**sizes, num_heads=2, dropout_rate=0.0, decoder_start_token_id=0)
        return hf.T5ForConditionalGeneration(config)
    if name == "mixtral":
        return hf.MixtralForCausalLM(hf.MixtralConfig(**LLAMA, num_local_experts=8))
    if name == "switch":  # each expert is a module, and ranks call different ones
        sizes = {"vocab_size": 31, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2}
        sizes |= {"num_decoder_layers": 2, "num_sparse_encoder_layers": 2, "num_experts": 12}
        quiet = {"dropout_rate": 0.0, "router_jitter_noise": 0.0, "decoder_start_token_id": 0}
        config = hf.SwitchTransformersConfig(
            **sizes, **quiet, num_heads=2, num_sparse_decoder_layers=1
        )
        return hf.SwitchTransformersForConditionalGeneration(config)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA))
    if name == "lora":
        config = peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")
        return peft.get_peft_model(model, config)
    return model


def tokens(step, rank):
    return torch.randint(1, 31, (2, 5), generator=torch.Generator().manual_seed(99 * step + rank))


def language_loss(model, step, rank):
    return model(input_ids=tokens(step, rank), labels=tokens(step, rank)).loss


def pair_of(model, **hyperparameters):
    options = {"bucket_cap_mb": 4e-3}  # two or three buckets to a block
    return stage_3(model=model, loss=language_loss, options=options, lr=0.02, **hyperparameters)


_three = pool_fixture(3, forks.TRANSFORMERS, "module")


def _train(name, reentrant):
    pair = pair_of(build(name), momentum=0.9)
    for model, _ in pair.sides if reentrant is not None else ():
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
    with no_lone_reads():
        pair.train(between=lambda: pair.clip(1.0))
        pair.loss(pair.model, 0, 0)
        assert whole_weights(pair.model) == []


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "mixtral", "switch", "lora"])
def test_training(pool3, name):
    pool3.run(_train, name, None)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["t5", "lora"])
def test_gradient_checkpointing(pool3, name, reentrant):
    pool3.run(_train, name, reentrant)


def _generate(name):
    def generated(model):
        length = 1 + 3 * this_rank()
        options = {"min_new_tokens": length, "max_new_tokens": length, "do_sample": False}
        return model.generate(input_ids=tokens(0, this_rank()), **options)

    pair = pair_of(build(name)).train(1)
    with no_lone_reads():  # ranks that finish early serve from their next call
        assert torch.equal(generated(pair.model), generated(pair.reference))
        pair.train(1)
    with graces(0.05):  # and here they wait in the script's own barrier
        assert torch.equal(generated(pair.model), generated(pair.reference))
        dist.barrier()
    pair.train(1)


@pytest.mark.parametrize("name", ["gpt2", "t5", "lora"])
def test_generate_to_different_lengths(pool3, name):
    pool3.run(_generate, name)


def _save_and_load(name, folder):
    pair = pair_of(build(name)).train(1)
    with graces(0.05):
        if this_rank() == 0:
            pair.model.save_pretrained(folder)
        dist.barrier()
    kind, made, most = type(pair.reference), [], []
    assert_close(kind.from_pretrained(folder).state_dict(), pair.reference.state_dict())

    def watch(module, name, param):
        made.extend([] if param.is_meta else [param])
        listed = nn.Module()
        listed._parameters.update((str(number), each) for number, each in enumerate(made))
        most.append(len(whole_weights(listed)))

    watching = nn.modules.module.register_module_parameter_registration_hook
    with no_lone_reads(), shardwise.init_sharded(), watching(watch):
        model = kind.from_pretrained(folder)
    assert max(most) <= 2 and whole_weights(model) == []
    assert_close(model.state_dict(), pair.reference.state_dict())
    assert len(list(model.parameters())) == len(list(pair.reference.parameters()))
    pair_of(model).train(1)


@pytest.mark.parametrize("name", ["gpt2", "t5", "mixtral"])
def test_save_pretrained_on_rank_0_and_from_pretrained_under_init_sharded(pool3, tmp_path, name):
    pool3.run(_save_and_load, name, tmp_path)


def _edit_the_model():
    plain = build("lora")
    model = shardwise.shard_parameters(copy.deepcopy(plain))
    for each in (model, plain):
        torch.manual_seed(1)
        for name, param in each.named_parameters():
            if "lora_B" in name:
                nn.init.normal_(param)
        each.merge_and_unload().resize_token_embeddings(40, mean_resizing=False)
    assert_close(*(each(tokens(0, 0)).logits for each in (model, plain)))


def test_merging_lora_and_resizing_embeddings(pool3):
    pool3.run(_edit_the_model)


def _reads_its_neighbours():
    from peft.optimizers import create_lorafa_optimizer

    models = [build("lora"), build("lora")]
    ours, plain = (create_lorafa_optimizer(model, r=2, lora_alpha=8, lr=0.01) for model in models)
    ours = shardwise.shard_optimizer(ours, stage=3, module=models[0])
    for step in range(2):
        language_loss(models[0], step, this_rank()).backward()
        for param, theirs in zip(*(model.parameters() for model in models), strict=True):
            theirs.grad = ours.full_grad(param)
        for optimizer in (ours, plain):
            optimizer.step(), optimizer.zero_grad()
    assert_matches(*models)


def test_a_class_that_reads_other_parameters(pool3):
    pool3.run(_reads_its_neighbours)
