"""`python -m shardwise.adapters.deepspeed` and `install`, in processes of their own."""

import json
import os
import re
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from shardwise.adapters import deepspeed
from shardwise.adapters.deepspeed import __main__ as command
from tests.deepspeed_jobs import jobs
from tests.support import launch
from tests.support.reference import assert_close

COMMAND = ["-m", "shardwise.adapters.deepspeed"]
SCRIPT = """
import importlib.metadata, importlib.util, json, multiprocessing, sys
import deepspeed.ops.adam
import neighbour
from deepspeed.runtime.engine import DeepSpeedEngine
from shardwise.adapters import deepspeed as ours

def is_ours():
    return deepspeed is ours and DeepSpeedEngine is ours.DeepSpeedEngine

def error_of(code):
    try:
        exec(code)
    except (ImportError, AttributeError) as error:
        return str(error)

if __name__ == "__main__":
    ours.install()
    with multiprocessing.get_context("spawn").Pool(1) as workers:
        is_inherited = workers.apply(is_ours)
    lacking = ["import deepspeed.moe.layer", "from deepspeed import PipelineModule",
               "from deepspeed.utils import OnDevice", "deepspeed.zero.MiCS_Init"]
    print(json.dumps({
        "arguments": sys.argv[1:],
        "is ours": [is_ours(), is_inherited, importlib.util.find_spec("deepspeed") is not None],
        "metadata": dict(importlib.metadata.metadata("deepspeed")),
        "errors": list(map(error_of, lacking)),
    }))
    sys.exit(7)
"""


@pytest.fixture(scope="module")
def without_deepspeed(tmp_path_factory):
    """The Python of an environment that has all of this one's packages but DeepSpeed."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith("deepspeed"):
            (packages / entry.name).symlink_to(entry)
    python = folder / "bin" / "python"
    assert "No module" in launch.run([python, "-c", "import deepspeed"], check=False).stdout
    return python


def test_the_script_gets_the_adapter_its_arguments_and_its_exit_status(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").touch()
    words = ["--deepspeed", "a b.json", "-m", "--help", "--"]
    line = [sys.executable, *COMMAND, "--local-rank=0", tmp_path / "train.py", *words]
    finished = launch.run(line, check=False)
    assert finished.returncode == 7, finished.stdout
    assert finished.stdout.count("`import deepspeed` gives shardwise's") == 1
    seen = json.loads(re.search(r"^{.*", finished.stdout, re.MULTILINE)[0])
    assert seen["arguments"] == ["--local_rank=0", *words]
    assert seen["is ours"] == [True] * 3
    assert seen["metadata"]["Version"] == deepspeed.__version__
    assert "shardwise" in seen["metadata"]["Summary"]
    assert all("shardwise" in error for error in seen["errors"])


@pytest.mark.parametrize(
    ("words", "message"), [([], "name the script"), (["no.such"], "no file 'no.such'.* -m")]
)
def test_a_script_that_is_missing(monkeypatch, capsys, words, message):
    monkeypatch.setattr(sys, "argv", ["", *words])
    with pytest.raises(SystemExit, match="2"):
        command._run()
    assert re.search(message, capsys.readouterr().err)


def test_too_late_says_what_to_move_and_changes_nothing():
    def state():
        return [*sys.path], [*sys.meta_path], dict(os.environ), sys.modules.get("deepspeed")

    before = state()
    with pytest.raises(RuntimeError, match=r"has been imported already\. Move the call above"):
        deepspeed.install()
    assert state() == before


def test_the_example_runs_at_stage_3_without_deepspeed(without_deepspeed, pretrained, tmp_path):
    source, saved = tmp_path / "source", tmp_path / "saved"
    before = AutoModelForCausalLM.from_pretrained(pretrained[True])
    before.save_pretrained(source)
    jobs.tokenizer().save_pretrained(source)
    arguments = f"""--deepspeed configs/ds_trainer_stage_3.json --model {source}
        --output_dir {saved} --max_steps 4 --learning_rate 0.03 --use_cpu --save_strategy no
        --logging_steps 1"""
    script = [*COMMAND, "-m", "examples.stock_trainer", *arguments.split()]
    output = launch.torchrun(*script, python=without_deepspeed).stdout
    assert output.count("`import deepspeed` gives shardwise's") == 1
    first = float(re.search(r"'loss': '([\d.]+)'", output)[1])
    assert float(re.search(r"held-out loss: ([\d.]+)", output)[1]) < first - 0.5
    after, report = AutoModelForCausalLM.from_pretrained(saved, output_loading_info=True)
    assert not any(report.values())
    with pytest.raises(AssertionError, match="not close"):
        assert_close(after.state_dict(), before.state_dict())
