"""A Flow's YAML to data: every key takes effect or is refused."""

import pytest

from tests.fixtures.servers import write_flow
from twinlens import ServiceError
from twinlens.backends import AUTOMATIC, parse_backend
from twinlens.pipeline.endpoints import resolve_model
from twinlens.pipeline.flow_file import FLOWS, ROLES
from twinlens.pipeline.settings import DEFAULT_MODEL
from twinlens.pipeline.topology import load_topology

ENCODE = "twinlens.executors.Encode"


@pytest.fixture
def topology(tmp_path):
    return lambda flags=None, **changes: load_topology(str(write_flow(tmp_path, **changes)), flags or {})


def stages(topology, model):
    return [[each.name for each in stage] for stage in topology.stages_of(model)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"settings": {"precison": "int8"}}, "unknown setting 'precison': did you mean 'precision'"),
        ({"settings": {"api_key": "${{ ENV.NO_SUCH_VARIABLE }}"}}, "NO_SUCH_VARIABLE }} is not set"),
        ({"settings": {"api_key": "$NO_SUCH_VARIABLE"}}, "is not set"),
        ({"settings": {"api_key": "${{ CONTEXT.key }}"}}, "is not ENV.NAME"),
        ({"settings": {"api_key": "${{ this.api_key }}"}}, "refers to itself"),
        ({"encode": {"replica": 2}}, "did you mean 'replicas'"),
        ({"encode": {"when": {}}}, "unknown key in executor 3 'when'"),
        ({"encode": {"replicas": 0}}, "executor 3, replicas"),
        ({"encode": {"uses_with": {"modle": "x"}}}, "did you mean 'model'"),
        ({"encode": {"uses_with": {"port": 1}}}, "unknown setting of executor encode 'port'"),
        ({"encode": {"uses": {"jtype": "Encode", "wiht": {}}}}, "did you mean 'with'"),
        ({"encode": {"env": {"TWINLENS_MODLE": "x"}}}, "did you mean 'TWINLENS_MODEL'"),
        ({"encode": {"uses_requests": {"/a": "b"}}}, "takes no uses_requests"),
        ({"encode": {"host": "far"}}, "external, host and port go together"),
        ({"encode": {"external": True, "host": "far", "port": 1, "replicas": 2}}, "takes no replicas"),
        ({"split": {"uses_with": {"backend": "cpu"}}}, "backend would have no effect on executor split"),
        (
            {"encode": {"uses_with": {"model": "a"}}, "settings": {"model": "b"}},
            "is for a, which the model setting",
        ),
        (
            {"encode": {"uses_with": {"model": "a"}}, "preprocess": {"uses_with": {"model": "b"}}},
            "no preprocess",
        ),
        (
            {"encode": {"uses_with": {"resize": "crop"}}, "preprocess": {"uses_with": {"resize": "squash"}}},
            "disagree",
        ),
        ({"encode": {"uses": {"jtype": "Encode", "with": "cpu"}}}, "keys under `with`"),
        ({"encode": {"uses": {"with": {}}}}, "needs a `jtype`"),
        ({"settings": {"stall_timeout": float("inf")}}, "stall_timeout"),
        ({"encode": {"workspace": "here"}}, "workspace would have no effect"),
        ({"flags": {"stage": "encode", "backend": "torch:cuda:0,torch:cuda:1"}}, "takes one back end"),
        ({"rank": {"name": "ranker", "uses": "Mine"}}, "in that order"),
        ({"extra": [(4, {"name": "hub", "uses": "jinahub://Thing"})]}, "must be a local"),
    ],
)
def test_mistakes_in_the_yaml(topology, changes, message):
    with pytest.raises(ServiceError, match=message):
        topology(**changes)


def test_a_key_that_is_given_twice_is_refused(tmp_path):
    (tmp_path / "flow.yml").write_text("jtype: Flow\nwith: {api_key: a}\nwith: {port: 1}\n")
    with pytest.raises(ServiceError, match="'with' is given twice"):
        load_topology(str(tmp_path / "flow.yml"), {})


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        *(
            (form, "s3$cret")
            for form in ("${{ ENV.KEY }}", "${{ENV.KEY}}", "${{ env.KEY }}", "$KEY", "${KEY}")
        ),
        ("a-${{ ENV.KEY }}-b", "a-s3$cret-b"),
        ("${{root.executors[1].name}}", "preprocess"),
        ("${{this.backend}}", "auto"),
        ("pa$word", "pa$word"),
    ],
)
def test_templates(topology, monkeypatch, written, meant):
    monkeypatch.setenv("KEY", "s3$cret")
    assert topology(settings={"api_key": written}).server.key == meant


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("way", ["uses_with", "uses", "env", "file"])
def test_a_model_given_to_any_of_our_executors_is_the_one_served(topology, tmp_path, role, way):
    uses = {"jtype": role.title(), "with": {"model": "org/x", "resize": "crop", "max_pixels": 9}}
    (tmp_path / "mine.yml").write_text(str(uses))
    changes = {
        "uses_with": {"uses_with": uses["with"]},
        "uses": {"uses": uses},
        "env": {"env": {f"TWINLENS_{key.upper()}": value for key, value in uses["with"].items()}},
        "file": {"uses": "mine.yml"},
    }
    found = topology(**{role: changes[way]})
    assert (list(found.models), found.limits.max_pixels) == (["org/x"], 9)
    assert {(each.settings.model, each.settings.resize) for each in found.deployments} == {("org/x", "crop")}


