"""Fine-tune distilgpt2 with Lightning's Trainer, its optimizer sharded over two devices.

    python examples/lightning_finetune.py
    python examples/lightning_finetune.py --text book.txt --steps 500 --strategy ddp

The default text is Python's language reference, which every Python carries.
"""

import argparse
import math
import sys
from pathlib import Path
from pydoc_data.topics import topics

import lightning
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

import shardwise.adapters.lightning  # registers strategy="shardwise"

HELD_OUT_SEQUENCES = 8


class LanguageModel(lightning.LightningModule):
    """Nothing in here knows of sharding."""

    def __init__(self, name):
        super().__init__()
        self.save_hyperparameters()
        self.model = AutoModelForCausalLM.from_pretrained(name).train()

    def training_step(self, tokens):
        loss = self.model(tokens, labels=tokens).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, tokens):
        self.log("held_out_loss", self.model(tokens, labels=tokens).loss, sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-4)
        decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, self.trainer.max_steps)
        return [optimizer], [{"scheduler": decay, "interval": "step"}]


def sequences(options):
    text = options.text.read_text("utf-8") if options.text else "\n".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids
    count = len(tokens) // options.context
    if count < 2 * HELD_OUT_SEQUENCES:
        raise SystemExit(f"The text has {len(tokens)} tokens: too few. Give a longer one.")
    rows = torch.tensor(tokens[: count * options.context]).view(count, -1)
    return rows[torch.randperm(count)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    parser.add_argument("--strategy", default="shardwise")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--context", type=int, default=64, help="tokens in a sequence")
    parser.add_argument("--save", type=Path, help="where to write a .ckpt at the end")
    options = parser.parse_args()

    has_bars = sys.stdout.isatty() and sys.stderr.isatty()  # their redraws would fill a log file
    if not has_bars:
        logging.disable_progress_bar()

    lightning.seed_everything(0)
    rows = sequences(options)
    held_out = DataLoader(rows[:HELD_OUT_SEQUENCES], batch_size=2)
    training = DataLoader(rows[HELD_OUT_SEQUENCES:], batch_size=2, shuffle=True)
    model = LanguageModel(options.model)
    trainer = lightning.Trainer(
        strategy=options.strategy,
        accelerator="cuda" if torch.cuda.device_count() >= options.devices else "cpu",
        devices=options.devices,
        max_steps=options.steps,
        gradient_clip_val=1.0,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=has_bars,
    )
    (before,) = trainer.validate(model, held_out, verbose=False)
    trainer.fit(model, training, held_out)
    (optimizer,) = trainer.optimizers
    if options.save:
        trainer.save_checkpoint(options.save)
    (after,) = trainer.validate(model, held_out, verbose=False)

    if trainer.is_global_zero:
        first, last = (math.exp(result["held_out_loss"]) for result in (before, after))
        print(f"Held-out perplexity: {first:.2f} before, {last:.2f} after")
        if isinstance(optimizer, shardwise.ShardedOptimizer):
            print(optimizer.memory_report())


if __name__ == "__main__":
    main()
