"""`twinlens classify`: give each photo its best labels."""

import argparse
import csv
import io
import json
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from twinlens.cli.connect import add_server_flags, connect
from twinlens.cli.printing import positive, print_text
from twinlens.cli.rank_arguments import is_saved_output
from twinlens.cli.terminal import SOME_UNREADABLE, PrintedReport, inert
from twinlens.client.labels import TEMPLATES, THRESHOLD, Labelled, Labels
from twinlens.collection.entries import Entry
from twinlens.collection.lists import read_lines
from twinlens.collection.npz import Origin, Saved
from twinlens.collection.sources import gather
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.requests import ModelInfo

Results = Iterable[tuple[Entry, Labelled]]

# What a spreadsheet would take for a formula, a number or a date.
_NOT_TEXT = re.compile(r"\s*[-=+@]|[\d\W]+(e[-+]?\d+)?$", re.IGNORECASE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, form = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add(
        "photos",
        nargs="+",
        metavar="PHOTOS",
        help="An image, a folder, a .txt list, or an .npz from `embed`.",
    )
    add("--labels", required=True, metavar="FILE", help="A label on each line (- for standard input).")
    add(
        "--templates",
        metavar="FILE",
        help=f"A prompt on each line, with {{}} for the label. {list(TEMPLATES)}",
    )
    add("--top", type=positive, default=1, metavar="N", help="Show each photo's best N labels. [1]")
    add("--threshold", type=float, default=THRESHOLD, help=f"No label fits below this sigmoid. [{THRESHOLD}]")
    form("--json", action="store_true", help="Print JSON in place of a table.")
    form("--csv", action="store_true", help="Print CSV in place of a table.")
    add_server_flags(parser)
    parser.epilog = f"The exit status is {SOME_UNREADABLE} if some photos could not be read."


def run(parsed: argparse.Namespace) -> int:
    if not (names := list(read_lines(parsed.labels))):
        raise ServiceError(Code.INVALID, f"{parsed.labels} has no labels")
    templates = read_lines(parsed.templates) if parsed.templates else TEMPLATES
    labels = Labels(names, templates, parsed.top, parsed.threshold)
    report = PrintedReport()
    saved = [Saved(Path(name)) for name in parsed.photos if is_saved_output(name)]
    with gather(report) as sources:
        for name in parsed.photos:
            if not is_saved_output(name):
                sources.add_path(name)
        report.left_out(sources.skipped, sources.repeats)
        for entry, text in sources if "text" in sources.kinds else ():
            if not entry.path:
                raise ServiceError(Code.INVALID, f"a list of photos has {text[:60]!r}, which is no file")
        if not sources and not any(any(each.column("paths")) for each in saved):
            raise ServiceError(Code.INVALID, "found no photo to label")

        with connect(parsed, sorted({"text", *sources.kinds})) as client:
            info = client.info()
            for each in saved:
                each.origin.require(Origin.of(info), each.path)
            vectors = []
            for prompt in report.progress(client.stream(labels.prompts), len(labels.prompts)):
                if prompt.vector is None:
                    raise ServiceError(Code.INVALID, f"{labels.prompts[prompt.index][:60]!r}: {prompt.error}")
                if prompt.truncated:
                    report.was_cut(labels.prompts[prompt.index])
                vectors.append(prompt.vector)
            labels.average(vectors, info)

            stored = (pair for each in saved for pair in zip(each.entries(), each.vectors(), strict=True))
            photos = chain(stored, sources.encode(client))
            results = ((entry, labels.classify(vector)) for entry, vector in photos if entry.path)
            # On a terminal, `print` puts its line above the progress bar.
            put = print if sys.stdout.isatty() else print_text
            for text in (_json if parsed.json else _csv if parsed.csv else _table)(results, info):
                put(text)
    return report.sum_up()


def _table(results: Results, info: ModelInfo) -> Iterator[str]:
    columns = ["score", "cosine"] + ["sigmoid"] * (info.logit_bias is not None)
    yield "  ".join([*(f"{name:>7}" for name in columns), f"{'label':24}", "name"])
    for entry, (label, matches) in results:
        for match in matches if label else matches[:1]:
            shown = inert(match.candidate) if label else "(no label fits)"
            yield "  ".join(
                [*(f"{getattr(match, name):7.4f}" for name in columns), f"{shown:24}", inert(entry.name)]
            )


def _csv(results: Results, _: ModelInfo) -> Iterator[str]:
    yield "name,label,score,cosine,sigmoid"
    for entry, (label, matches) in results:
        for match in matches if label else matches[:1]:
            texts = map(inert, (entry.name, match.candidate if label else ""))
            # Every text is quoted, since some spreadsheets also part cells at semicolons.
            csv.writer(line := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC, lineterminator="").writerow(
                [
                    *("'" * bool(_NOT_TEXT.match(text)) + text for text in texts),
                    match.score,
                    match.cosine,
                    match.sigmoid,
                ]
            )
            yield line.getvalue()


def _json(results: Results, info: ModelInfo) -> Iterator[str]:
    """A photo on each line, so that nothing waits in memory."""
    yield f'{{"model": {json.dumps(info.model)}, "fingerprint": "{info.fingerprint}", "results": ['
    for at, (entry, (label, matches)) in enumerate(results):
        best = [
            {"label": m.candidate, "score": m.score, "cosine": m.cosine, "sigmoid": m.sigmoid}
            for m in matches
        ]
        yield ("," if at else " ") + json.dumps(
            {"name": entry.name, "path": entry.path, "label": label, "labels": best}
        )
    yield "]}"
