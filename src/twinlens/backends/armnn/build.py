"""Compile the Arm NN shim into this Python environment."""

import argparse
import json
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path

from twinlens.backends.armnn import shim
from twinlens.wire.errors import Code, ServiceError


def find_libraries(prefix: Path) -> Path:
    # Arm's release archive, a build from source, and Debian.
    for folder in (prefix, prefix / "lib", prefix / "lib" / (sysconfig.get_config_var("MULTIARCH") or "")):
        if (folder / "libarmnn.so").exists():
            return folder
    raise ServiceError(
        Code.SETUP,
        f"Arm NN is not under {prefix}: install libarmnn-dev and libarmnntfliteparser-dev, "
        "or give --prefix the folder of Arm's release",
    )


def build(prefix: Path, output: Path, flags: Sequence[str] = ()) -> None:
    """Compile against the Arm NN under `prefix`. A failure leaves `output` as it was."""
    libraries = find_libraries(prefix.resolve())
    # Debian ships devices as plug-ins, and the deserializer inside the serializer's library.
    plugins = next((str(plugin.parent) for plugin in libraries.glob("armnn*/*_backend.so")), "")
    reader = "armnnDeserializer" if (libraries / "libarmnnDeserializer.so").exists() else "armnnSerializer"
    with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
        built = Path(scratch) / output.name
        command = [
            *shlex.split(os.environ.get("CXX", "c++")),
            *("-std=c++17", "-O1", "-shared", "-fPIC", str(shim.SOURCE), "-o", str(built)),
            *flags,
            f"-DPLUGIN_FOLDER={json.dumps(plugins, ensure_ascii=False)}",
            *(f"-I{prefix / 'include'}", f"-L{libraries}"),
            # An RPATH, unlike a RUNPATH, also finds the libraries that Arm NN's own depend on.
            *("-Xlinker", f"-rpath={libraries}", "-Wl,--disable-new-dtags"),
            *("-larmnn", "-larmnnTfLiteParser", f"-l{reader}"),
        ]
        if subprocess.run(command, check=False).returncode:
            raise ServiceError(
                Code.SETUP, "The shim did not compile: it needs C++17 and Arm NN 23.08 or newer"
            )
        built.replace(output)


def main() -> None:
    parser = argparse.ArgumentParser(prog=shim.BUILD_COMMAND, description=__doc__)
    parser.add_argument("--prefix", type=Path, default=Path("/usr"), help="where Arm NN is (default: /usr)")
    prefix = parser.parse_args().prefix
    try:
        build(prefix, shim.library_path())
        print(f"Built {shim.library_path()} for Arm NN {shim.version()}")
    except ServiceError as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"The build needs a C++ compiler and write access to the Python environment: {error}")


if __name__ == "__main__":
    main()
