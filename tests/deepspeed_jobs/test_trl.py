"""trl's SFT and DPO with a DeepSpeed config, beside the same jobs on DDP."""

import pytest

from tests.deepspeed_jobs import jobs
from tests.deepspeed_jobs.jobs import BEST, OFFLOAD, config_of
from tests.support.reference import assert_close


def fine_tune(method, folder, pretrained, config, resume=None, **arguments):
    from tests.deepspeed_jobs import trl_jobs

    trainer = trl_jobs.trainer_for(method, folder, pretrained, config, **BEST, **arguments)
    return jobs.finish(trainer, resume), trl_jobs.generated(trainer)


JOBS = {
    "SFT": ("SFT", {}, [config_of(0), config_of(3, OFFLOAD)]),
    "SFT with LoRA": ("SFT", {"lora": True}, [config_of(3)]),
    "DPO": ("DPO", {}, [config_of(2, OFFLOAD), config_of(3)]),
    "DPO with LoRA": ("DPO", {"lora": True, "precompute_ref_log_probs": True}, [config_of(3)]),
}


@pytest.mark.parametrize("job", JOBS)
def test_it_trains_resumes_and_generates_as_ddp(ours, pretrained, tmp_path, job):
    method, arguments, configs = JOBS[job]
    expected = ours.run(fine_tune, method, tmp_path / "plain", pretrained[True], None, **arguments)
    run = (fine_tune, method, tmp_path, pretrained[True])
    for config in configs:
        assert_close(ours.run(*run, config, **arguments), expected)
    if not arguments:
        assert_close(ours.run(*run, configs[-1], tmp_path / "checkpoint-2"), expected)
