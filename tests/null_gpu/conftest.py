"""A test that takes `ranks` runs on two null ranks, and on two real ones where there is a card."""

import pytest
import torch

from tests.support import null_gpu
from tests.support.pool import Pool


@pytest.fixture(scope="package", autouse=True)
def _import_once(request):
    modules = {item.module.__name__ for item in request.session.items}
    null_gpu.preload(*sorted(name for name in modules if name.startswith(__package__)))


class NullRanks:
    """As a `Pool`, but a job also fails if it has a race or a deadlock."""

    def run(self, function, *args):
        report = null_gpu.run(function, *args, races=True)
        print("Host waits:", *report.host_waits, sep="\n")  # shown if the test fails
        assert report.races == []
        report.assert_no_deadlock()
        return report.results


_CARD = [pytest.param("nccl", marks=pytest.mark.gpu)] if torch.cuda.is_available() else []


@pytest.fixture(scope="package", params=["null", *_CARD])
def ranks(request):
    if request.param == "null":
        yield NullRanks()
    else:
        with Pool(2, request.param) as pool:
            yield pool
