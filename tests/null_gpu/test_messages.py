"""The control messages of a steady step grow with log(hosts), and not with the model."""

from statistics import median

from tests.null_gpu.models import train
from tests.support import null_gpu

STEADY = range(3, 8)


def messages(stage, blocks, hosts):
    """What the busiest rank writes to sockets in a steady step, each rank being a host."""
    report = null_gpu.run(
        train, {"stage": stage}, depth=blocks, steps=STEADY.stop, ranks=hosts, hosts=hosts
    )
    return max(median(report.messages[str(step)][rank] for step in STEADY) for rank in range(hosts))


def test_4_times_the_hosts_send_at_most_2_and_a_half_times_the_messages():
    few, many = (messages(stage=2, blocks=2, hosts=hosts) for hosts in (4, 16))
    assert many <= 2.5 * few


def test_4_times_the_blocks_send_at_most_a_fifth_more_messages():
    few, many = (messages(stage=3, blocks=blocks, hosts=4) for blocks in (6, 24))
    assert many <= 1.2 * few
