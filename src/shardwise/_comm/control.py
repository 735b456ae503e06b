"""The control channel, on which the ranks' hosts tell one another what they know.

It has one operation, `Control.exchange`, and no device has to drain for it.
"""

import _thread
import ctypes
import pickle
import socket
import struct
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from io import BytesIO
from operator import add
from typing import Any, Literal, NamedTuple, TypeVar, cast

import numpy as np
import numpy.typing as npt
from torch import Tensor

from shardwise._utils.devices import CPU

T = TypeVar("T")
ReduceOp = Literal["sum", "max"]
# Blocks for at most that many seconds, or with None until it is over, and says whether it is.
Wait = Callable[[float | None], bool]
# Takes the values of two runs of consecutive ranks, the lower first, and returns that of both.
Combine = Callable[[bytes, bytes], bytes]

_LENGTH = struct.Struct("<Q")
# Any socket buffers this much, so two ranks can send it to each other at once.
_BUFFERED_BYTES = 32 << 10
_RECEIVED_AT_ONCE = 64 << 10
# In place of a length: the rest of the stream says why its sender has failed.
_FAILED = _LENGTH.pack(2**64 - 1)


class PeerError(RuntimeError):
    """An exchange with another rank failed."""


class Exchange:
    """One exchange, and its `Wait`. Once that has returned True, `value` is the result."""

    def __init__(self, control: "Control", value: bytes, combine: Combine) -> None:
        self._control, self.value, self.combine = control, value, combine
        self.is_over = False

    def __call__(self, timeout: float | None) -> bool:
        if not (self.is_over or self._control.wait_for(self, timeout)):
            return False
        self._control.unfinished.discard(self)
        return True


class Control(ABC):
    """Combines a value of each rank, and gives all ranks the same result.

    Exchanges end in the order in which they began. Small CPU tensors can travel here too, so it
    has the collectives of a data channel.
    """

    device = CPU
    # Whether a wait can have a timeout.
    can_give_up = False

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        # What this rank has begun and not waited for. What was interrupted stays in here.
        self.unfinished: set[object] = set()
        self.count = 0
        self.failure: str | None = None

    def exchange(self, value: bytes, combine: Combine) -> Exchange:
        """Begin an exchange. It may make no progress before its first wait."""
        self.unfinished.add(exchange := Exchange(self, value, combine))
        self.count += 1
        return exchange

    @abstractmethod
    def wait_for(self, exchange: Exchange, timeout: float | None) -> bool: ...

    def combined(self, value: bytes, combine: Combine) -> bytes:
        """Make an exchange, and return its result."""
        (exchange := self.exchange(value, combine))(None)
        return exchange.value

    def combined_objects(self, value: T, combine: Callable[[T, T], T]) -> T:
        """Make an exchange of picklable values, and return its result."""

        def on_pickles(lower: bytes, upper: bytes) -> bytes:
            return pickle.dumps(combine(pickle.loads(lower), pickle.loads(upper)))

        return cast(T, pickle.loads(self.combined(pickle.dumps(value), on_pickles)))

    @property
    def awaited_rank(self) -> int | None:
        """The rank whose message the oldest exchange waits for, if there is one."""
        return None

    def fail(self, reason: str) -> None:
        """Make all ranks' exchanges fail at once, and tell the other ranks why."""
        self.failure = self.failure or reason

    def close(self) -> None:
        self.fail(f"rank {self.rank} has ended its script, or destroyed its process group")

    def all_reduce(self, tensor: Tensor, op: ReduceOp) -> Wait:
        dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
        return self._into(tensor, _bytes_of(tensor), partial(reduce_arrays, dtype=dtype, op=op))

    def all_gather(self, full: Tensor, own: Tensor) -> Wait:
        return self._into(full, _bytes_of(own), add)

    def broadcast(self, by_source: dict[int, Tensor]) -> Wait:
        ((source, tensor),) = by_source.items()
        if source == self.rank:
            return self.exchange(_bytes_of(tensor), add)
        return self._into(tensor, b"", add)

    def _into(self, tensor: Tensor, value: bytes, combine: Combine) -> Wait:
        exchange = self.exchange(value, combine)

        def wait(timeout: float | None) -> bool:
            if is_over := exchange(timeout):
                # As a backend would, past autograd's version counter and inference mode.
                count = min(len(exchange.value), tensor.nbytes)
                ctypes.memmove(tensor.data_ptr(), exchange.value, count)
            return is_over

        return wait