@pytest.mark.parametrize("key", ["0123", "1.10", "1_000"])
def test_a_key_that_looks_like_a_number_stays_as_written(tmp_path, key):
    (tmp_path / "flow.yml").write_text(f"jtype: Flow\nwith: {{api_key: {key}}}")
    assert load_topology(str(tmp_path / "flow.yml"), {}).server.key == key


@pytest.mark.parametrize(
    "config",
    [
        "jtype: Index\npy_modules: [mine.py]\ndescription: mine",
        "jtype: Rank\nmetas: {py_modules: mine.py}",
        "!Index\npy_modules: [mine.py]\nwith:\n  debug: ${{ ENV.OWN_DEBUG }}",
    ],
)
def test_a_users_executor_is_not_taken_for_ours_of_the_same_name(topology, tmp_path, config):
    (tmp_path / "config.yml").write_text(config)
    mine = {"name": "index", "uses": "config.yml", "env": {"OWN_DEBUG": True}}
    found = topology(extra=[(4, mine), (5, {"name": "ours", "uses": "Index"})])
    assert [each.role for each in found.deployments[4:]] == [None, "index"]
    assert stages(found, DEFAULT_MODEL)[4:] == [["index"], ["ours"]]


def test_an_encode_executors_settings_leave_other_models_alone(topology):
    big = {"name": "big", "uses": ENCODE, "uses_with": {"model": "org/b"}}
    found = topology(extra=[(3, big)], encode={"uses_with": {"resize": "crop"}})
    assert [each.resize for each in found.models.values()] == ["crop", None]


def test_external_hosts_may_be_separated_by_commas_as_in_jina(topology):
    found = topology(encode={"external": True, "host": "a, b", "port": 1})
    assert found.deployments[2].entry.addresses == [("a", 1), ("b", 1)]


def test_flags_beat_variables_and_variables_beat_the_yaml(tmp_path, monkeypatch):
    flow = write_flow(tmp_path, settings={"port": 1, "http_port": 1, "max_items": 1})
    flow.write_bytes(b"\xef\xbb\xbf" + flow.read_bytes().replace(b"\n", b"\r\n"))
    monkeypatch.setenv("TWINLENS_PORT", "2")
    monkeypatch.setenv("TWINLENS_HTTP_PORT", "2")
    found = load_topology(str(flow), {"port": "3"})
    assert (found.server.port, found.server.http_port, found.limits.max_items) == (3, 2, 1)


def test_each_model_has_its_own_preprocess_and_encode(topology, tmp_path):
    found = topology({"model": "org/a, org/b"})
    assert stages(found, "org/a") == [["split"], ["preprocess"], ["encode"], ["rank"]]
    assert stages(found, "org/b") == [["split"], ["preprocess_2"], ["encode_2"], ["rank"]]
    (tmp_path / "a,b").mkdir()
    assert list(topology({"model": str(tmp_path / "a,b")}).models) == [str(tmp_path / "a,b")]


def test_each_models_encode_replicas_pin_their_own_back_ends(topology):
    big = {
        "name": "big",
        "uses": ENCODE,
        "uses_with": {"model": "org/b", "backend": ["torch:cuda:0", "torch:cuda:1"]},
    }
    found = topology(extra=[(3, big)], encode={"uses_with": {"backend": "openvino:CPU"}})
    assert list(found.models) == [DEFAULT_MODEL, "org/b"]
    encoders = [each for each in found.deployments if each.role == "encode"]
    assert [(replica.model, *replica.backend) for each in encoders for replica in each.replicas()] == [
        (DEFAULT_MODEL, "openvino:CPU"),
        ("org/b", "torch:cuda:0"),
        ("org/b", "torch:cuda:1"),
    ]


def test_threads_are_divided_among_the_replicas_that_use_the_processor(topology):
    backends = "openvino:CPU,onnxruntime:cuda:0,onnxruntime:cpu"
    _, preprocess, encode, _ = topology(
        {"threads": 9, "backend": backends}, preprocess={"replicas": 4}
    ).deployments
    assert [each.threads for each in preprocess.replicas()] == [3, 2, 2, 2]
    assert [each.backend for each in encode.replicas()] == [(name,) for name in backends.split(",")]
    assert [each.threads for each in encode.replicas()][::2] == [5, 4]


@pytest.mark.parametrize("path", sorted(FLOWS.glob("*.yml")), ids=lambda path: path.stem)
def test_shipped_flows_load_by_name(path):
    roles = tuple(each.role for each in load_topology(path.stem, {}).deployments)
    assert roles == ((*ROLES, "index") if path.stem == "search" else ROLES)


def test_the_cpu_flow_never_picks_a_gpu():
    (backend,) = load_topology("cpu", {}).models[DEFAULT_MODEL].backend
    assert all(parse_backend(spec).shares_processor for spec in AUTOMATIC[backend])


def test_a_name_that_two_models_share_picks_neither():
    served = ["a/model", "b/model", "c/other"]
    assert [resolve_model(name, served) for name in (None, "B/Model", "other")] == served
    with pytest.raises(ServiceError, match="not 'model'"):
        resolve_model("model", served)
