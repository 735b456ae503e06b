from tests.support import forks
from tests.support.pool import pool_fixture

_two, _three, _four = (pool_fixture(size, forks.LIGHTNING, "package") for size in (2, 3, 4))
