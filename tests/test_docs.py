"""The manual's code runs and prints what the manual says, and its tables and links are true."""

import re
import subprocess
import sys

import pytest

from tests.fixtures.servers import CHECKOUT, environment
from twinlens.pipeline.settings import FIELDS
from twinlens.pipeline.topology import load_topology
from twinlens.runtime.local import local_server

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
# Python followed by its output, with at most a line of prose between them.
EXAMPLE = re.compile(r"```python\n((?:(?!```).)*)```\n\n(?:[^`\n]+\n\n)?```text\n(.*?)```", re.DOTALL)
DECIMAL = re.compile(r"-?\d+\.\d+")
EXAMPLES = [
    pytest.param(code, output, id=f"{page.stem}-{number}")
    for page in PAGES
    if page.name != "frameworks.md"  # .ci/client runs these, where their libraries are installed.
    for number, (code, output) in enumerate(EXAMPLE.findall(page.read_text()))
]


@pytest.fixture(scope="module")
def default_server():
    with local_server(env=environment()) as server:
        yield server


@pytest.mark.real_model
@pytest.mark.parametrize(("code", "output"), EXAMPLES)
def test_example(default_server, code, output):
    code = code.replace("grpc://127.0.0.1:51000", default_server.grpc)
    code = code.replace("http://127.0.0.1:51001", default_server.http)
    variables = environment(TWINLENS_SERVER=default_server.grpc)
    run = subprocess.run(
        [sys.executable, "-c", code], cwd=CHECKOUT, env=variables, capture_output=True, text=True
    )
    assert DECIMAL.sub("#", run.stdout) == DECIMAL.sub("#", output), run.stderr
    # The last digits depend on the precision that this machine has chosen.
    assert [*map(float, DECIMAL.findall(run.stdout))] == pytest.approx(
        [*map(float, DECIMAL.findall(output))], abs=0.03
    )


def blocks(language, page):
    return re.findall(rf"```{language}\n(.*?)```", (CHECKOUT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("flow", blocks("yaml", "flows.md"), ids=lambda flow: str(len(flow)))
def test_the_example_flows_load(tmp_path, monkeypatch, flow):
    monkeypatch.setenv("MY_KEY", "key")
    (tmp_path / "flow.yml").write_text(flow)
    topology = load_topology(str(tmp_path / "flow.yml"), {})
    assert all(len(topology.stages_of(model)) >= 4 for model in topology.models)


def test_the_example_executor(serving, tmp_path):
    executor, program = blocks("python", "flows.md")
    (tmp_path / "memory.py").write_text(executor)
    (tmp_path / "memory.yml").write_text(blocks("yaml", "flows.md")[-1])
    with serving(tmp_path / "memory.yml") as server:
        variables = environment(TWINLENS_SERVER=server.grpc)
        run = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True, text=True)
    printed = "It prints `{}`, and then `{}`.".format(
        *run.stdout.splitlines(),
        run.stderr,
    )
    assert printed in (CHECKOUT / "docs/flows.md").read_text()


def test_every_setting_is_documented():
    table = (CHECKOUT / "docs/settings.md").read_text().replace("`", "")
    rows = re.findall(r"^\| ([a-z_]+) \|.*?\| (.*) \|$", table, re.MULTILINE)
    assert rows == [(name, field.description) for name, field in FIELDS.items()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
