"""The stock `Trainer` on the real DeepSpeed and on the adapter."""

import pytest

from tests.deepspeed_adapter.script import assert_same
from tests.deepspeed_jobs.jobs import OPTIMIZER, SCHEDULER, config_of, fine_tune, with_lora

JOBS = {
    "stage 0": (config_of(0), {}),
    "stage 1, the config's optimizer": (config_of(1, optimizer=OPTIMIZER), {}),
    "stage 2, bf16": (config_of(2), {"bf16": True}),
    "stage 3, the config's schedule": (config_of(3, optimizer=OPTIMIZER, scheduler=SCHEDULER), {}),
    "stage 3, LoRA": (config_of(3), {"change": with_lora}),
}


@pytest.mark.parametrize("job", JOBS)
def test_it_gives_deepspeeds_run_and_goes_on_from_its_checkpoint(
    real, ours, pretrained, tmp_path, job
):
    config, arguments = JOBS[job]
    arguments = {"save_strategy": "steps", "save_steps": 2, **arguments}
    theirs = real.run(fine_tune, tmp_path / "theirs", pretrained[True], config, **arguments)
    for each in theirs:  # below stage 3, DeepSpeed writes a tied weight twice
        each["weights"].pop("lm_head.weight", None)
    for resume in (None, tmp_path / "theirs" / "checkpoint-2"):
        result = ours.run(fine_tune, tmp_path, pretrained[True], config, resume, **arguments)
        for each in result if job == "stage 0" else ():  # in fp32 DeepSpeed reports no norm there
            each["logs"] = [
                {k: v for k, v in log.items() if k != "grad_norm"} for log in each["logs"]
            ]
        assert_same(result, theirs, 2**-7 if arguments.get("bf16") else 1e-5)
