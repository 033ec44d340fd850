"""The manifests follow the Flow, and the images' pins follow pyproject.toml."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from twinlens.pipeline.settings import ServerSettings

ROOT = Path(__file__).parents[2]


def generate(*arguments, **variables):
    command = [sys.executable, ROOT / "k8s/generate.py", *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def contents(folder):
    return {path.relative_to(folder): path.read_text() for path in folder.rglob("*") if path.is_file()}


def objects(folder, kind):
    found = (each for text in contents(folder).values() for each in yaml.safe_load_all(text))
    return {each["metadata"]["name"]: each["spec"] for each in found if each.get("kind") == kind}


@pytest.fixture
def flow():
    return yaml.safe_load((ROOT / "flows/default.yml").read_text())


def test_the_base_is_what_the_default_flow_generates_in_any_shell(tmp_path):
    assert generate("--out", tmp_path, TWINLENS_DRAIN_TIMEOUT="1", TWINLENS_API_KEY="key").stderr == ""
    assert contents(tmp_path) == contents(ROOT / "k8s/base"), "run python k8s/generate.py"


def test_a_users_flow_sets_the_stages_pools_replicas_and_grace(tmp_path, flow):
    flow["with"] = {"backend": ["openvino:CPU", "onnxruntime:cpu", "openvino:CPU"], "drain_timeout": 100}
    mine = {"name": "My_Filter", "uses": "Filter", "py_modules": "filters.py", "replicas": 7}
    flow["executors"].insert(3, mine)
    (tmp_path / "filters.py").write_text("# the code")
    (tmp_path / "mine.yml").write_text(yaml.safe_dump(flow))
    out = tmp_path / "base"
    assert generate(tmp_path / "mine.yml", "--out", out).stderr == ""

    least = {name: spec["minReplicas"] for name, spec in objects(out, "HorizontalPodAutoscaler").items()}
    assert (least["twinlens-encode-openvino-cpu"], least["twinlens-encode-onnxruntime-cpu"]) == (2, 1)
    services, deployments = objects(out, "Service"), objects(out, "Deployment")
    assert deployments.keys() - least.keys() == {"twinlens-my-filter"}
    assert deployments["twinlens-my-filter"]["replicas"] == 7
    pools = [spec["template"] for name, spec in deployments.items() if "encode" in name]
    for pod in pools:
        assert services["twinlens-encode"]["selector"].items() <= pod["metadata"]["labels"].items()
        assert pod["spec"]["terminationGracePeriodSeconds"] > 100
    backends = [each["value"] for pod in pools for each in pod["spec"]["containers"][0]["env"][3:4]]
    assert backends == ["openvino:CPU", "onnxruntime:cpu"]
    (port,) = services["twinlens-my-filter"]["ports"]
    assert ServerSettings().stage_address.format(stage="my-filter") == f"twinlens-my-filter:{port['port']}"
    assert yaml.safe_load((out / "flow/flow.yml").read_text()) == flow
    assert (out / "flow/filters.py").read_text().endswith("# the code")
    (flow_map,) = yaml.safe_load((out / "kustomization.yaml").read_text())["configMapGenerator"]
    assert flow_map["files"] == ["flow/flow.yml", "flow/filters.py"]

    (out / "notes.yaml").write_text("mine")
    generate("--out", out)
    assert contents(out) == contents(ROOT / "k8s/base") | {Path("notes.yaml"): "mine"}


def test_each_model_gets_its_own_preprocess_and_encode_pods_and_an_external_stage_none(tmp_path, flow):
    flow["with"]["model"] = ["org/a", "org/b"]
    encode = {"uses": "twinlens.executors.Encode"}
    flow["executors"][3:3] = [
        encode | {"name": "big", "uses_with": {"model": "org/b", "backend": "openvino:CPU,onnxruntime:cpu"}},
        encode | {"name": "far", "external": True, "host": "gpu.example", "port": 51000},
    ]
    (tmp_path / "mine.yml").write_text(yaml.safe_dump(flow))
    assert generate(tmp_path / "mine.yml", "--out", tmp_path / "base").stderr == ""
    deployments = objects(tmp_path / "base", "Deployment")
    stages = {
        name: spec["template"]["spec"]["containers"][0]["env"][0]["value"]
        for name, spec in deployments.items()
    }
    assert stages == {
        **{f"twinlens-{name}": name for name in ("gateway", "split", "preprocess", "encode", "rank")},
        "twinlens-preprocess-2": "preprocess_2",
        "twinlens-big-openvino-cpu": "big",
        "twinlens-big-onnxruntime-cpu": "big",
    }
    assert {"twinlens-preprocess-2", "twinlens-big"} <= objects(tmp_path / "base", "Service").keys()
    del deployments["twinlens-gateway"]
    assert all(spec["minReadySeconds"] > 30 for spec in deployments.values())


def test_a_key_in_the_flow_is_kept_out_of_the_config_map(tmp_path, flow):
    flow["with"]["api_key"] = "hunter2"
    (tmp_path / "mine.yml").write_text(yaml.safe_dump(flow))
    result = generate(tmp_path / "mine.yml", "--out", tmp_path / "base")
    assert result.returncode == 1 and "take api_key out of the Flow" in result.stderr
    assert not (tmp_path / "base").exists()


def test_the_search_overlay_is_what_its_flow_generates_and_only_the_index_gets_the_url(tmp_path):
    assert generate(ROOT / "flows/search.yml", "--on=../../base", "--out", tmp_path).stderr == ""
    assert contents(tmp_path) == contents(ROOT / "k8s/overlays/search"), "see docs/kubernetes.md"
    [(name, spec)] = objects(tmp_path, "Deployment").items()
    url = {"name": "TWINLENS_INDEX", "valueFrom": {"secretKeyRef": {"name": "twinlens", "key": "index"}}}
    assert name == "twinlens-index" and url in spec["template"]["spec"]["containers"][0]["env"]


@pytest.mark.parametrize(
    ("place", "key"), [("with", "index"), ("uses_with", "index"), ("env", "TWINLENS_INDEX")]
)
def test_a_databases_url_in_the_flow_is_kept_out_of_the_config_map(tmp_path, place, key):
    flow = yaml.safe_load((ROOT / "flows/search.yml").read_text())
    (flow if place == "with" else flow["executors"][-1])[place] = {key: "postgresql://me:hunter2@db/photos"}
    (tmp_path / "mine.yml").write_text(yaml.safe_dump(flow))
    assert "take index out of the Flow" in generate(tmp_path / "mine.yml", "--out", tmp_path / "base").stderr
    assert not (tmp_path / "base").exists()


def test_a_users_file_is_not_overwritten(tmp_path):
    (tmp_path / "kustomization.yaml").write_text("mine")
    assert "is not a generated file" in generate("--out", tmp_path).stderr
    assert contents(tmp_path) == {Path("kustomization.yaml"): "mine"}