def _bytes_of(tensor: Tensor) -> bytes:
    assert tensor.device == CPU and tensor.is_contiguous()
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def unpickle_each(data: bytes, count: int) -> list[Any]:
    """Return the values of that many pickles, which an exchange has joined."""
    stream = BytesIO(data)
    return [pickle.load(stream) for _ in range(count)]


def reduce_arrays(lower: bytes, upper: bytes, dtype: npt.DTypeLike, op: ReduceOp) -> bytes:
    """Combine two arrays element by element."""
    if len(lower) != len(upper):
        raise PeerError("the ranks are in different operations")
    first, second = np.frombuffer(lower, dtype), np.frombuffer(upper, dtype)
    if op == "max":
        return bytes(np.maximum(first, second).tobytes())
    with np.errstate(all="ignore"):
        return bytes((first + second).tobytes())


class Round(NamedTuple):
    """What a rank does with one partner in an exchange."""

    partner: int
    sends: bool
    # None, or whether what arrives is to be combined with this rank's value, or to replace it.
    receives: Literal["part", "result"] | None


def rounds_of(rank: int, size: int) -> list[Round]:
    """Return a rank's rounds in recursive doubling. There are at most log2(size) + 2.

    In each, two ranks swap what they have so far. Partners are 1, 2, 4, ... apart, and launchers
    number a host's ranks consecutively, so the first rounds stay within a host. Beyond a power of
    two, the first ranks pair up, and one of each pair stands for both.
    """
    power = 1 << (size.bit_length() - 1)
    pairs = size - power
    if rank < 2 * pairs and rank % 2:
        return [Round(rank - 1, True, "result")]
    place = rank // 2 if rank < 2 * pairs else rank - pairs
    places = (place ^ (1 << bit) for bit in range(power.bit_length() - 1))
    rounds = [Round(other + min(other, pairs), True, "part") for other in places]
    if rank < 2 * pairs:
        return [Round(rank + 1, False, "part"), *rounds, Round(rank + 1, True, None)]
    return rounds


