"""Each test here runs on two simulated ranks, and, marked `gpu`, on two real ranks of one card."""

import pytest

from tests.support.pool import Pool

BACKENDS = ["simccl", pytest.param("nccl", marks=pytest.mark.gpu)]


def pools(name, backends):
    @pytest.fixture(name=name, scope="package", params=backends)
    def fixture(request):
        with Pool(2, request.param) as pool:
            yield pool

    return fixture


_ranks = pools("ranks", BACKENDS)
_any_ranks = pools("any_ranks", [*BACKENDS, pytest.param("gloo", marks=pytest.mark.gpu)])
_cuda_ranks = pools("cuda_ranks", BACKENDS[1:])
_mixed_ranks = pools(
    "mixed_ranks",
    ["cpu:gloo,sim:simccl", pytest.param("cpu:gloo,cuda:nccl", marks=pytest.mark.gpu)],
)
