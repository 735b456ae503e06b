import sys

import lightning
import task
import torch


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = task.Model()

    def training_step(self, rows):
        return self.model(rows)["loss"]

    def configure_optimizers(self):
        return task.sgd(self.parameters())


trainer = lightning.Trainer(
    strategy=sys.argv[1],
    accelerator="cpu",
    devices=2,
    max_steps=task.STEPS,
    gradient_clip_val=task.CLIP,
    barebones=True,
)
trainer.fit(module := Module(), torch.utils.data.DataLoader(task.ROWS, batch_size=4))
task.save(module)