class SocketControl(Control):
    """Exchanges by recursive doubling, so a rank has log2(N) sockets, and sends as many messages.

    The waiting thread does the work, which costs no switch between threads. Invariant: an exchange
    that has been waited for goes on whatever the script does next, since other ranks' messages
    pass through this one. So when a wait times out or is interrupted, a thread takes over.
    """

    can_give_up = True

    def __init__(
        self, rank: int, size: int, links: Mapping[int, socket.socket], timeout: float
    ) -> None:
        """`links` has a connected socket for each partner. `timeout` limits any wait."""
        super().__init__(rank, size)
        self._links, self._timeout, self._rounds = links, timeout, rounds_of(rank, size)
        self._queue: deque[Exchange] = deque()
        self._changed = threading.Condition()
        self._has_thread = False
        # How far the oldest exchange has come: its round, and the rest of that round's message.
        self._round = 0
        self._unsent: memoryview | None = None
        # By partner. A partner that is ahead may have sent its next message too.
        self._received = {partner: bytearray() for partner in links}

    def exchange(self, value: bytes, combine: Combine) -> Exchange:
        self._queue.append(exchange := super().exchange(value, combine))
        return exchange

    @property
    def awaited_rank(self) -> int | None:
        return self._partner if self._queue else None

    @property
    def _partner(self) -> int:
        return self._rounds[self._round % len(self._rounds)].partner

    def wait_for(self, exchange: Exchange, timeout: float | None) -> bool:
        seconds = self._timeout if timeout is None else timeout
        if self._has_thread:
            with self._changed:
                self._changed.wait_for(lambda: exchange.is_over or not self._has_thread, seconds)
        if not self._has_thread:
            try:
                while not (exchange.is_over or self.failure) and self._advance(seconds):
                    pass
            finally:
                if not (exchange.is_over or self.failure):
                    self._has_thread = True
                    _thread.start_new_thread(self._carry_on, ())  # `Thread.start` would wait
        if not exchange.is_over and timeout is None:
            self.fail(f"rank {self._partner} was silent for {self._timeout:g} s")
        if not exchange.is_over and self.failure:
            raise PeerError(self.failure)
        return exchange.is_over

    def _carry_on(self) -> None:
        while True:
            with self._changed:
                self._has_thread = bool(self._queue) and not self.failure
                self._changed.notify_all()
                if not self._has_thread:
                    return
            self._advance(self._timeout)

    def _advance(self, seconds: float) -> bool:
        """Go on with the oldest exchange, up to a silence of `seconds`. Tells if it is over."""
        exchange = self._queue[0]
        try:
            while self._round < len(self._rounds):
                self._run_round(exchange, self._rounds[self._round], seconds)
        except (TimeoutError, BlockingIOError) as error:
            if isinstance(error, TimeoutError) and error.errno:  # TCP's own, and not ours
                self.fail(f"the connection to rank {self._partner} timed out")
            return False
        except OSError:
            self.fail(self._last_words() or f"rank {self._partner} has exited, or was killed")
            return False
        except Exception as error:
            self.fail(str(error))
            return False
        self._round, exchange.is_over = 0, True
        self._queue.popleft()
        return True

    def _run_round(self, exchange: Exchange, current: Round, seconds: float) -> None:
        """Complete a round. After an exception, the next call goes on where this one stopped."""
        link, is_lower = self._links[current.partner], self.rank < current.partner
        if link.gettimeout() != seconds:
            link.settimeout(seconds)
        result, received, end = exchange.value, self._received[current.partner], 0
        if self._unsent is None:
            self._unsent = memoryview(_LENGTH.pack(len(result)) + result if current.sends else b"")
        # Two ranks that both sent a long message first would wait for each other.
        if is_lower or current.receives != "part" or len(self._unsent) <= _BUFFERED_BYTES:
            self._send(link)
        while current.receives and len(received) < (end := _end_of_message(received)):
            if not (data := link.recv(_RECEIVED_AT_ONCE)):
                raise ConnectionResetError
            received += data
        self._send(link)
        theirs = bytes(received[_LENGTH.size : end])
        if current.receives == "part":
            result = exchange.combine(*((result, theirs) if is_lower else (theirs, result)))
        elif current.receives:
            result = theirs
        # With no call in between, where Python could raise a KeyboardInterrupt.
        del received[:end]
        exchange.value, self._unsent, self._round = result, None, self._round + 1

    def _send(self, link: socket.socket) -> None:
        while self._unsent:
            self._unsent = self._unsent[link.send(self._unsent) :]

    def _last_words(self) -> str:
        """Return why the partner has closed its link, if it has said so."""
        link, received = self._links[self._partner], self._received[self._partner]
        with suppress(OSError):
            while data := link.recv(_RECEIVED_AT_ONCE):
                received += data
        return received.rpartition(_FAILED)[2].decode(errors="replace") * (_FAILED in received)

    def fail(self, reason: str) -> None:
        told, self.failure = self.failure is not None, self.failure or reason
        for partner, link in self._links.items():
            with suppress(OSError):
                if not (told or (self._unsent and partner == self._partner)):  # inside a message
                    link.send(_FAILED + reason.encode())
            with suppress(OSError):  # unlike `close`, it wakes a thread that is waiting
                link.shutdown(socket.SHUT_RDWR)


def _end_of_message(received: bytearray) -> int:
    """Return the length of the first message, or while that is unknown, of its prefix."""
    return _LENGTH.size + (len(received) >= _LENGTH.size and int(_LENGTH.unpack_from(received)[0]))


class FakeControl(Control):
    """For torch's fake process group, whose other ranks all have this one's value."""

    def wait_for(self, exchange: Exchange, timeout: float | None) -> bool:
        own = exchange.value
        for bit in f"{self.size:b}"[1:]:
            exchange.value = exchange.combine(exchange.value, exchange.value)
            if bit == "1":
                exchange.value = exchange.combine(exchange.value, own)
        exchange.is_over = True
        return True
