import re
from pathlib import Path

import pytest
import torch

from tests.drop_ins.common import Reference
from tests.support.reference import assert_matches, batch, make_model, this_rank

PAGE = Path(__file__).parents[2] / "docs" / "drop-ins.md"
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)


def _run(example):
    model = make_model()
    names = {
        "torch": torch,
        "model": model,
        "batches": [batch(step, this_rank()) for step in range(3)],
        "loss_fn": lambda output: (output - 1).square().mean(),
    }
    exec(example, names)
    assert_matches(model, Reference(torch.optim.AdamW, {"lr": 1e-2}).train(range(3), 1.0).model)


@pytest.mark.parametrize("number", range(4))
def test_the_examples_give_the_reference(pool2, number):
    assert len(EXAMPLES) == 4
    pool2.run(_run, EXAMPLES[number])
