import accelerate
import task
import torch

accelerate.PartialState(cpu=True)  # with no GPU, only so does Accelerate count the ranks
accelerator = accelerate.Accelerator()
model = task.Model()
loader = torch.utils.data.DataLoader(task.ROWS, batch_size=4)
model, optimizer, loader = accelerator.prepare(model, task.sgd(model.parameters()), loader)
for _ in range(task.STEPS):
    for rows in loader:
        accelerator.backward(model(rows)["loss"])
        accelerator.clip_grad_norm_(model.parameters(), task.CLIP)
        optimizer.step()
        optimizer.zero_grad()
task.save(model)
