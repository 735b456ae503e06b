import gc
import os

import pytest
import torch

from tests.support.pool import Pool, close_crowded_pools
from tests.support.s3 import Server

# No test, nor any process that it starts, may find an account or ask a cloud's metadata service.
for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
    del os.environ[name]
os.environ.update(
    dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"), os.devnull),
    AWS_EC2_METADATA_DISABLED="true",
    no_proxy="127.0.0.1",
)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs CUDA"))


def pytest_collection_finish():
    gc.freeze()  # each search for a DDP wrapper then skips what the frameworks' imports made


@pytest.fixture(scope="module", autouse=True)
def _fresh_ranks():
    yield
    close_crowded_pools()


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
