"""For tests that need all ranks to make their reads together, however busy the machine is."""

from unittest import mock

from shardwise._utils import timeouts


def patient():
    """Ranks outlive a test, and one that has ever read alone waits only milliseconds."""
    return mock.patch.multiple(timeouts, FIRST_COLLECTIVE_READ=60, COLLECTIVE_READ=60)
