"""Storing enum members by name. Loading searches the existing classes, and imports nothing."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from enum import Enum, Flag
from typing import Any

from .files import CheckpointError


def _module_of(kind: type) -> str:
    """Return a class's module name, counting a spawned process's `__mp_main__` as `__main__`."""
    return "__main__" if kind.__module__ == "__mp_main__" else kind.__module__


def _descendants(kind: type[Enum]) -> Iterator[type[Enum]]:
    # a redefined class comes before its older version
    for child in reversed(kind.__subclasses__()):
        yield child
        yield from _descendants(child)


@dataclass(frozen=True)
class SavedMember:
    """An enum member as it is stored: by name, or for a `Flag` by its integer value.

    A load returns this object in place of a member that the process does not have.
    """

    module: str
    enum: str
    member: str | int

    def __str__(self) -> str:
        return f"{self.enum}.{self.member}"

    def within(self, kind: type[Enum]) -> Any:
        """Return the matching member of the enum `kind`, or None if it has none."""
        with contextlib.suppress(KeyError, ValueError):
            return kind[self.member] if isinstance(self.member, str) else kind(self.member)
        return None

    def find(self) -> Any:
        """Return the real member from among the imported enums, or else warn and return `self`."""
        for kind in _descendants(Enum):
            is_named = (_module_of(kind), kind.__qualname__) == (self.module, self.enum)
            if is_named and (found := self.within(kind)) is not None:
                return found
        warnings.warn(
            f"The checkpoint holds the enum member {self.module}.{self}, which this process does "
            f"not have. Import {self.module} before loading.",
            stacklevel=2,
        )
        return self


def fields_of(value: Enum | SavedMember) -> tuple[Any, ...]:
    if isinstance(value, SavedMember):
        return astuple(value)
    member = int(value.value) if isinstance(value, Flag) else value.name
    return _module_of(type(value)), type(value).__qualname__, member


def in_class_of(live: Enum, saved: Any) -> Any:
    """Return the saved enum member as a member of `live`'s class, if the class names match.

    An optimizer compares an option with members of its own enum class, which may have moved to
    another module or been defined again since the save. Without a match `saved` is returned as it
    is, unless it is an unresolved `SavedMember`, which raises `CheckpointError`.
    """
    if not isinstance(saved, Enum | SavedMember):
        return saved
    member = SavedMember(*fields_of(saved))
    is_namesake = member.enum.rpartition(".")[2] == type(live).__name__
    if is_namesake and (found := member.within(type(live))) is not None:
        return found
    if isinstance(saved, SavedMember):
        raise CheckpointError(
            f"A parameter group was saved with {saved}, which {type(live).__name__} does not have."
        )
    return saved
