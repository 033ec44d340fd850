"""The code in docs/http.md runs."""

import re
import subprocess

import pytest

from tests.fixtures.servers import CHECKOUT
from twinlens.probes import PHOTOS

BLOCKS = re.findall(r"```(sh|python)\n(.*?)```", (CHECKOUT / "docs/http.md").read_text(), re.DOTALL)


@pytest.mark.parametrize(("language", "code"), BLOCKS, ids=[language for language, _ in BLOCKS])
def test_example(language, code, server, monkeypatch, capfd):
    monkeypatch.chdir(PHOTOS[0].parent)
    code = code.replace("http://127.0.0.1:51001", server.http)
    if language == "python":
        exec(code.replace("google/siglip2-base-patch16-224", server.model), {})
        assert -1 <= float(capfd.readouterr().out.split()[-1]) <= 1
    else:
        output = subprocess.check_output(["sh", "-ec", code], text=True)
        assert output.count(server.fingerprint) == code.count("curl")
