"""What the commands tell people. All of it goes to standard error."""

import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from twinlens.collection.sources import Sources

# The exit status when some inputs could not be read, and the rest were done.
SOME_UNREADABLE = 3

_LINE_SECONDS = 10
_MOST_CUTS_LISTED = 10
# Controls, line breaks, changes of direction, and the bytes of names that are not UTF-8.
_ACTIVE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: object) -> str:
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def say(message: str) -> None:
    print(inert(message), file=sys.stderr, flush=True)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def say_left_out(sources: "Sources") -> None:
    if skipped := sources.skipped.total():
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in sources.skipped.most_common(5))
        say(f"skipped {counted(skipped, 'other file')} ({kinds}{', …' * (len(sources.skipped) > 5)})")
    if sources.repeats:
        say(f"left out {counted(sources.repeats, 'repeat')}")


class PrintedProblems:
    """Prints each bad input as it turns up, and their number at the end."""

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

    def sum_up(self) -> int:
        """Returns the exit status."""
        if self._cuts:
            say(f"{counted(self._cuts, 'text')} outran the model's context, and only the start was read")
        if self.unreadable:
            say(f"{counted(self.unreadable, 'input')} could not be read")
        return SOME_UNREADABLE if self.unreadable else 0


class Pace:
    def __init__(self) -> None:
        self.done = 0
        self._started = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def rate(self) -> str:
        return f"{self.done / self.seconds:,.1f}/s"


@contextmanager
def progress(total: int) -> Iterator[Callable[[], None]]:
    """Yields what to call for each item. A terminal gets a bar, and a log a line now and then."""
    if not total:
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    pace, next_line = Pace(), float(_LINE_SECONDS)
    console = Console(stderr=True, soft_wrap=True)
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.fields[pace].rate}"), TimeRemainingColumn()
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=2)
    task = bar.add_task("", total=total, pace=pace)

    def advance() -> None:
        nonlocal next_line
        pace.done += 1
        if console.is_interactive:
            bar.advance(task)
        elif pace.seconds >= next_line:
            next_line = pace.seconds + _LINE_SECONDS
            say(f"{pace.done:,} of {total:,}, {pace.rate}")

    with bar if console.is_interactive else nullcontext():
        yield advance
    say(f"went through {counted(total, 'item')} in {pace.seconds:.1f} s, {pace.rate}")
