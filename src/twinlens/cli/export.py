"""`twinlens export`: a checkpoint to a folder that serves without torch."""

import argparse
import shlex
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="A folder, a hub id, a model name, or open_clip's ARCHITECTURE::TAG.")
    parser.add_argument("out", type=Path, help="The folder to make.")
    parser.add_argument(
        "--weights",
        type=Path,
        metavar="FILE",
        help="A checkpoint that open_clip's training wrote. The source then names what it started from.",
    )
    parser.add_argument("--rknn", metavar="SOC[,SOC...]", help="Also compile for these Rockchip NPUs.")
    parser.add_argument(
        "--rknn-python",
        type=Path,
        default=Path(sys.executable),
        metavar="PYTHON",
        help="The Python that has rknn-toolkit2. [this one]",
    )


def run(parsed: argparse.Namespace) -> int:
    from twinlens.inference.export import export

    report = export(
        parsed.source,
        parsed.out,
        weights=parsed.weights,
        rknn_socs=parsed.rknn.split(",") if parsed.rknn else (),
        rknn_python=parsed.rknn_python,
    )
    for tower, cosine in report.cosines.items():
        print(f"{tower} tower: least cosine {cosine:.6f} to the library's own vectors")
    for path, cosine in report.compiled.items():
        print(f"{path}: least cosine {cosine:.6f} on Rockchip's simulator")
    print(f"Serve it with: twinlens serve --model {shlex.quote(str(parsed.out))}")
    return 0
