"""`torch.compile` gives the same numbers, and a way of using it that costs the overlap is named."""

import warnings

import pytest
import torch

from tests.core.pair import Pair
from tests.core.test_overlap import Deep


def run_compiled(what, eager_steps, options):
    torch.compiler.reset()
    pair = Pair(model=Deep(), **options).train(eager_steps)
    if what == "model":
        pair.wrapped = torch.compile(pair.wrapped, backend="aot_eager")
    for block in pair.model.blocks if what == "blocks" else ():
        block.compile(backend="aot_eager")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pair.train(5, between=lambda: pair.clip(0.1))
    return sum("Compile the blocks instead" in str(each.message) for each in caught)


@pytest.mark.parametrize(
    ("what", "eager_steps", "options", "warnings"),
    [
        ("model", 0, {}, 1),
        ("model", 2, {}, 1),
        ("blocks", 0, {}, 0),
        ("model", 0, {"options": {"bucket_cap_mb": None}}, 0),
    ],
    ids=["whole", "later", "blocks", "one bucket"],
)
def test_a_model_compiled_whole_is_told_once(pool2, what, eager_steps, options, warnings):
    assert pool2.run(run_compiled, what, eager_steps, options) == [warnings] * 2
