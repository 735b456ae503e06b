"""The engine's `tput_timer`."""

import math
import time
from dataclasses import dataclass


@dataclass
class ThroughputTimer:
    """A timer of micro-steps, from the engine's forward pass to the end of its `step`.

    Fields have DeepSpeed's names. Unlike DeepSpeed's timer, it never waits for the device.
    """

    batch_size: int
    # The first updates allocate and compile, so they are left out.
    start_step: int = 2
    epoch_count: int = 0
    micro_step_count: int = 0
    global_step_count: int = 0
    total_elapsed_time: float = 0.0
    started: bool = False
    start_time: float = 0.0

    def update_epoch_count(self) -> None:
        self.epoch_count += 1
        self.micro_step_count = 0

    def start(self) -> None:
        self.started, self.start_time = True, time.perf_counter()

    def stop(self, global_step: bool = False, report_speed: bool = True) -> None:
        """End a micro-step. Nothing is logged, whatever `report_speed` is."""
        if not self.started:
            return
        if self.global_step_count >= self.start_step:
            self.total_elapsed_time += time.perf_counter() - self.start_time
        self.started = False
        self.micro_step_count += 1
        self.global_step_count += global_step

    def avg_samples_per_sec(self) -> float:
        """Samples of all ranks a second, or minus infinity until an update has been timed."""
        timed = self.global_step_count - self.start_step
        return self.batch_size * timed / self.total_elapsed_time if timed > 0 else -math.inf
