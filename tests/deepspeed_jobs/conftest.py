import pytest

from shardwise.adapters import deepspeed
from tests.deepspeed_adapter.script import REAL, load
from tests.support import forks
from tests.transformers_adapter.conftest import LaunchedPool

INSTALLED = forks.Server(
    forks.TORCH,
    "shardwise.adapters.deepspeed:install",
    "tests.deepspeed_jobs.jobs",
    "transformers.models.llama.modeling_llama",
    "datasets",
    "tests.support.forks:remember_packages",
    env={"HF_HUB_OFFLINE": "1"},
)


def import_the_real_one():
    load(REAL).init_distributed()  # with use_cpu, Accelerate leaves that out


class PoolAfter(LaunchedPool):
    """Its ranks call `first` before they import anything that `server` has not."""

    def __init__(self, size, first, server):
        super().__init__(size, server=server, slow_to_start=True)
        self._first = first

    def run(self, function, *args, **kwargs):
        super().run(self._first)
        return super().run(function, *args, **kwargs)


@pytest.fixture(scope="package")
def ours():
    with PoolAfter(2, deepspeed.install, INSTALLED) as pool:
        yield pool


@pytest.fixture(scope="package")
def real():
    with PoolAfter(2, import_the_real_one, forks.ACCELERATE) as pool:
        yield pool


@pytest.fixture(scope="package")
def pretrained(tmp_path_factory):
    """A folder with a saved model, by whether its embeddings are tied."""
    from tests.deepspeed_jobs.jobs import save_tiny_llama

    return {tied: save_tiny_llama(tmp_path_factory.mktemp("model"), tied) for tied in (True, False)}
