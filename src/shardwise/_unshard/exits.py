"""How a process ends: whether it has failed, or should go on serving the other ranks."""

import sys
from functools import wraps
from typing import Any, NoReturn

_has_exit_failed = False


class _Farewell:
    """Lives on a SystemExit, and so sees whether the interpreter itself has taken that."""

    def __del__(self) -> None:
        global _has_exit_failed
        # Where the script catches the exception, one of its frames is still running.
        _has_exit_failed |= sys._getframe().f_back is None


def watch_exit() -> None:
    """Wrap `sys.exit`, since Python does not tell an `atexit` handler the exit status."""
    if hasattr(original := sys.exit, "is_watched"):
        return

    @wraps(original)
    def exit(status: Any = None, /) -> NoReturn:
        try:
            original(status)
        except SystemExit as error:
            if error.code not in (None, 0):
                vars(error)["_farewell"] = _Farewell()
            raise

    vars(exit)["is_watched"] = True
    sys.exit = exit


def has_failed() -> bool:
    """Tell, in an exit handler, whether the script is known to have failed."""
    error = sys.exc_info()[1]  # multiprocessing runs its handlers while this is still on its way
    is_raising = bool(getattr(error, "code", error is not None))
    return is_raising or _has_exit_failed or hasattr(sys, "last_value")
