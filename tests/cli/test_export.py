import errno
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from shardwise import save_checkpoint
from shardwise.adapters.cli import _export
from tests.checkpoint.runs import Run, Tagger, assert_equal, data_file, flip_byte, optimizer_for
from tests.support import launch
from tests.support.reference import assert_close, make_model


def read(file):
    return load_file(file) if file.suffix == ".safetensors" else torch.load(file, weights_only=True)


def save_tagger(path):
    model = Tagger().bfloat16()
    run = Run(model, optimizer_for(model.parameters(), 2)).train(range(3))
    run.save(path)
    return {
        name: run.optimizer.full_weight(value) if value.requires_grad else value.detach()
        for name, value in model.state_dict(keep_vars=True).items()
    }


@pytest.mark.parametrize("name", ["out.safetensors", "out.pt"])
def test_tied_frozen_and_batchnorm_load_strictly_from_the_masters(cli, pool3, tmp_path, name):
    exact = pool3.run(save_tagger, tmp_path / "run")[0]
    cli("export", tmp_path / "run", tmp_path / name)
    weights = read(tmp_path / name)
    assert {value.dtype for value in weights.values()} == {torch.float32, torch.int64}
    assert_equal(weights, {key: value.to(weights[key].dtype) for key, value in exact.items()})
    assert not torch.equal(weights["tied.weight"], weights["tied.weight"].bfloat16().float())
    Tagger(1).load_state_dict(weights, strict=True)
    assert (tmp_path / name).stat().st_mode == data_file(tmp_path / "run").stat().st_mode


def save_run(path, dtype=torch.float32):
    Run.build(dtype=dtype).train(range(3)).save(path)


def test_plain_torch_goes_on_from_an_export(cli, pool2, tmp_path):
    pool2.run(save_run, tmp_path / "run")
    data = cli("export", tmp_path / "run", tmp_path / "new/out.pt", "--optimizer", "--json").data
    assert data["optimizers"] == {"0": str(tmp_path / "new/out.optimizer.pt")}
    run = Run.build(None, seed=1, lr=0.5)
    run.model.load_state_dict(read(Path(data["weights"])))
    run.optimizer.load_state_dict(read(Path(data["optimizers"]["0"])))
    unbroken = Run.build(None).follow(range(6), 2)
    assert_close(run.follow(range(3, 6), 2).weights(), unbroken.weights())


OPEN_WITHOUT_US = """
import sys, torch
sys.modules["shardwise"] = None
weights, optimizer = (torch.load(file, weights_only=True) for file in sys.argv[1:])
print(len(weights), *sorted(optimizer["state"][0]))
"""


def test_the_files_open_safely_without_shardwise(cli, pool2, tmp_path):
    pool2.run(save_run, tmp_path / "run", torch.bfloat16)
    cli("export", tmp_path / "run", tmp_path / "out.pt", "--optimizer")
    files = [tmp_path / "out.pt", tmp_path / "out.optimizer.pt"]
    output = launch.run([sys.executable, "-c", OPEN_WITHOUT_US, *files]).stdout
    assert output.split() == ["6", "exp_avg", "exp_avg_sq", "step"]


def test_several_modules_and_optimizers(cli, tmp_path):
    runs = {"actor": Run.build(None, 1).train(range(1)), "critic": Run.build(None, 2)}
    save_checkpoint(
        tmp_path / "run",
        model={name: run.model for name, run in runs.items()},
        optimizer={name: run.optimizer for name, run in runs.items()},
    )
    cli("export", tmp_path / "run", tmp_path / "all.pt", "--optimizer")
    assert {"actor.0.bias", "critic.0.bias"} < read(tmp_path / "all.pt").keys()
    for name, run in runs.items():
        state = read(tmp_path / f"all.optimizer-{name}.pt")["state"]
        assert_equal(state, run.optimizer.state_dict()["state"])
    cli("export", tmp_path / "run", tmp_path / "one.pt", "--module", "critic")
    assert_equal(read(tmp_path / "one.pt"), dict(runs["critic"].model.state_dict()))
    cli(
        "export", tmp_path / "run", tmp_path / "no.pt", "--module", "x", error="['actor', 'critic']"
    )


def test_a_file_is_replaced_only_when_forced_and_only_by_a_whole_one(cli, tmp_path):
    save_run(tmp_path / "run")
    out = tmp_path / "out.safetensors"
    out.write_text("keep")
    cli("export", tmp_path / "run", out, error="Pass --force")
    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch.object(_export, "_write_torch", side_effect=full):
        cli("export", tmp_path / "run", out, "--force", "--optimizer", error="No space left")
    assert out.read_text() == "keep"
    assert sorted(file.name for file in tmp_path.iterdir()) == ["out.safetensors", "run"]
    cli("export", tmp_path / "run", out, "--force")
    assert len(read(out)) == 6


class WithWords(nn.Linear):
    def get_extra_state(self):
        return ["a"]


def test_what_cannot_be_exported_leaves_no_file(cli, tmp_path, monkeypatch):
    run, out = tmp_path / "run", tmp_path / "out.safetensors"
    save_checkpoint(run, extra={"step": 1})
    cli("export", run, out, error="holds no weights")
    save_checkpoint(run, model=WithWords(1, 1))
    cli("export", run, out, error="not '_extra_state'. Export to .pt")
    save_checkpoint(run, model=make_model())
    cli("export", run, out, "--optimizer", error="holds no optimizer state")
    cli("export", run, tmp_path / "out.onnx", error="must end in", status=2)
    flip_byte(data_file(run), 300)
    cli("export", run, out, error=f"{data_file(run)} was altered")
    monkeypatch.setitem(sys.modules, "safetensors", None)
    cli("export", run, out, error="pip install safetensors")
    assert list(tmp_path.iterdir()) == [run]
