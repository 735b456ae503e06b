import task
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(task.Model())
optimizer = ZeroRedundancyOptimizer(
    model.parameters(), torch.optim.SGD, lr=task.RATE, momentum=task.MOMENTUM
)
for _ in range(task.STEPS):
    optimizer.zero_grad()
    model(task.own_rows())["loss"].backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), task.CLIP)
    optimizer.step()
task.save(model)
dist.destroy_process_group()
