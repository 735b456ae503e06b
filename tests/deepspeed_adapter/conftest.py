import pytest

from tests.support.pool import Pool


@pytest.fixture(scope="package")
def real():
    """Two ranks for real DeepSpeed alone, since importing it patches torch."""
    with Pool(2) as pool:
        yield pool


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
