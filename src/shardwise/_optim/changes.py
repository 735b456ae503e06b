"""Loads and edits of the optimizer's state, which each rank makes when its script gets there."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor

from shardwise._comm.control import PeerError
from shardwise._comm.group import Group
from shardwise._comm.sync import SyncPoint, fingerprint
from shardwise._optim.pieces import ALL, Entry, Pieces, copy_to_host
from shardwise._params.parameters import Parameters
from shardwise._unshard.server import NotLoaded, Request
from shardwise._unshard.source import ShardSource
from shardwise._utils import timeouts, torch_private
from shardwise._utils.devices import CPU, digest
from shardwise._utils.subclasses import plain_parts

# Edits a parameter's full state on the CPU, or if told so its outline, in place.
Edit = Callable[[Entry, bool], None]
# Returns a copy of a parameter's full state as a load left it, or its outline; or None if unknown.
Loaded = Callable[[int, bool], Entry | None]
_ROUTE = "keeps a copy of its old optimizer state in host memory until the next step"


class Changes:
    """The changes that this rank has made to the state, and that other ranks may not have yet.

    Invariant: a rank reads what its own script has made of the state, wherever the others are. If
    all ranks come for a change, they make it together and nothing is kept. Otherwise a rank keeps
    its old pieces on the host and goes on serving those, and a reader replays its own edits on what
    it gets. What is served is a *base*: the state when the ranks last agreed, which is base 0, or
    the state after a load that was too large to keep for replaying.
    """

    def __init__(self, group: Group, parameters: Parameters) -> None:
        self._group, self._parameters = group, parameters
        self.is_making = False
        # Rises whenever this rank's script changes the state, or is handed the pieces.
        self.count = 0
        self.clear()

    def clear(self) -> None:
        """Take the present pieces for base 0, where all ranks are known to have made the same."""
        # Equal on ranks that have made the same changes, and 0 if there are none.
        self.checksum = 0
        # What this rank reads: a base or a load, and then the edits, by index.
        self.base = 0
        self.loaded: Loaded | None = None
        self.edits: dict[int, list[Edit]] = {}
        # What it serves: by base and index, the old pieces; and the base that the rest are still.
        self._kept: dict[int, dict[int, Pieces]] = {}
        self._live: int | None = 0
        self._loads: Counter[int] = Counter()

    def answer(self, request: Request, live: Callable[[int], Pieces]) -> Pieces:
        """Return the pieces of a base, in the server's thread. `live` gives the present ones."""
        kept, is_live = dict(self._kept.get(request.base, {})), request.base == self._live
        if not (is_live or request.base in self._kept):
            raise NotLoaded
        old = (each for index, each in kept.items() if request.item in (ALL, index))
        present = live(request.item) if is_live and request.item not in kept else []
        return [*(p for p in present if p[0] not in kept), *(p for each in old for p in each)]

    def replay(self, index: int, entry: Entry, is_outline: bool) -> Entry:
        for edit in self.edits.get(index, ()):
            edit(entry, is_outline)
        return entry

    @contextmanager
    def editing(
        self,
        source: ShardSource,
        live: Callable[[int], Pieces],
        index: int,
        facts: object,
        edit: Callable[[], Edit],
    ) -> Iterator[None]:
        """Surround an edit of one parameter's pieces. `edit` is called if it must be replayed."""
        checksum = fingerprint([self.checksum, index, describe(facts)]) or 1
        with self._making(source, checksum, waits=True) as is_alone:
            if not is_alone:
                yield
                return
            if self._live is not None and index not in self._kept.get(self._live, ()):
                self._kept.setdefault(self._live, {})[index] = _on_host(live(index))
            source.repeat_answers()
            replayed = edit()
            yield
            self.edits.setdefault(index, []).append(replayed)
            self.checksum = checksum

    @contextmanager
    def loading(
        self,
        source: ShardSource,
        live: Callable[[int], Pieces],
        waits: bool,
        facts: object,
        loaded: Callable[[], Loaded | None],
    ) -> Iterator[None]:
        """Surround a load. `loaded` is called if this rank has to go on alone."""
        checksum = fingerprint(describe(facts)) or 1
        with self._making(source, checksum, waits) as is_alone:
            if not is_alone:
                yield
                return
            self.keep_all(source, live)
            known = loaded()
            yield
            # `facts` may cover only samples, so a second load with the same is another base.
            self._loads[checksum] += 1
            self.checksum, self.loaded, self.edits = checksum, known, {}
            self.base = fingerprint([checksum, self._loads[checksum]]) or 1
            source.mark_written(self._parameters.device)
            self._live = self.base

    def keep_all(self, source: ShardSource, live: Callable[[int], Pieces]) -> None:
        """Stop serving the present pieces, since all are about to be replaced."""
        if self._live is not None and source.allows_remote_reads and not source.is_changing:
            kept, old = self._kept.get(self._live, {}), dict[int, Pieces]()
            for piece in (piece for piece in live(ALL) if piece[0] not in kept):
                old.setdefault(piece[0], []).extend(_on_host([piece]))
            self._kept[self._live], self._live = kept | old, None
            source.repeat_answers()

    @contextmanager
    def _making(self, source: ShardSource, checksum: int, waits: bool) -> Iterator[bool]:
        """Yield whether this rank makes the change without the others."""
        self.count += 1
        if self.is_making or source.is_changing or not source.allows_remote_reads:
            yield False
        elif waits and self._all_ranks_make(fingerprint([source.key, checksum])):
            with source.changing(self._parameters.device):
                self.clear()
                yield False
        else:
            self.is_making = True
            try:
                yield True
            finally:
                self.is_making = False
        self.count += 1

    def _all_ranks_make(self, facts: int) -> bool:
        if torch_private.is_in_backward():  # where a sync point would end the pass's plan
            return False
        with suppress(PeerError):  # another rank has ended
            topic = "a change to the optimizer's state"
            sync_point = SyncPoint(
                self._group, topic, {"facts": facts}, is_counted=False, is_optional=True
            )
            return sync_point.wait(timeouts.LATE_RANK, _ROUTE) and not sync_point.differs("facts")
        return False


def describe(value: Any) -> Any:
    """Return facts that are equal on ranks whose values are. It waits for the device."""
    if isinstance(value, Tensor):
        sums = [int(digest(part.detach().to(CPU))) for part in plain_parts(value)]
        return tuple(value.shape), value.dtype, sums
    if isinstance(value, Mapping):
        return sorted((str(key), describe(each)) for key, each in value.items())
    if isinstance(value, list | tuple):
        return list(map(describe, value))
    # An object's text may hold its address.
    return type(value).__name__ if " at 0x" in (text := repr(value)) else text


def _on_host(pieces: Pieces) -> Pieces:
    return [(index, region, copy_to_host(dict(entry))) for index, region, entry in pieces]
