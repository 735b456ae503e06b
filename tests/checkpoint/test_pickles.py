"""Pickles that users have stored name modules of ours, which must stay importable."""

import sys
from pathlib import Path

from tests.support.launch import run

# Version 0.2 wrote it, from a stage-3 model and a deep copy of that. Never write it again.
STAGE_3_MODEL = Path(__file__).parent / "fixtures" / "pickles" / "stage_3_model.pt"
# In a new interpreter, where unpickling is what first imports shardwise.
LOAD = """
import sys, torch
saved = torch.load(sys.argv[1], weights_only=False)
for model in saved["model"], saved["copy"]:
    print(model(torch.ones(2)).item(), model.state_dict()["0.weight"].sum().item())
"""


def test_a_stage_3_model_that_a_release_pickled_loads():
    output = run([sys.executable, "-c", LOAD, STAGE_3_MODEL]).stdout
    # Each tensor counts up from 0, so the hidden layer is [1, 6, 11].
    assert output.splitlines()[-2:] == ["28.0 15.0"] * 2
