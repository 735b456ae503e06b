import pytest

from tests.support.pool import Pool


@pytest.fixture(scope="package")
def pool4():
    """Ranks that keep their meshes, and DTensor's caches, from test to test."""
    with Pool(4, slow_to_start=True) as pool:
        yield pool
