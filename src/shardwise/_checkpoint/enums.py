"""Enum members, stored by name. Loading looks among the classes that exist, and imports nothing."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from enum import Enum, Flag
from typing import Any

from .files import CheckpointError


def _module_of(kind: type) -> str:
    """A spawned rank has its script under another name."""
    return "__main__" if kind.__module__ == "__mp_main__" else kind.__module__


def _descendants(kind: type[Enum]) -> Iterator[type[Enum]]:
    for child in reversed(kind.__subclasses__()):  # the latest of one name first
        yield child
        yield from _descendants(child)


@dataclass(frozen=True)
class SavedMember:
    """It stands in for a member whose class is not there. A flag is known by its bits."""

    module: str
    enum: str
    member: str | int

    def __str__(self) -> str:
        return f"{self.enum}.{self.member}"

    def within(self, kind: type[Enum]) -> Any:
        with contextlib.suppress(KeyError, ValueError):
            return kind[self.member] if isinstance(self.member, str) else kind(self.member)
        return None

    def find(self) -> Any:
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
    """An optimizer compares with its own class, which may have moved or been defined again."""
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
