"""A GPU that computes nothing, under torch's real CUDA build. It needs g++, and no card.

A preloaded stub stands in for the CUDA runtime, cuBLAS and NCCL. torch's CUDA dispatch, allocators,
streams, autograd threads and ProcessGroupNCCL run for real.

    def train():
        ...
        for step in range(5):
            null_gpu.begin_step(step)
            ...

    report = null_gpu.run(train, ranks=4, hosts=2, races=True)
    report.assert_no_deadlock()
    assert report.races == [] and report.host_waits_in(3, 4) == []

The `Report` also has control messages, peak memory, bytes sent, and each communicator's calls.

What it cannot show:
- Values. Whatever is read from the device is zero, and `torch.equal` says yes.
- A kernel's time, and anything inside NCCL, such as its memory. Kernels of different communicators
  are taken to fit on the device together.
- Races of kernels that a thread other than the script's or autograd's launches. Its copies show.
"""

from tests.support.null_gpu.launch import JobError, preload, run
from tests.support.null_gpu.namespaces import Namespaces
from tests.support.null_gpu.rank import (
    begin_step,
    host_waits,
    is_active,
    messages_sent,
    report_so_far,
)
from tests.support.null_gpu.report import Report

__all__ = [
    "JobError",
    "Namespaces",
    "Report",
    "begin_step",
    "host_waits",
    "is_active",
    "messages_sent",
    "preload",
    "report_so_far",
    "run",
]
