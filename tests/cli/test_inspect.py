import os

import pytest
import torch

from shardwise import save_checkpoint
from tests.checkpoint.runs import Run, Tagger, data_file, flip_byte


def save(path):
    extra = {"step": 2, "best": float("inf"), "table": torch.ones(2, 3)}
    Run.build(dtype=torch.bfloat16).train(range(2)).save(path, extra=extra)


@pytest.fixture
def saved(pool2, tmp_path):
    pool2.run(save, tmp_path / "run")
    return tmp_path / "run"


def test_what_a_checkpoint_holds(cli, saved):
    data = cli("inspect", saved, "--json").data
    assert (data["format"], data["version"], data["ranks"]) == ("shardwise", 2, 2)
    assert data["whole"]
    assert data["model"]["0.weight"] == {"shape": [13, 7], "dtype": "bfloat16", "tied_to": None}
    [optimizer] = data["optimizers"].values()
    assert (optimizer["class"], optimizer["master_weights"]) == ("AdamW", True)
    assert optimizer["state"] == ["exp_avg", "exp_avg_sq", "step"]
    assert optimizer["groups"][0]["parameters"] == list(data["model"])
    assert data["extra"] == {"step": 2, "best": "inf", "table": "<float32 tensor of shape [2, 3]>"}

    text = cli("inspect", saved).out
    for fact in ("on 2 ranks", "6 tensors, 192 elements (bfloat16)", "lr=0.01", "step = 2"):
        assert fact in text
    assert text.split()[-2:] == ["Status", "whole"]


def test_listing_the_tensors(cli, tmp_path):
    save_checkpoint(tmp_path, model=Tagger(), exclude_frozen=True)
    text = cli("inspect", tmp_path, "--tensors").out
    assert text.splitlines()[-1].split() == [
        "tied.weight",
        "[5,",
        "5]",
        "tied",
        "to",
        "first.weight",
    ]
    assert "left out when it was saved, such as frozen.weight" in text


def test_every_damaged_file_is_named_and_the_rest_is_shown(cli, saved):
    files = [data_file(saved, rank) for rank in (0, 1)]
    os.unlink(files[0])
    flip_byte(files[1], 200)
    data = cli("inspect", saved, "--json", error=f"{files[0]} is missing").data
    assert not data["whole"]
    assert [problem.split()[0] for problem in data["problems"]] == [str(file) for file in files]
    assert len(data["model"]) == 6
    assert "DAMAGED" in cli("inspect", saved, error="is missing").out


def test_a_damaged_index(cli, saved):
    os.truncate(saved / ".metadata", 100)
    cli("inspect", saved, error=f"{saved / '.metadata'} is truncated")


def test_paths_that_are_not_a_checkpoint(cli, saved):
    cli("inspect", saved.parent, error=f"Name one, such as {saved}")
    cli("inspect", data_file(saved), error="a file, not a folder")
    cli("inspect", data_file(saved).parent, error=".metadata is missing")


def test_a_folder_of_tags(cli, tmp_path):
    for step in (1, 2):
        save_checkpoint(tmp_path / f"global_step{step}", extra={"step": step})
    (tmp_path / "latest").write_text("global_step2\n")
    assert cli("inspect", tmp_path, "--json").data["extra"] == {"step": 2}
    assert cli("inspect", tmp_path, "--tag", "global_step1", "--json").data["extra"] == {"step": 1}
    cli("inspect", tmp_path, "--tag", "best", error="does not exist")
