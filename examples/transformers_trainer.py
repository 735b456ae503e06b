"""Train a tiny Llama with Hugging Face's Trainer and a sharded optimizer. Nothing is downloaded.

torchrun --nproc-per-node 2 examples/transformers_trainer.py [OUTPUT_FOLDER]
"""

import sys
from pydoc_data.topics import topics

import torch
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments, logging

from shardwise.adapters.transformers import ShardedTrainer  # was: from transformers import Trainer

is_log = not sys.stderr.isatty()  # a log file gets plain lines, and no progress bars
if is_log:
    logging.disable_progress_bar()

text = "\n".join(topics.values()).encode()[: 64 * 1024]
rows = torch.tensor(list(text)).view(-1, 64)
config = LlamaConfig(
    vocab_size=256,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
)

trainer = ShardedTrainer(
    model=LlamaForCausalLM(config),
    args=TrainingArguments(
        output_dir=sys.argv[1] if len(sys.argv) > 1 else "runs/transformers",
        max_steps=20,
        learning_rate=3e-3,
        logging_steps=5,
        disable_tqdm=is_log,
        use_cpu=not torch.cuda.is_available(),
    ),
    train_dataset=[{"input_ids": row, "labels": row} for row in rows],
)
trainer.train()
trainer.accelerator.print(trainer.memory_report())
trainer.accelerator.end_training()
