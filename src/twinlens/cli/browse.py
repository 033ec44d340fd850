"""`twinlens browse`: a page to search a folder of photos in."""

import argparse
import signal
import tempfile
import threading
import webbrowser
from contextlib import ExitStack, closing
from pathlib import Path

from twinlens.cli.connect import add_server_flags
from twinlens.cli.folder import open_library
from twinlens.cli.terminal import Bar, PrintedReport, counted, say
from twinlens.gateway.browse import Browsing, serving
from twinlens.wire.errors import Code, ServiceError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="What is new or changed in it is indexed meanwhile.")
    parser.add_argument("--port", type=int, default=0, help="On 127.0.0.1. [any free one]")
    parser.add_argument("--no-open", action="store_true", help="Only print the page's address.")
    add_server_flags(parser)


def run(parsed: argparse.Namespace) -> int:
    def progress(action: str, done: int, total: int) -> None:
        browsing.progress = action, done, total
        bar.show(action, done, total)

    def cannot_read(name: str, cause: object) -> None:
        browsing.unreadable += 1
        report.cannot_read(name, cause)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as held:
        library, report = held.enter_context(open_library(parsed)), PrintedReport()
        browsing = held.enter_context(closing(Browsing(library, Path(parsed.folder))))
        address = held.enter_context(serving(browsing, parsed.port))
        print(address, flush=True)
        if not parsed.no_open:
            _open_in_browser(address, Path(held.enter_context(tempfile.TemporaryDirectory())))
        with closing(Bar()) as bar:
            library.update(progress, cannot_read)
        if not library:
            raise ServiceError(Code.INVALID, f"found no photo that can be read in {parsed.folder}")
        browsing.progress = None
        say(f"{counted(len(library), 'photo')} indexed. Ctrl-C stops the page.")
        threading.Event().wait()
    return 0


def _open_in_browser(address: str, private_folder: Path) -> None:
    """Through a file, since other users can see a browser's arguments, and the address holds a secret."""
    (link := private_folder / "twinlens.html").write_text(
        f'<meta http-equiv="refresh" content="0;{address}">'
    )
    # With some browsers the call returns only when they are closed.
    threading.Thread(target=webbrowser.open, args=[link.as_uri()], daemon=True).start()
