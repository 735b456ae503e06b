"""The collective calls of a training loop, as plain data that ranks compare at a sync point."""

from dataclasses import dataclass
from enum import Enum


class Operation(Enum):
    """A collective operation of the training loop, and its name in errors."""

    NORM = "a gradient norm"
    BACKWARD = "backward"
    STEP = "step"
    PLAIN_STEP = "the step of a plain optimizer on the same model"
    OWN_NORM = "a norm that counts each rank's own parameters"
    CLIP = "clip_grad_norm"
    FULL_GRAD = "full_grad"
    SET_GRAD = "set_full_grad"
    EXPOSE = "_reduce_gradients"
    SCHEME = "step with a new sharding_scheme"
    GATHER = "gathering the weights"
    ADD_GROUP = "add_param_group"
    IDLE = "a forward pass in Join"
    END_JOIN = "the end of Join"


# The argument of a reduction, of which the ranks' highest counts. SCHEDULED is the ordinary kind.
# WITHOUT_BACKWARD neither uses nor changes the schedule, and nor does FOR_A_READ, which one rank
# may begin alone. With WIDENED, some gradient is wider than its parameter.
FOR_A_READ, WITHOUT_BACKWARD, SCHEDULED, WIDENED = -2, -1, 0, 1


@dataclass(frozen=True)
class Call:
    """One rank's call: an operation of the optimizer with that id."""

    operation: Operation
    optimizer_id: int
    argument: float = 0.0


@dataclass(frozen=True)
class Participants:
    """Which ranks contribute to a reduction. It is all of them, except inside torch's Join."""

    # What a sum of gradients is divided by.
    divisor: int
    # The rank whose buffers all take.
    buffer_source: int
    # Whether this rank, and whether any, has run out of inputs.
    is_joined: bool
    is_any_joined: bool
