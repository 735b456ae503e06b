"""What all commands share."""

import importlib.metadata
import io
import sys
from unittest import mock

import pytest

from shardwise.adapters.cli import _plan, _shared
from tests.support import launch

PLAN = ("plan", "--params", "1B", "--ranks", "8")


def test_the_installed_command_fails_with_one_line(tmp_path):
    result = launch.run(["shardwise", "inspect", tmp_path / "none"], check=False)
    assert result.returncode == 1
    assert result.stdout.splitlines() == [
        f"shardwise: error: There is no checkpoint at {tmp_path / 'none'}: it does not exist."
    ]


def test_version(cli):
    assert cli("--version").out == f"shardwise {importlib.metadata.version('shardwise')}\n"


@pytest.mark.parametrize("command", ["inspect", "export", "plan", "check"])
def test_help(cli, command):
    assert command in cli("--help").out
    assert "--json" in cli(command, "--help").out


@pytest.mark.parametrize(
    ("arguments", "error"),
    [([], "COMMAND"), (["inspekt"], "invalid choice"), (["export", "run"], "required: OUT")],
)
def test_misuse_is_one_line_and_status_2(cli, arguments, error):
    cli(*arguments, error=error, status=2)


def test_an_unforeseen_error_is_one_line_unless_a_traceback_is_asked_for(cli, monkeypatch):
    monkeypatch.setattr(_plan, "run", mock.Mock(side_effect=TypeError("two\nlines")))
    cli(*PLAN, error="TypeError: two lines")
    monkeypatch.setenv("SHARDWISE_TRACEBACK", "1")
    with pytest.raises(TypeError):
        cli(*PLAN)


def test_an_interrupt(cli, monkeypatch):
    monkeypatch.setattr(_plan, "run", mock.Mock(side_effect=KeyboardInterrupt))
    cli(*PLAN, error="interrupted", status=130)


@pytest.mark.parametrize(
    ("is_terminal", "has_tqdm", "shown"),
    [(True, True, "%|"), (True, False, "pip install tqdm"), (False, True, ""), (False, False, "")],
)
def test_progress_is_shown_on_a_terminal_only(monkeypatch, is_terminal, has_tqdm, shown):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(_shared, "_BAR_DELAY_SECONDS", 0)
    if not has_tqdm:
        monkeypatch.setitem(sys.modules, "tqdm", None)
    with _shared.progress("Checking", 10, "B") as advance:
        advance(10)
    assert shown in screen.getvalue() if shown else screen.getvalue() == ""
