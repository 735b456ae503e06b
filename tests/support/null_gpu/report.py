"""What a job did, read from its ranks' logs."""

import graphlib
import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

# What a rank sends in a ring of n ranks, as a multiple of the call's full buffer.
_TRAFFIC = {
    "all_reduce": lambda n: 2 * (n - 1) / n,
    **dict.fromkeys(("all_gather", "reduce_scatter", "all_to_all"), lambda n: (n - 1) / n),
    **dict.fromkeys(("broadcast", "reduce", "send"), lambda n: float(n > 1)),
    "receive": lambda n: 0,
}


@dataclass
class Communicator:
    """Numbered in the order of their making, rank 0's first. Number 0 is the script's own."""

    number: int
    size: int
    # The step in which its lowest rank made it, and that rank's Python frames.
    step: str
    location: str
    ranks: list[int] = field(default_factory=list)
    closed_by: list[int] = field(default_factory=list)
    calls: list["Call"] = field(default_factory=list, repr=False)

    def __str__(self):
        return f"communicator {self.number}" + (" (the script's)" if self.number == 0 else "")


@dataclass
class Call:
    """One rank's call of NCCL."""

    rank: int
    step: str
    communicator: Communicator = field(repr=False)
    # The stub's name for the calls that are counted together, and this one's number there, from 1.
    # All ranks' calls with one key are one collective.
    key: tuple[str, int]
    kind: str
    bytes: int
    stream: str
    # The latest call of each sequence that must finish before this one can start.
    after: list[tuple[str, int]] = field(repr=False)
    location: str

    def __str__(self):
        pair = self.key[0].partition(":")[2]
        return (
            f"{self.kind} #{self.key[1]} of {self.communicator}{pair and ', ' + pair}, "
            f"{self.bytes} bytes, on {self.stream}, in step {self.step}"
        )


@dataclass
class Finding:
    """A race or a host wait."""

    rank: int
    step: str
    what: str
    location: str

    def __repr__(self):
        return f"rank {self.rank}, step {self.step}: {self.what}, at {self.location}"


def read_logs(folder, ranks):
    paths = (Path(folder, f"log-{rank}") for rank in range(ranks))
    return [path.read_text() if path.exists() else "" for path in paths]


