import gc
import os

# OpenMP's idle threads would spin on the cores that the ranks need. torch reads this on import.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch

from tests.support.forks import seed_without_a_trace
from tests.support.pool import Pool, tidy_after_file, tidy_after_test
from tests.support.s3 import Server

# No test, nor any process that it starts, may find an account or ask a cloud's metadata service.
for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
    del os.environ[name]
os.environ.update(
    dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"), os.devnull),
    AWS_EC2_METADATA_DISABLED="true",
    no_proxy="127.0.0.1",
)

# Ranks outnumber the cores. Under this policy a thread that wakes does not preempt one that runs,
# so gloo's threads do not spin on a lock whose holder they have displaced. Processes inherit it.
if hasattr(os, "SCHED_BATCH"):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

seed_without_a_trace()

# Each has a fork server or pools that are slow to start, so one worker runs all its files.
WHOLE_FOLDERS = (
    "tests/lightning_adapter/",
    "tests/accelerator/",
    "tests/deepspeed_jobs/",
    "tests/transformers_adapter/",
    "tests/deepspeed_adapter/",
)


def _folder_of(test):
    return next((folder for folder in WHOLE_FOLDERS if test.startswith(folder)), None)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadFileScheduling

    class Scheduling(LoadFileScheduling):
        def _split_scope(self, nodeid):
            return _folder_of(nodeid) or super()._split_scope(nodeid)

    return Scheduling(config, log) if config.getoption("dist") == "loadfile" else None


def pytest_collection_modifyitems(items):
    # The long shares first, so that the workers end together.
    items.sort(key=lambda item: not _folder_of(item.nodeid))
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs CUDA"))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # the frameworks' imports make many objects and little garbage
    try:
        return (yield)
    finally:
        gc.freeze()  # each search for a DDP wrapper then skips them
        gc.enable()


@pytest.fixture(autouse=True)
def _fresh_ranks():
    yield
    tidy_after_test()


@pytest.fixture(scope="module", autouse=True)
def _no_idle_ranks():
    yield
    tidy_after_file()


@pytest.fixture(scope="session")
def pool2():
    with Pool(2) as pool:
        yield pool


@pytest.fixture(scope="session")
def pool3():
    with Pool(3) as pool:
        yield pool


@pytest.fixture(scope="session")
def pool4():
    with Pool(4) as pool:
        yield pool


@pytest.fixture(scope="session")
def _s3_server():
    with Server() as server:
        yield server


@pytest.fixture
def s3(_s3_server):
    """With a new, empty bucket at `s3.url`."""
    _s3_server.reset()
    yield _s3_server
    _s3_server.on_request = None


@pytest.fixture(params=[2, 3], ids=["2ranks", "3ranks"])
def pool(request):
    return request.getfixturevalue(f"pool{request.param}")
