"""Setting how long a rank waits for one that is only late, before it takes a slower route."""

from unittest import mock

from shardwise._utils import timeouts


def graces(seconds):
    """Only the route may depend on these. A short one also has a rank ask others sooner."""
    return mock.patch.multiple(
        timeouts,
        ASK=min(seconds, 0.02) if seconds < timeouts.LATE_RANK else timeouts.ASK,
        LATE_RANK=seconds,
        LATE_RANK_IN_TRAINING=seconds,
    )
