"""Ends every rank, with the table so far, when a check stalls or raises on any of them.

A rank that is stuck in a collective cannot be called back, so a thread does the work, and talks to
the other ranks only through the c10d store:

1. The first rank to see trouble posts an alarm, which the others poll for.
2. Each rank answers with its position. One that does not answer is dead, frozen or cut off.
3. Rank 0 prints the table and posts the verdict; or the last rank does, if rank 0 is silent. No
   rank exits before that, since a launcher kills all ranks once one has failed.

The store may be the very thing that has failed, so every call to it here has a time limit.
"""

import faulthandler
import json
import os
import select
import shutil
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from time import monotonic, sleep
from typing import Any, NamedTuple

import torch.distributed as dist

from .._shared import FAILED, INTERRUPTED, Report, fail, show
from .findings import Findings, Row, group_ranks, name_ranks
from .launch import Launch

_POLL_SECONDS = 0.2
# For the other ranks' watchdogs to answer an alarm.
_ROLL_CALL_SECONDS = 5.0
# For anything else on the way out: a call to the store, or the removal of a folder.
_GRACE_SECONDS = 5.0
# Past a check's limit, for when a stuck call holds the GIL and no Python thread can run.
_LAST_RESORT_SECONDS = 60.0
_MOST_POSITIONS, _FRAMES, _MOST_CHARACTERS = 6, 3, 600


class _Position(NamedTuple):
    """How far a rank has come. `number` counts the checks that it has begun."""

    rank: int
    number: int = 0
    check: str = "start"
    is_finished: bool = False
    where: str = ""


class _Alarm(NamedTuple):
    """Why the job must end. A stall names no check, since the ranks may be in different ones."""

    cause: str
    check: str | None = None
    status: int = FAILED


class Watchdog:
    """Watches the checks that run inside its `with` block, which the main thread must enter."""

    def __init__(self, launch: Launch, findings: Findings, timeout: float, is_json: bool) -> None:
        self._launch, self._findings = launch, findings
        self._timeout, self._is_json = timeout, is_json
        # Removed before the process is ended.
        self.scratch_folders: list[Path] = []
        self._position, self._advice = _Position(launch.rank), ""
        self._deadline = monotonic() + timeout
        self._alarm: _Alarm | None = None
        self._answers: list[_Position] = []
        self._store: Any = None
        self._is_stopped = threading.Event()
        self._threads: list[threading.Thread] = []
        self._undo = ExitStack()

    def __enter__(self) -> "Watchdog":
        # Python runs a signal's handler only once the main thread has left its collective, but it
        # writes the signal's number to this socket at once.
        self._signals, writer = map(self._undo.enter_context, socket.socketpair())
        writer.setblocking(False)
        self._undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
        for number in (signal.SIGINT, signal.SIGTERM):
            self._undo.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        self._undo.callback(faulthandler.cancel_dump_traceback_later)
        self._start_thread(self._watch)
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        self._undo.close()

    def connect(self, store: Any, own_connection: Any) -> None:
        """Begin to listen for other ranks' alarms, on a connection that nothing else uses."""
        self._server = store  # on rank 0 it may be the server, which must outlive the process group
        self._store = dist.PrefixStore(self._launch.key_prefix, own_connection)  # type: ignore[attr-defined]
        self._start_thread(self._listen)

    @contextmanager
    def check(self, name: str, advice: str = "") -> Iterator[None]:
        """Run one check under the time limit. `advice` is shown if it stalls."""
        if self._alarm is not None:
            self._stop()
        self._position = _Position(self._launch.rank, self._position.number + 1, name)
        self._advice, self._deadline = advice, monotonic() + self._timeout
        faulthandler.dump_traceback_later(self._timeout + _LAST_RESORT_SECONDS, exit=True, file=2)
        if self._launch.rank == 0 and sys.stderr.isatty():
            print(f"checking: {name}", file=sys.stderr)
        try:
            yield
        except Exception as error:
            if os.environ.get("SHARDWISE_TRACEBACK"):
                traceback.print_exc()
            text = " ".join(f"{type(error).__name__}: {error}".split())[:_MOST_CHARACTERS]
            self._position = self._position._replace(where=f"raised {type(error).__name__}")
            self._raise_alarm(_Alarm(f"rank {self._launch.rank} raised {text}", name))
            self._stop()
        self._position = self._position._replace(is_finished=True)

    def finish(self) -> int:
        """Wait until all ranks have finished the last check, report, and return the exit status."""
        with suppress(RuntimeError):  # `_listen` reports the loss of the store
            count = self._store.add("finished", 1)
            while count < self._launch.size:
                sleep(_POLL_SECONDS)
                count = self._store.add("finished", 0)
        self._stop()
        report = self._findings.report()
        self._publish(report, range(self._launch.size))
        return FAILED if report.failure else 0

    def _start_thread(self, target: Callable[[], None]) -> None:
        self._threads.append(threading.Thread(target=target, daemon=True))
        self._threads[-1].start()

    def _stop(self) -> None:
        """End the threads. After an alarm this never returns, since `_watch` ends the process."""
        self._is_stopped.set()
        for thread in self._threads:
            thread.join()

    def _raise_alarm(self, alarm: _Alarm) -> None:
        self._alarm = self._alarm or alarm

    def _listen(self) -> None:
        """Poll the store for another rank's alarm."""
        try:
            while not self._is_stopped.wait(_POLL_SECONDS) and self._alarm is None:
                if self._store.check(["alarm"]):
                    self._raise_alarm(_Alarm(*json.loads(self._store.get("alarm"))))
        except RuntimeError:
            store = f"{self._launch.address}:{self._launch.port}"
            cause = f"rank {self._launch.rank} lost the store at {store}"
            self._raise_alarm(_Alarm(cause, self._position.check))

    def _watch(self) -> None:
        """Wait for an alarm, a signal or the deadline, and then end the process."""
        while self._alarm is None:
            # The alarm is read again, since a check that raises sets it just before it stops this.
            if self._is_stopped.is_set() and self._alarm is None:
                return
            if select.select([self._signals], [], [], _POLL_SECONDS)[0]:
                number = self._signals.recv(1)[0]
                if number in (signal.SIGINT, signal.SIGTERM):
                    cause = f"rank {self._launch.rank} received {signal.Signals(number).name}"
                    status = INTERRUPTED if number == signal.SIGINT else FAILED
                    self._raise_alarm(_Alarm(cause, self._position.check, status))
            elif monotonic() > self._deadline:
                self._raise_alarm(_Alarm(f"stalled for {self._timeout:g} s"))
        try:
            self._abort()
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(self._alarm.status)  # an ordinary exit would wait for the stuck collective

    def _abort(self) -> None:
        """Find out where the ranks are, remove the temporary files, and report."""
        own = self._position._replace(where=self._position.where or _main_thread_frames())
        self._answers = [own]
        if self._store is not None:
            _within(_ROLL_CALL_SECONDS + _GRACE_SECONDS, lambda: self._call_roll(own))
        _within(_GRACE_SECONDS, self._remove_scratch_folders)
        assert self._alarm is not None
        rows = _explain(self._alarm, self._answers, self._launch.size, self._advice)
        self._publish(self._findings.report(rows), [each.rank for each in self._answers])
        # Once more, since a main thread that was not stuck may have gone on to save.
        _within(_GRACE_SECONDS, self._remove_scratch_folders)

    def _call_roll(self, own: _Position) -> None:
        """Post the alarm and this rank's position. A rank that may print collects the others'."""
        # The first alarm stands: later ones are usually its consequences.
        first = self._store.compare_set("alarm", "", json.dumps(self._alarm))
        self._alarm = _Alarm(*json.loads(first))
        self._store.append("positions", json.dumps(own) + "\n")
        if self._launch.rank in (0, self._launch.size - 1):
            for _ in _polls(_ROLL_CALL_SECONDS):
                lines = self._store.get("positions").splitlines()
                self._answers = [_Position(*json.loads(line)) for line in lines]
                if len(lines) == self._launch.size:
                    return

    def _remove_scratch_folders(self) -> None:
        for folder in self.scratch_folders:
            shutil.rmtree(folder, ignore_errors=True)

    def _publish(self, report: Report, live_ranks: Collection[int]) -> None:
        """Print the table on one rank, and hold the others back until that is done."""
        launch, verdicts = self._launch, []
        longest_wait = _ROLL_CALL_SECONDS + 2 * _GRACE_SECONDS

        def post_verdict() -> None:
            self._store.set("verdict", json.dumps(report.failure))
            # The store may end with this process.
            any(self._store.add("left", 0) >= len(live_ranks) - 1 for _ in _polls(_GRACE_SECONDS))

        def read_verdict() -> None:
            if any(self._store.check(["verdict"]) for _ in _polls(longest_wait)):
                verdicts.append(json.loads(self._store.get("verdict")))
                self._store.add("left", 1)

        is_last = launch.rank == launch.size - 1
        if launch.rank == 0 or (is_last and 0 not in live_ranks):
            show(report, self._is_json)
            if self._store is not None:
                _within(2 * _GRACE_SECONDS, post_verdict)
            return
        if self._store is not None:
            _within(longest_wait + _GRACE_SECONDS, read_verdict)
        failure = verdicts[0] if verdicts else report.failure
        if not verdicts and is_last:
            show(report, self._is_json)
        elif failure and launch.local_rank == 0:  # each host may have a log of its own
            fail(failure)


