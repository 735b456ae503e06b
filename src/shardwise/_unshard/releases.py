"""Releases: how the ranks learn that none of them will read some sharded data any more."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

# What a rank tells a neighbour about a key: that some rank has released it, and that all ranks on
# the sender's side of the tree have.
SOME_RELEASED, SIDE_RELEASED = -1, -2


def neighbours_of(rank: int, size: int) -> list[int]:
    """Return a rank's parent and children in a binary tree of the ranks."""
    around = ((rank - 1) // 2, 2 * rank + 1, 2 * rank + 2)
    return [other for other in around if 0 <= other < size]


@dataclass
class _State:
    is_spread: bool = False
    is_released: bool = False
    # The neighbours that have said SIDE_RELEASED, and those that this rank has said it to.
    heard: set[int] = field(default_factory=set)
    told: set[int] = field(default_factory=set)


class Releases:
    """Passes releases along a tree, so that a rank needs three connections however many there are.

    Invariant: a rank says SIDE_RELEASED to a neighbour once it has released the key itself, and has
    heard the same from its other neighbours. So a rank that has heard it from all its neighbours
    knows that every other rank has released the key. It is the last message about that key on a
    link. One thread makes all the calls.
    """

    def __init__(
        self,
        neighbours: Collection[int],
        send: Callable[[int, int, int, int], None],
        on_first: Callable[[int, int], None],
        on_all_others: Callable[[int], None],
    ) -> None:
        """`send` takes a neighbour, a key, a kind of message and a count of sync points.

        `on_first` is given a key and the count at which another rank released it.
        """
        self._neighbours, self._send = set(neighbours), send
        self._on_first, self._on_all_others = on_first, on_all_others
        # The keys about which this rank has yet to send or to hear something.
        self.open: dict[int, _State] = {}

    def add(self, key: int) -> None:
        self.open[key] = _State()

    def release(self, key: int, count: int) -> None:
        self.open[key].is_released = True
        self._spread(key, count, None)
        self._tell_sides(key)

    def hear(self, neighbour: int, key: int, kind: int, count: int) -> None:
        if (state := self.open.get(key)) is None:
            return
        if kind == SIDE_RELEASED:
            state.heard.add(neighbour)
            if state.heard == self._neighbours:
                self._on_all_others(key)
            self._tell_sides(key)
        elif not state.is_spread:
            self._spread(key, count, neighbour)
            self._on_first(key, count)

    def _spread(self, key: int, count: int, origin: int | None) -> None:
        if not (state := self.open[key]).is_spread:
            state.is_spread = True
            for neighbour in self._neighbours - {origin}:
                self._send(neighbour, key, SOME_RELEASED, count)

    def _tell_sides(self, key: int) -> None:
        if not (state := self.open[key]).is_released:
            return
        for neighbour in self._neighbours - state.told:
            if self._neighbours - {neighbour} <= state.heard:
                state.told.add(neighbour)
                self._send(neighbour, key, SIDE_RELEASED, 0)
        if state.heard == self._neighbours:
            del self.open[key]
