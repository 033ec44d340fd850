"""What the commands tell people. All of it goes to standard error."""

import re
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from datetime import timedelta
from typing import Any, TypeVar

T = TypeVar("T")

# The exit status when some inputs could not be read, and the rest were done.
SOME_UNREADABLE = 3

_UPDATE_SECONDS, _LINE_SECONDS = 0.1, 10
_MOST_CUTS_LISTED = 10
# Controls, line breaks, changes of direction, and the bytes of names that are not UTF-8.
_ACTIVE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: object) -> str:
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def say(message: str) -> None:
    print(inert(message), file=sys.stderr, flush=True)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class Bar:
    """A terminal gets a bar with an estimate, and a log a line now and then."""

    _bar: Any
    _task: Any
    _last_line: float
    seconds: float

    def __init__(self) -> None:
        self._action: str | None = None
        self._done = 0
        self._shown = ExitStack()

    def show(self, action: str, done: int, total: int) -> None:
        if action != self._action or done < self._done:
            self._begin(action, total)
        self._done, now = done, time.monotonic() - self._started
        if now < self.seconds + _UPDATE_SECONDS and 0 < done < total:
            return
        self.seconds = now
        self.rate = f"{done / self.seconds:,.1f}/s"
        self._bar.update(self._task, completed=done, description=self.rate)
        if not self._bar.console.is_interactive and self.seconds >= self._last_line + _LINE_SECONDS:
            self._last_line, left = self.seconds, self._bar.tasks[0].time_remaining
            estimate = f", {timedelta(seconds=left)} left" if left else ""
            say(f"{action} {done:,} of {total:,}, {self.rate}{estimate}".lstrip())

    def close(self) -> None:
        self._shown.close()

    def _begin(self, action: str, total: int) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

        self.close()
        self._action, self._done, self._started, self._last_line = action, 0, time.monotonic(), 0.0
        self.seconds = 0.0
        console = Console(stderr=True, soft_wrap=True)
        columns = action, BarColumn(), MofNCompleteColumn(), "{task.description}", TimeRemainingColumn()
        self._bar = Progress(*columns, console=console, transient=True, refresh_per_second=2)
        self._task = self._bar.add_task("", total=total)
        if console.is_interactive:
            self._shown.enter_context(self._bar)


class PrintedReport:
    """Prints progress and each bad input as it turns up, and their number at the end."""

    def __init__(self) -> None:
        self.unreadable = 0
        self._cuts = 0

    def cannot_read(self, name: str, cause: object) -> None:
        self.unreadable += 1
        say(f"cannot read {name}: {cause}")

    def was_cut(self, text: str) -> None:
        self._cuts += 1
        if self._cuts <= _MOST_CUTS_LISTED:
            say(f"cut to the model's context: {text[:60]}…")

    def left_out(self, skipped: Counter[str], repeats: int) -> None:
        if skipped:
            kinds = ", ".join(f"{count:,} {kind}" for kind, count in skipped.most_common(5))
            say(f"skipped {counted(skipped.total(), 'other file')} ({kinds}{', …' * (len(skipped) > 5)})")
        if repeats:
            say(f"left out {counted(repeats, 'repeat')}")

    def progress(self, items: Iterator[T], total: int) -> Iterator[T]:
        with closing(Bar()) as bar:
            bar.show("", 0, total)
            for done, item in enumerate(items, 1):
                yield item
                bar.show("", done, total)
        say(f"went through {counted(total, 'item')} in {bar.seconds:.1f} s, {bar.rate}")

    def sum_up(self) -> int:
        """Returns the exit status."""
        if self._cuts:
            say(f"{counted(self._cuts, 'text')} outran the model's context, and only the start was read")
        if self.unreadable:
            say(f"{counted(self.unreadable, 'input')} could not be read")
        return SOME_UNREADABLE if self.unreadable else 0
