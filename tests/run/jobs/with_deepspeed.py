import argparse
import os

import deepspeed
import task

parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, required=True)
parser.add_argument("--deepspeed", required=True)
parser.add_argument("--m", required=True)
given = parser.parse_args()
assert given.local_rank == int(os.environ["LOCAL_RANK"])
assert given.m == "$$ ${local_rank} `a b`"

model = task.Model()
engine, *_ = deepspeed.initialize(
    model=model, optimizer=task.sgd(model.parameters()), config=given.deepspeed
)
for _ in range(task.STEPS):
    engine.backward(engine(task.own_rows())["loss"])
    engine.step()
task.save(model)
