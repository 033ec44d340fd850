"""What the commands tell people. All of it goes to standard error."""

import re
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from typing import TypeVar

T = TypeVar("T")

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
        """A terminal gets a bar, and a log a line now and then."""
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

        console = Console(stderr=True, soft_wrap=True)
        columns = BarColumn(), MofNCompleteColumn(), "{task.description}", TimeRemainingColumn()
        bar = Progress(*columns, console=console, transient=True, refresh_per_second=2)
        task, started, last_line = bar.add_task("", total=total), time.monotonic(), 0.0
        with bar if console.is_interactive else nullcontext():
            for done, item in enumerate(items, 1):
                yield item
                seconds = time.monotonic() - started
                bar.update(task, advance=1, description=(rate := f"{done / seconds:,.1f}/s"))
                if not console.is_interactive and seconds >= last_line + _LINE_SECONDS:
                    last_line = seconds
                    say(f"{done:,} of {total:,}, {rate}")
        say(f"went through {counted(total, 'item')} in {seconds:.1f} s, {rate}")

    def sum_up(self) -> int:
        """Returns the exit status."""
        if self._cuts:
            say(f"{counted(self._cuts, 'text')} outran the model's context, and only the start was read")
        if self.unreadable:
            say(f"{counted(self.unreadable, 'input')} could not be read")
        return SOME_UNREADABLE if self.unreadable else 0
