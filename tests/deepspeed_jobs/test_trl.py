"""trl's SFT and DPO with a DeepSpeed config, beside the same jobs on DDP."""

import pytest

from tests.deepspeed_jobs import jobs
from tests.deepspeed_jobs.jobs import BEST, OFFLOAD, config_of
from tests.support.reference import assert_close


def fine_tune(method, folder, pretrained, config, resume=None, **arguments):
    from tests.deepspeed_jobs import trl_jobs

    trainer = trl_jobs.trainer_for(method, folder, pretrained, config, **BEST, **arguments)
    return jobs.finish(trainer, resume), trl_jobs.generated(trainer)


ALL = [config_of(stage, zero) for stage in range(4) for zero in ({}, OFFLOAD)]
JOBS = {
    "SFT": ("SFT", {}, ALL),
    "SFT with LoRA": ("SFT", {"lora": True}, ALL),
    "DPO": ("DPO", {}, ALL),
    "DPO with LoRA": ("DPO", {"lora": True}, ALL),
    "DPO, precomputed": ("DPO", {"precompute_ref_log_probs": True}, ALL),
    "DPO, LoRA, precomputed": ("DPO", {"precompute_ref_log_probs": True, "lora": True}, ALL),
    "DPO, moving reference": ("DPO", {"sync_ref_model": True, "ref_model_sync_steps": 3}, ALL),
}


@pytest.mark.parametrize("job", JOBS)
def test_it_trains_resumes_and_generates_as_ddp(ours, pretrained, tmp_path, job):
    method, arguments, configs = JOBS[job]
    plain = ours.run(fine_tune, method, tmp_path, pretrained[True], None, **arguments)
    for number, config in enumerate([configs[4], configs[7]]):
        run = (fine_tune, method, tmp_path / str(number), pretrained[True], config)
        assert_close(ours.run(*run, **arguments), plain)
    assert_close(ours.run(*run, tmp_path / str(number) / "checkpoint-2", **arguments), plain)
