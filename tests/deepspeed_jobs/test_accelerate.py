"""A stock Accelerate loop with `DeepSpeedPlugin`, beside the same loop on DDP."""

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from accelerate.utils.deepspeed import DummyOptim, DummyScheduler
from safetensors.torch import load_file
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

from tests.deepspeed_jobs import jobs
from tests.support.reference import assert_close

ADAMW = {"lr": 1e-2, "eps": 1e-4, "weight_decay": 0.1}


def schedule(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)


def loop(folder, pretrained, plugin, resume=False):
    jobs.start_anew()
    PartialState(cpu=True)  # on CPUs, only so does Accelerate count the ranks
    accelerator = Accelerator(
        cpu=plugin is None,
        deepspeed_plugin=plugin and DeepSpeedPlugin(**plugin),
        gradient_accumulation_steps=2,
        step_scheduler_with_optimizer=False,
    )
    model = AutoModelForCausalLM.from_pretrained(pretrained)
    if "hf_ds_config" in (plugin or {}):
        optimizer = DummyOptim(model.parameters(), **ADAMW)
        scheduler = DummyScheduler(optimizer, lr_scheduler_callable=schedule)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
        scheduler = schedule(optimizer)
    loader = DataLoader(jobs.sequences(16, 0), batch_size=2)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    assert (type(model).__name__ == "DeepSpeedEngine") == bool(plugin)
    if resume:
        accelerator.load_state(folder / "state")
    for epoch in range(resume, 2):
        norms = []
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                if accelerator.sync_gradients:
                    norms.append(float(accelerator.clip_grad_norm_(model.parameters(), 0.5)))
                optimizer.step()
                optimizer.zero_grad()
                if accelerator.sync_gradients:
                    scheduler.step()
        if epoch == 0:
            accelerator.save_state(folder / "state")
    accelerator.unwrap_model(model).save_pretrained(
        folder,
        is_main_process=accelerator.is_main_process,
        state_dict=accelerator.get_state_dict(model),
    )
    dist.barrier()
    return norms, {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}


def plugin_of(stage, **more):
    common = {"gradient_accumulation_steps": 2, "gradient_clipping": 0.5}
    return {"zero_stage": stage, "zero3_save_16bit_model": True, **common, **more}


OPTIMIZER = {"type": "AdamW", "params": {**ADAMW, "lr": "auto"}}
PLUGINS = {
    **{f"stage {stage}": plugin_of(stage) for stage in range(4)},
    "offload": plugin_of(3, offload_optimizer_device="cpu", offload_param_device="cpu"),
    "a config's optimizer": {
        "hf_ds_config": jobs.config_of(
            3,
            optimizer=OPTIMIZER,
            gradient_clipping=0.5,
            fp16={"enabled": False},
            bf16={"enabled": False},
        )
    },
}


@pytest.fixture(scope="module")
def plain(ours, pretrained, tmp_path_factory):
    return ours.run(loop, tmp_path_factory.mktemp("plain"), pretrained[True], None)


@pytest.mark.parametrize("plugin", PLUGINS)
def test_it_trains_saves_and_resumes_as_ddp(ours, plain, pretrained, tmp_path, plugin):
    for resume in (False, True):
        assert_close(ours.run(loop, tmp_path, pretrained[True], PLUGINS[plugin], resume), plain)
