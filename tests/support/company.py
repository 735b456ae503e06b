"""For tests that need all ranks to make their reads together, however busy the machine is."""

from unittest import mock

from shardwise._unshard import source


def patient():
    """Ranks outlive a test, and one that has ever read alone waits only milliseconds."""
    return mock.patch.multiple(source, FIRST_GRACE_SECONDS=60, _GRACE_SECONDS=60)
