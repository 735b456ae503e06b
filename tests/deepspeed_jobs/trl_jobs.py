"""trl's trainers on a tiny model. Only ranks import this, since trl is slow to import."""

import random

import torch
import torch.distributed as dist
import trl
from datasets import Dataset, disable_progress_bars
from trl.models.utils import unwrap_model_for_generation

from tests.deepspeed_jobs import jobs


def texts(folder, count, columns):
    """On disk, where DPO's ranks share what they precompute."""
    disable_progress_bars()
    chance = random.Random(count)

    def text():
        return " ".join(chance.choices(jobs.WORDS[2:], k=chance.randint(2, 6))) + " "

    if dist.get_rank() == 0 and not folder.exists():
        rows = [{column: text() for column in columns} for _ in range(count)]
        Dataset.from_list(rows).save_to_disk(folder)
    dist.barrier()
    return Dataset.load_from_disk(folder)


def trainer_for(method, folder, pretrained, config, lora=False, **arguments):
    columns = ["text"] if method == "SFT" else ["prompt", "chosen", "rejected"]
    args = jobs.arguments_for(folder, config, getattr(trl, f"{method}Config"), **arguments)
    return getattr(trl, f"{method}Trainer")(
        pretrained,
        args=args,
        train_dataset=texts(folder / "train", 40, columns),
        eval_dataset=texts(folder / "eval", 8, columns),
        processing_class=jobs.tokenizer(),
        peft_config=jobs.lora_config() if lora else None,
    )


def generated(trainer):
    """As the trainers that sample do it."""
    with unwrap_model_for_generation(trainer.model_wrapped, trainer.accelerator) as model:
        return model.generate(torch.tensor([[2, 3]]), max_new_tokens=3, do_sample=False)
