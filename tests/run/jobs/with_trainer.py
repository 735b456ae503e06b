"""A command that starts torchrun on itself, as LLaMA-Factory's does."""

import os
import subprocess
import sys

if "RANK" not in os.environ:
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={os.environ['PORT']}"]
    sys.exit(subprocess.run(["torchrun", *flags, *sys.argv]).returncode)

import task
import transformers

arguments = transformers.TrainingArguments(
    "out",
    deepspeed=sys.argv[-1],
    use_cpu=True,
    max_steps=task.STEPS,
    max_grad_norm=task.CLIP,
    per_device_train_batch_size=4,
    lr_scheduler_type="constant",
    save_strategy="no",
    report_to="none",
)
model = task.Model()
data = [{"rows": row} for row in task.ROWS]
optimizers = task.sgd(model.parameters()), None
transformers.Trainer(model, arguments, train_dataset=data, optimizers=optimizers).train()
task.save(model)
