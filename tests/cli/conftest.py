import json
from typing import NamedTuple

import pytest

from shardwise.adapters.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def data(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        return json.loads(self.out, parse_constant=refuse)


@pytest.fixture
def cli(capsys):
    """Runs the command here. It must succeed in silence, or else fail with one line, `error`."""

    def run(*arguments, error=None, status=1):
        capsys.readouterr()
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        result = Result(code, *capsys.readouterr())
        if error is None:
            assert (result.status, result.err) == (0, "")
        else:
            [line] = result.err.splitlines()
            assert error in line
            assert result.status == status
        return result

    return run
