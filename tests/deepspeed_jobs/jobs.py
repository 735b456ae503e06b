"""Stock Hugging Face jobs. `deepspeed` is whatever the rank's process has under that name."""

import os

import peft
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    LlamaConfig,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
)
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

VOCABULARY = 37
WORDS = ["<end>", "<pad>", *(f"w{number}" for number in range(VOCABULARY - 2))]
OFFLOAD = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
_FILLED = ["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"]
SCHEDULER = {"type": "WarmupDecayLR", "params": dict.fromkeys(_FILLED, "auto")}
# torch_adam spares real DeepSpeed the compilation of its kernel.
_ADAM = {"torch_adam": True, **dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")}
OPTIMIZER = {"type": "AdamW", "params": _ADAM}
ARGUMENTS = {
    "use_cpu": True,
    "bf16": False,
    "max_steps": 4,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 1e-2,
    # The default would blow up the rounding of gradients that are nearly zero.
    "adam_epsilon": 1e-4,
    "weight_decay": 0.1,
    "max_grad_norm": 0.5,
    "warmup_steps": 1,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "report_to": "none",
}
WHISPER = (
    {"d_model": 16, "vocab_size": VOCABULARY, "num_mel_bins": 4, "max_source_positions": 4}
    | {f"{half}coder_{size}": 2 for half in ("en", "de") for size in ("layers", "ffn_dim")}
    | {f"{half}coder_attention_heads": 2 for half in ("en", "de")}
    | {f"{kind}_token_id": 1 for kind in ("pad", "bos", "eos", "decoder_start")}
)
BEST = {
    **{"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2, "save_steps": 2},
    # The worst, so that the last is not the one.
    **{"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True},
}


def config_of(stage, zero=(), **more):
    """As people write them for Trainer."""
    automatic = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping"]
    return {
        **dict.fromkeys([*automatic, "gradient_accumulation_steps"], "auto"),
        "fp16": {"enabled": "auto", "initial_scale_power": 8},
        "bf16": {"enabled": "auto"},
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": "auto",
            "stage3_gather_16bit_weights_on_model_save": True,
            **dict(zero),
        },
        **more,
    }


def llama_config(tied=True):
    sizes = {"hidden_size": 16, "intermediate_size": 19, "num_hidden_layers": 2}
    return LlamaConfig(
        **sizes, vocab_size=VOCABULARY, num_attention_heads=2, tie_word_embeddings=tied
    )


def save_tiny_llama(folder, tied):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(llama_config(tied))
    for param in model.parameters():  # so that norms which are mixed up, or not loaded, show
        param.data.add_(torch.randn_like(param), alpha=0.05)
    model.save_pretrained(folder)
    return str(folder)


def tokenizer():
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<pad>")


def sequences(count, seed):
    tokens = torch.randint(VOCABULARY, (count, 9), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": row} for row in tokens]


def start_anew():
    """Forget what an earlier job in this process has left."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    unset_hf_deepspeed_config()
    for name in [name for name in os.environ if name.startswith("ACCELERATE_")]:
        del os.environ[name]
    torch.manual_seed(0)


def arguments_for(folder, config, kind=TrainingArguments, **arguments):
    """With no config, plain DDP."""
    start_anew()
    return kind(str(folder), deepspeed=config, **{**ARGUMENTS, **arguments})


def with_lora(model):
    torch.manual_seed(1)
    return peft.get_peft_model(model, lora_config())


def lora_config():
    return peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM")


def with_more_tokens(model):
    torch.manual_seed(1)
    model.resize_token_embeddings(VOCABULARY + 4)
    return model


def with_lora_and_more_tokens(model):
    config = lora_config()
    config.modules_to_save = ["embed_tokens", "lm_head"]
    return peft.get_peft_model(with_more_tokens(model), config)


def trainer_for(folder, pretrained, config, change=None, **arguments):
    args = arguments_for(folder, config, **arguments)
    model = AutoModelForCausalLM.from_pretrained(pretrained)
    model = change(model) if change else model
    return Trainer(model, args, train_dataset=sequences(40, 0), eval_dataset=sequences(6, 1))


def finish(trainer, resume=None):
    """Train, evaluate and save. Gives the logs, and the weights in the saved file."""
    trainer.train(resume_from_checkpoint=resume and str(resume))
    trainer.evaluate()
    trainer.save_model()
    dist.barrier()
    keys = ("loss", "grad_norm", "learning_rate", "eval_loss")
    logs = [{k: float(log[k]) for k in keys if k in log} for log in trainer.state.log_history]
    name = "adapter_model" if isinstance(trainer.model, peft.PeftModel) else "model"
    weights = load_file(f"{trainer.args.output_dir}/{name}.safetensors")
    # Under DDP, peft also writes the frozen originals of `modules_to_save`.
    weights = {key: value.clone() for key, value in weights.items() if "original_m" not in key}
    return {"logs": logs, "weights": weights}


def fine_tune(folder, pretrained, config, resume=None, **arguments):
    return finish(trainer_for(folder, pretrained, config, **arguments), resume)
