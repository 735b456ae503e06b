"""`optimizer.state` and its entries: dicts that show the plain optimizer's state, on any rank."""

import copy
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from shardwise._optim.state_tensor import StateTensor, refuse_replaced
from shardwise._optim.unsharded_state import UnshardedState

if TYPE_CHECKING:  # which cannot order the two bases
    _Dict = object
else:
    _Dict = dict


class _View(MutableMapping[Any, Any], _Dict):
    """A mapping that passes for a dict, as scripts test for that. Its copies are ordinary dicts."""

    state: UnshardedState
    # Set once it is no longer the optimizer's, and is an ordinary mapping.
    detached: dict[Any, Any] | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return dict(*args, **kwargs)  # as in `type(entry)(items)`

    def detach(self) -> None:
        self.detached = self.copy()

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __reversed__(self) -> Iterator[Any]:
        return iter([*self][::-1])

    def copy(self) -> dict[Any, Any]:
        return dict(self.items())

    def __or__(self, other: Any) -> Any:
        return self.copy() | other

    def __ror__(self, other: Any) -> Any:
        return other | self.copy()

    def __ior__(self, other: Any) -> Any:
        self.update(other)
        return self

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[Any, Any]:
        return copy.deepcopy(self.copy(), memo)

    def __repr__(self) -> str:
        return repr(self.copy())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return OrderedDict, (), None, None, iter(self.items())  # which `weights_only` allows


class EntryView(_View):
    """One parameter's state."""

    index: int
    # The script has assigned another entry in its place.
    is_replaced = False

    def _outline(self) -> Mapping[str, Any]:
        if self.is_replaced:
            refuse_replaced("entry")
        return self.state.outline(self.index) if self.detached is None else self.detached

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._outline()))

    def __getitem__(self, key: str) -> Any:
        value = self._outline()[key]
        return self.state.value(self.index, key) if self.detached is None else value

    def __setitem__(self, key: str, value: Any) -> None:
        if self.is_replaced:
            refuse_replaced("entry")
        if self.detached is None:
            self.state.assign(self.index, key, value)
        else:
            self.detached[key] = value

    def __delitem__(self, key: str) -> None:
        if key not in self._outline():
            raise KeyError(key)
        if self.detached is None:
            self.state.remove(self.index, [key])
        else:
            del self.detached[key]

    def clear(self) -> None:
        for key in self:
            del self[key]


class StateView(_View):
    """The state of all parameters. Like the plain optimizer's, it has an entry for any of them.

    Keys that are no parameters, and parameters that are each rank's own, show this rank's values.
    """

    def _index(self, key: Any) -> int | None:
        """Return the index of a parameter whose state is sharded."""
        parameters = self.state.parameters
        if self.detached is not None or not isinstance(key, Tensor):
            return None
        if id(key) not in parameters.index_of:
            parameters.follow_groups()
        index = parameters.index_of.get(id(key))
        return None if index in parameters.ignored else index

    @property
    def _local(self) -> dict[Any, Any]:
        return self.state.sharded.pieces_for_script() if self.detached is None else self.detached

    def _local_keys(self) -> list[Any]:
        parameters = self.state.parameters
        held = parameters.state if self.detached is None else self.detached
        return [key for key in held if self._index(key) is None]

    def __iter__(self) -> Iterator[Any]:
        outlines = self.state.outlines() if self.detached is None else {}
        params = [self.state.parameters.params[i] for i in sorted(outlines) if outlines[i]]
        return iter(params + self._local_keys())

    def __bool__(self) -> bool:
        has_pieces = self.detached is None and any(self.state.parameters.state.values())
        return (has_pieces and self.state.sharded.source.allows_remote_reads) or len(self) > 0

    def __contains__(self, key: Any) -> bool:
        index = self._index(key)
        return key in self._local if index is None else bool(self.state.outline(index))

    def __getitem__(self, key: Any) -> Any:
        if (index := self._index(key)) is None:
            return self._local.setdefault(key, {})
        if (entry := self.state.entries.get(index)) is None:
            entry = self.state.entries[index] = _Dict.__new__(EntryView)
            entry.state, entry.index = self.state, index
        return entry

    def __setitem__(self, key: Any, value: Any) -> None:
        if (index := self._index(key)) is None:
            self._local[key] = value
        elif value is not self.state.entries.get(index):
            self._replace(index, value)

    def _replace(self, index: int, given: Mapping[str, Any]) -> None:
        state, values = self.state, dict(given.items())
        moved = {key for key, value in values.items() if state.is_move(index, key, value)}
        for key, value in values.items():  # first, as it may stand for one that is replaced
            if key not in moved and isinstance(value, StateTensor) and not value.is_copy:
                values[key] = value.full()
        removed = [key for key in state.outline(index) if key not in values]
        for key, value in values.items():
            state.assign(index, key, value)
        if removed:
            state.remove(index, removed)
        if (removed or values.keys() - moved) and index in state.entries:
            state.entries.pop(index).is_replaced = True

    def __delitem__(self, key: Any) -> None:
        if (index := self._index(key)) is None:
            del self._local[key]
        elif key in self or index in self.state.entries:
            self.state.remove(index)
        else:
            raise KeyError(key)

    # Indexing makes an entry, and these must not.

    def get(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            return default
        return self[key]

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self, key: Any, *default: Any) -> Any:
        if key not in self:
            return {}.pop(key, *default)
        value = self[key]
        del self[key]
        return value

    def clear(self) -> None:
        if self.detached is None:
            self.state.sharded.clear()
        else:
            self.detached.clear()


def view_of(state: UnshardedState) -> StateView:
    """Return `optimizer.state`, which is one object for as long as the script holds it."""
    if (view := state.view and state.view()) is None:
        view = _Dict.__new__(StateView)
        view.state, state.view = state, weakref.ref(view)
    assert isinstance(view, StateView)
    return view


def replace_state(state: UnshardedState, given: Mapping[Any, Any]) -> None:
    """Serve `optimizer.state = given`. A mapping that the script holds keeps its values."""
    old: Any = state.view() if state.view else None
    if old is given:
        return
    values = dict(given.items())
    if old is not None:
        old.detach()
    state.view = None
    (view := view_of(state)).clear()
    view.update(values)