def _explain(alarm: _Alarm, answers: list[_Position], size: int, advice: str) -> list[Row]:
    """Return the table's last rows: the cause, and where each rank was."""
    furthest = max(answers, key=lambda position: position.number)
    absent = {
        "did not answer (not started, dead, frozen or cut off)": list(
            set(range(size)) - {each.rank for each in answers}
        )
    }
    if alarm.check is None:
        absent["had not reached it"] = [a.rank for a in answers if a.number < furthest.number]
        absent["had not finished it"] = [
            a.rank for a in answers if a.number == furthest.number and not a.is_finished
        ]
    clauses = [f"{name_ranks(ranks)} {state}" for state, ranks in absent.items() if ranks]
    detail = "; ".join([alarm.cause, *clauses])
    if alarm.check is None and advice:
        detail += f". {advice}"
    places = group_ranks(
        (a.rank, f"after {a.check}" if a.is_finished else f"in {a.check}: {a.where}")
        for a in answers
    )
    rows = [Row(name_ranks(ranks), "", place) for place, ranks in places.items()]
    return [Row(alarm.check or furthest.check, "FAILED", detail), *rows[:_MOST_POSITIONS]]


def _main_thread_frames() -> str:
    """Describe the main thread's innermost calls, without the folders of their files."""
    frames = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    telling = [each for each in frames[::-1] if each.filename not in (__file__, threading.__file__)]
    return " < ".join(f"{f.name} ({Path(f.filename).name}:{f.lineno})" for f in telling[:_FRAMES])


def _polls(seconds: float) -> Iterator[None]:
    """Yield at once, and then at intervals until `seconds` have passed."""
    deadline = monotonic() + seconds
    yield
    while monotonic() < deadline:
        sleep(_POLL_SECONDS)
        yield


def _within(seconds: float, call: Callable[[], None]) -> None:
    """Run `call` in a thread, and give up on it after `seconds` or if the store is lost."""

    def attempt() -> None:
        with suppress(RuntimeError):
            call()

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(seconds)
