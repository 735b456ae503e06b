"""The stock `Trainer` with a DeepSpeed config, beside plain DDP and the real DeepSpeed."""

import pytest

from tests.deepspeed_jobs import jobs
from tests.deepspeed_jobs.jobs import BEST, OFFLOAD, config_of, fine_tune
from tests.support.reference import assert_close

CONFIGS = {
    **{f"stage {stage}": config_of(stage) for stage in range(4)},
    **{f"stage {stage} with offload": config_of(stage, OFFLOAD) for stage in range(4)},
}
CHANGES = {
    "whole": (True, None),
    "more tokens": (True, jobs.with_more_tokens),
    "more tokens, untied": (False, jobs.with_more_tokens),
    "LoRA": (True, jobs.with_lora),
    "LoRA and more tokens": (False, jobs.with_lora_and_more_tokens),
}


@pytest.fixture(scope="module")
def plain(ours, pretrained, tmp_path_factory):
    """DDP's result, by the change to the model."""
    results = {}

    def result(name):
        if name not in results:
            tied, change = CHANGES[name]
            folder = tmp_path_factory.mktemp("plain")
            results[name] = ours.run(
                fine_tune, folder, pretrained[tied], None, change=change, **BEST
            )
        return results[name]

    return result


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("config", CONFIGS)
def test_it_trains_resumes_and_keeps_the_best_as_ddp(
    ours, plain, pretrained, tmp_path, config, change
):
    tied, changed = CHANGES[change]
    job = (tmp_path, pretrained[tied], CONFIGS[config])
    assert_close(ours.run(fine_tune, *job, change=changed, **BEST), plain(change))
    resumed = ours.run(fine_tune, *job, tmp_path / "checkpoint-2", change=changed, **BEST)
    assert_close(resumed, plain(change))
