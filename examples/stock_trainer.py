"""An ordinary Hugging Face script, which knows nothing of shardwise. DeepSpeed is not needed.

shardwise run torchrun --nproc-per-node 2 examples/stock_trainer.py \
    --deepspeed configs/ds_trainer_stage_3.json --output_dir runs/stock --max_steps 20

It takes all of `TrainingArguments`. With no GPU, add `--use_cpu`.
"""

from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
)


@dataclass
class Job:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a name on the hub, or a folder
    length: int = 32


job, args = HfArgumentParser([Job, TrainingArguments]).parse_args_into_dataclasses()
tokenizer = AutoTokenizer.from_pretrained(job.model)
model = AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32)

tokens = torch.tensor(tokenizer("\n".join(topics.values())[:100_000], verbose=False).input_ids)
rows = [{"input_ids": row, "labels": row} for row in tokens.split(job.length)[:-1]]
trainer = Trainer(model, args, train_dataset=rows[16:], eval_dataset=rows[:16])
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.accelerator.print(f"held-out loss: {trainer.evaluate()['eval_loss']:.4f}")
trainer.save_model()
trainer.accelerator.end_training()
