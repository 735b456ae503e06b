import pytest

from tests.deepspeed_adapter.script import OURS, REAL, assert_same
from tests.support import forks
from tests.support.pool import Pool


@pytest.fixture(scope="package")
def real():
    """Two ranks for real DeepSpeed alone, since importing it patches torch."""
    with Pool(2, server=forks.DEEPSPEED) as pool:
        yield pool


@pytest.fixture(scope="package")
def pool1():
    with Pool(1) as pool:
        yield pool


@pytest.fixture
def compare(real, pool2):
    """Runs a function on both packages, and gives rank 0's result."""

    def run(function, *args, tolerance=1e-5, **kwargs):
        theirs = real.run(function, REAL, *args, **kwargs)
        ours = pool2.run(function, OURS, *args, **kwargs)
        assert_same(ours, theirs, tolerance)
        return ours[0]

    return run


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