class Report:
    """`results` and `peak_bytes` are by rank. A `step` is a name given to `begin_step`, as text."""

    def __init__(self, logs, results=(), peak_bytes=()):
        self.results = list(results)
        # In torch's allocator, since the job last reset it. NCCL's own memory is not in it.
        self.peak_bytes = list(peak_bytes)
        self.calls: list[Call] = []
        self.races: list[Finding] = []
        self.host_waits: list[Finding] = []
        # By step and then by rank: writes to sockets, from that step's beginning to the next one's.
        self.messages: dict[str, dict[int, int]] = defaultdict(dict)
        self._by_name: dict[str, Communicator] = {}
        self._blocked: list[tuple[int, str, int]] = []
        for rank, log in enumerate(logs):
            self._read(rank, log)

    def _read(self, rank, log):
        step, sent_before = "set-up", 0
        for line in log.split("\n")[:-1]:  # a rank that was killed may have left half a line
            match line.split("\t"):
                case "step", name, sent:
                    self.messages[step][rank] = int(sent) - sent_before
                    step, sent_before = name, int(sent)
                case "open", name, size, _, location:
                    made = Communicator(len(self._by_name), int(size), step, location)
                    self._by_name.setdefault(name, made).ranks.append(rank)
                case "close", name:
                    self._by_name[name].closed_by.append(rank)
                case "call", sequence, number, kind, size, stream, after, location:
                    on, key = self._by_name[sequence.partition(":")[0]], (sequence, int(number))
                    keys = [(name, int(n)) for name, n in (k.split("#") for k in after.split())]
                    call = Call(rank, step, on, key, kind, int(size), stream, keys, location)
                    on.calls.append(call)
                    self.calls.append(call)
                case "race", what, location:
                    self.races.append(Finding(rank, step, what, location))
                case "wait", what, location:
                    self.host_waits.append(Finding(rank, step, what, location))
                case "blocked", sequence, number:
                    self._blocked.append((rank, sequence, int(number)))
                case "resumed", sequence, number:
                    self._blocked.remove((rank, sequence, int(number)))
                case _:
                    raise ValueError(f"The log of rank {rank} has an unknown line: {line!r}")

    @property
    def communicators(self):
        return list(self._by_name.values())

    def host_waits_in(self, *steps):
        names = self._known(steps)
        return [wait for wait in self.host_waits if wait.step in names]

    def bytes_sent(self, rank, step):
        """Through NCCL, if every collective is a ring."""
        names = self._known([step])
        return sum(
            call.bytes * _TRAFFIC[call.kind](call.communicator.size)
            for call in self.calls
            if call.rank == rank and call.step in names
        )

    def _known(self, steps):
        """A misspelt step would otherwise have no findings, and pass."""
        names = set(map(str, steps))
        if unknown := names - self.messages.keys():
            raise KeyError(f"The job began no step named {sorted(unknown)}.")
        return names

    def blocked_hosts(self):
        """A line for each host that was still waiting for other ranks when the job was ended."""
        return [
            f"The host of rank {rank} waits for other ranks to "
            + (f"launch call #{number} of " if number else "make or split ")
            + str(self._by_name[sequence.partition(":")[0]])
            for rank, sequence, number in self._blocked
        ]

    def deadlock(self):
        """Why the job would hang on real devices, as text; or None if it would not."""
        collectives = defaultdict(list)
        for call in self.calls:
            collectives[call.key].append(call)
        return _mismatch(collectives) or _cycle(collectives)

    def assert_no_deadlock(self):
        __tracebackhide__ = True
        if reason := self.deadlock():
            raise AssertionError(reason)


def _described(call):
    return f"{call}\n        launched at {call.location or 'a place in C++'}"


def _mismatch(collectives):
    for (sequence, _), calls in collectives.items():
        is_pair = ":" in sequence
        shapes = {(is_pair or call.kind, call.bytes) for call in calls}
        if len(shapes) > 1:
            problem = "The ranks make different calls in one place of a communicator's order"
        elif len(calls) < (2 if is_pair else calls[0].communicator.size):
            problem = "Only some ranks make this call"
        else:
            continue
        return "\n".join([f"{problem}:", *(f"  rank {c.rank}: {_described(c)}" for c in calls)])
    return None


def _cycle(collectives):
    """A collective ends only once it has started on every rank. So a cycle is a deadlock."""
    # For each collective and each one that it waits for, a call that shows on which rank it does.
    waits = {key: {} for key in collectives}
    for (sequence, number), calls in collectives.items():
        for call in calls:
            # NCCL runs a communicator's calls in the order of their launch, on whichever streams.
            for earlier in [*call.after, *[(sequence, number - 1)] * (number > 1)]:
                waits[call.key].setdefault(earlier, call)
    try:
        graphlib.TopologicalSorter(waits).prepare()
    except graphlib.CycleError as error:
        keys = min((_shortest_cycle(waits, key) for key in error.args[1]), key=len)
    else:
        return None
    lines = [f"Deadlock: {len(keys) - 1} collectives wait for one another."]
    for key, earlier in itertools.pairwise(keys):
        call = waits[key][earlier]
        awaited = next(each for each in collectives[earlier] if each.rank == call.rank)
        lines.append(f"  On rank {call.rank}, {_described(call)}")
        lines.append(f"    waits for {_described(awaited)}")
    return "\n".join(lines)


def _shortest_cycle(waits, start):
    """The keys from `start` back to it, each of which waits for the next."""
    paths, seen = [[start]], set()
    for path in paths:  # breadth first, as the list grows
        for key in waits[path[-1]]:
            if key == start:
                return [*path, key]
            if key not in seen:
                seen.add(key)
                paths.append([*path, key])
    raise ValueError(f"{start} lies on no cycle.")
