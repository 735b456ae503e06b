"""The shortcuts in tests/support must hide no failure."""

import math
import os
import sys

import psutil
import pytest
import torch

from tests.support import forks, launch
from tests.support.reference import assert_close, assert_same_on_all_ranks, this_rank


def compare_unlike_tensors():
    assert_same_on_all_ranks([torch.tensor(-0.0 if this_rank() else 0.0), torch.ones(0)])
    for tensor in (
        torch.tensor([1 + this_rank() * 2**-23]),
        torch.zeros(2, dtype=torch.int32 if this_rank() else torch.float32),
        torch.zeros((2, 3) if this_rank() else (3, 2)),
        torch.tensor(math.nan),
    ):
        with pytest.raises(AssertionError):
            assert_same_on_all_ranks([torch.ones(3), tensor])


def test_ranks_differ_by_a_bit_a_dtype_a_shape_or_a_nan(pool2):
    pool2.run(compare_unlike_tensors)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (torch.ones(2), torch.tensor([1, 1 + 2e-5])),
        (torch.ones(2), torch.ones(1)),
        (torch.ones(2), torch.ones(2).double()),
        (torch.tensor(math.nan), torch.tensor(math.nan)),
        ([torch.ones(2)], [torch.ones(2)] * 2),
        ([torch.ones(2), torch.ones(2)], [torch.ones(2), torch.zeros(2)]),
        ({"a": torch.ones(2)}, {"a": torch.ones(2), "b": torch.ones(2)}),
        ({"a": torch.ones(2)}, {"a": torch.zeros(2)}),
    ],
)
def test_values_shapes_dtypes_lengths_and_keys_must_agree(actual, expected):
    with pytest.raises(AssertionError):
        assert_close(actual, expected)


def exit_with_what_it_has(name):
    sys.exit(3 * (name in sys.modules) + int(os.environ.get("WORD", 0)))


def test_a_server_adds_nothing_to_its_parent():
    child = forks.Server(forks.TORCH, "no_such_module", "wave", env={"WORD": "4"})
    processes = [server.start(exit_with_what_it_has, "wave") for server in (child, forks.TORCH)]
    for process in processes:
        process.join(60)
    assert [each.exitcode for each in processes] == [4 if torch.cuda.is_available() else 7, 0]


def test_a_forked_script_has_its_arguments_surroundings_and_status(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import os, sys; print(sys.argv[1:], os.environ['WORD'], os.listdir(), flush=True)\n"
        "sys.exit('failed')"
    )
    finished = launch.forked(script, 7, env={"WORD": "given"}, cwd=tmp_path, check=False)
    assert (finished.returncode, finished.stdout) == (1, "['7'] given ['script.py']\nfailed\n")


def test_a_forked_rank_that_raises_fails_the_launch(tmp_path):
    (script := tmp_path / "script.py").write_text("import os; 1 / int(os.environ['RANK'])")
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        launch.forked_ranks(script)


def test_a_forked_script_that_hangs_is_ended(tmp_path):
    (script := tmp_path / "script.py").write_text("import signal; signal.pause()")
    forks.TORCH.start(int).join()  # the server is then among the processes
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(TimeoutError):
        launch.forked(script, timeout=0.1)
    assert set(psutil.Process().children(recursive=True)) <= before
