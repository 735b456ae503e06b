import pytest
import torch

from tests.support.pool import Pool, close_crowded_pools


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs CUDA"))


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


@pytest.fixture(params=[2, 3], ids=["2ranks", "3ranks"])
def pool(request):
    return request.getfixturevalue(f"pool{request.param}")
