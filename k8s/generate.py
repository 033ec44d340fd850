"""Writes the kustomize base for a Flow: a Deployment for its gateway and for each of its stages."""

import argparse
import math
import os
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from twinlens.pipeline.flow_file import FLOWS, GATEWAY
from twinlens.pipeline.settings import FIELDS, ServerSettings, variable
from twinlens.pipeline.topology import Deployment, load_topology
from twinlens.wire.errors import Code, ServiceError

Manifest = dict[str, Any]

HEADER = "# Written by k8s/generate.py. Change the Flow or an overlay, not this file.\n"
NAME = "twinlens"
GRPC_PORT, HTTP_PORT = 51000, 51001
# A stopping gateway goes on accepting for this long, until every node has taken it out of the Service.
UNROUTING_SECONDS = 5
# CoreDNS keeps an answer for 30 s. A rollout that went faster could end every pod that a gateway knows of.
DNS_CACHE_SECONDS = 35


class Size(NamedTuple):
    cpu: str
    # A pod starts as many threads as this allows.
    cpu_limit: str
    memory: str
    memory_limit: str
    # None for a stage that is not autoscaled.
    most_replicas: int | None


# For the default model and limits. docs/kubernetes.md has the measurements.
SIZES = {
    GATEWAY: Size("250m", "1", "256Mi", "4Gi", 4),
    "split": Size("250m", "1", "256Mi", "2Gi", 4),
    "preprocess": Size("500m", "1", "512Mi", "3Gi", 16),
    "encode": Size("2", "2", "2Gi", "4Gi", 8),
    "rank": Size("250m", "1", "256Mi", "2Gi", 4),
    "index": Size("250m", "1", "256Mi", "2Gi", 4),
}
# A user's executor may hold state, such as an index of its own, that more replicas would split.
USERS_STAGE_SIZE = Size("250m", "1", "256Mi", "2Gi", None)
BUILD_RESOURCES = {"requests": {"cpu": "250m", "memory": "128Mi"}, "limits": {"cpu": "2", "memory": "6Gi"}}


def render(flow: Path, base: str | None = None) -> dict[str, str]:
    """A base's files, by relative path. Given the path to the default Flow's base, an overlay on it."""
    topology = load_topology(str(flow), {})
    _check(settings := topology.server)
    if any(each.settings.index for each in topology.deployments):
        raise ServiceError(Code.SETUP, "take index out of the Flow: its URL comes from a Secret")

    files = {
        "shared.yaml": [
            _namespace(),
            _model_claim(len(topology.models)),
            *_network_policies(topology.deployments),
        ],
        "gateway.yaml": [*_service_and_budget(GATEWAY), *_workload(settings, GATEWAY, GATEWAY, replicas=2)],
    }
    ours = [each for each in topology.deployments if not each.entry.external]
    first_encode = next((each for each in ours if each.role == "encode"), None)
    for each in ours:
        # Its pods have a folder of their own, so that an overlay can include them again for another device.
        pods = [] if each is first_encode else _pools(settings, each)
        files[f"stage-{_dns_label(each.name)}.yaml"] = [*_service_and_budget(each.name), *pods]
    sources = {f"flow/{name}": path for name, path in _flow_files(flow).items()}
    flow_map = {"name": f"{NAME}-flow", "files": list(sources)}
    files["kustomization.yaml"] = [_kustomization([*files, "encode"]) | {"configMapGenerator": [flow_map]}]
    files["encode/pools.yaml"] = _pools(settings, first_encode) if first_encode else []
    files["encode/kustomization.yaml"] = [_kustomization(["pools.yaml"])]
    if base:
        usual = render(FLOWS / "default.yml")
        files = {path: manifests for path, manifests in files.items() if path not in usual}
        replaced = flow_map | {"namespace": NAME, "behavior": "replace"}
        files["kustomization.yaml"] = [_kustomization([base, *files]) | {"configMapGenerator": [replaced]}]

    texts = {
        path: yaml.dump_all(manifests, Dumper=_Dumper, sort_keys=False) for path, manifests in files.items()
    }
    texts |= {path: source.read_text(encoding="utf-8-sig") for path, source in sources.items()}
    return {path: HEADER + text for path, text in texts.items()}


def _check(settings: ServerSettings) -> None:
    for name, advice in {
        "api_key": "the Flow goes into a ConfigMap, and the key comes from a Secret",
        "tls_cert": "the kubelet's gRPC probes cannot use TLS, so end it at an ingress",
        "stage": "each Deployment sets its own",
        "stage_address": "the gateway finds the generated Services by the default",
    }.items():
        if getattr(settings, name) != FIELDS[name].default:
            raise ServiceError(Code.SETUP, f"take {name} out of the Flow: {advice}")


def _flow_files(flow: Path) -> dict[str, Path]:
    """The Flow, and the files beside it that it names."""
    files = {}
    for entry in yaml.safe_load(flow.read_bytes()).get("executors", []):
        modules = entry.get("py_modules", [])
        for name in (entry.get("uses"), *([modules] if isinstance(modules, str) else modules)):
            if isinstance(name, str) and (path := flow.parent / name).is_file():
                if path.parent != flow.parent:
                    raise ServiceError(Code.SETUP, f"a ConfigMap has no folders: put {name} beside the Flow")
                files[path.name] = path
    return {"flow.yml": flow} | files


def _pools(settings: ServerSettings, deployment: Deployment) -> list[Manifest]:
    """A Kubernetes Deployment for each of an encode stage's back ends, and one for any other stage."""
    name, role = deployment.name, deployment.role or ""
    replicas = Counter(each.backend[0] if role == "encode" else None for each in deployment.replicas())
    return [
        manifest
        for backend, count in replicas.items()
        for manifest in _workload(settings, name, role, count, backend if len(replicas) > 1 else None)
    ]


def _service_and_budget(stage: str) -> list[Manifest]:
    """What a stage has one of, however many Deployments run it."""
    spec: Manifest
    labels, ports = _labels(stage), [{"name": "grpc", "port": GRPC_PORT, "appProtocol": "kubernetes.io/h2c"}]
    if stage == GATEWAY:
        name, spec = NAME, {"ports": [*ports, {"name": "http", "port": HTTP_PORT}]}
    else:
        # The gateway asks each pod itself whether it is ready, so DNS caches can catch up while the pod starts.
        name, spec = _name(stage), {"clusterIP": "None", "publishNotReadyAddresses": True, "ports": ports}
    budget = {
        "selector": {"matchLabels": labels},
        "maxUnavailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return [
        _object("v1", "Service", name, labels, {"selector": labels, **spec}),
        _object("policy/v1", "PodDisruptionBudget", _name(stage), labels, budget),
    ]


def _workload(
    settings: ServerSettings, stage: str, role: str, replicas: int, backend: str | None = None
) -> list[Manifest]:
    size, name, labels = SIZES.get(role, USERS_STAGE_SIZE), _name(stage), _labels(stage)
    variables = {"stage": stage, "port": GRPC_PORT, "http_port": HTTP_PORT}
    if role == "encode":
        labels[f"{NAME}/pool"] = _dns_label(backend or "main")
    if backend:
        name, variables["backend"] = f"{name}-{_dns_label(backend)}", backend
    environment: list[Manifest] = [
        {"name": variable(key), "value": str(value)} for key, value in variables.items()
    ]
    if role == "index":
        environment.append(_from_secret("index"))

    deployment = {
        "selector": {"matchLabels": labels},
        "strategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}},
        **({} if stage == GATEWAY else {"minReadySeconds": DNS_CACHE_SECONDS}),
        "template": {
            "metadata": {"labels": labels},
            "spec": _pod(stage, size, environment, settings.drain_timeout),
        },
    }
    if size.most_replicas is None:
        return [_object("apps/v1", "Deployment", name, labels, {"replicas": replicas, **deployment})]

    # Only the autoscaler holds the count, or applying the manifests again would undo its work.
    busy = {"name": "cpu", "target": {"type": "Utilization", "averageUtilization": 70}}
    autoscaler = {
        "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": name},
        "minReplicas": replicas,
        "maxReplicas": max(replicas, size.most_replicas),
        "metrics": [{"type": "Resource", "resource": busy}],
    }
    return [
        _object("apps/v1", "Deployment", name, labels, deployment),
        _object("autoscaling/v2", "HorizontalPodAutoscaler", name, labels, autoscaler),
    ]


def _pod(stage: str, size: Size, environment: list[Manifest], drain_timeout: float) -> Manifest:
    server = _container("serve", [*environment, _from_secret("api_key")], writes_model=False) | {
        "ports": [{"name": "grpc", "containerPort": GRPC_PORT}, {"name": "http", "containerPort": HTTP_PORT}],
        "resources": {
            "requests": {"cpu": size.cpu, "memory": size.memory},
            "limits": {"cpu": size.cpu_limit, "memory": size.memory_limit},
        },
        "startupProbe": _probe("", period=1, failures=900),
        # A gateway that has once reached every stage stays in the Service: it holds requests while one restarts.
        "readinessProbe": _probe("liveness" if stage == GATEWAY else "", period=5, failures=3),
        # Patient, because the pod's own supervisor is the first to restart a dead or frozen process.
        "livenessProbe": _probe("liveness", period=10, failures=12),
    }
    if stage == GATEWAY:
        server["lifecycle"] = {"preStop": {"sleep": {"seconds": UNROUTING_SECONDS}}}
    spread = {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": _labels(stage)},
    }
    return {
        "automountServiceAccountToken": False,
        # They would set TWINLENS_PORT to a URL.
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": math.ceil(drain_timeout) + 2 * UNROUTING_SECONDS,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": 65532,
            "runAsGroup": 65532,
            "fsGroup": 65532,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "topologySpreadConstraints": [spread],
        # The first pod builds the model while the others wait. No container that takes requests can change it.
        "initContainers": [
            _container("build", environment, writes_model=True) | {"resources": BUILD_RESOURCES}
        ],
        "containers": [server],
        "volumes": [
            {"name": "model", "persistentVolumeClaim": {"claimName": f"{NAME}-model"}},
            {"name": "flow", "configMap": {"name": f"{NAME}-flow"}},
            {"name": "tmp", "emptyDir": {}},
        ],
    }


def _from_secret(setting: str) -> Manifest:
    return {
        "name": variable(setting),
        "valueFrom": {"secretKeyRef": {"name": NAME, "key": _dns_label(setting)}},
    }


def _container(command: str, environment: list[Manifest], *, writes_model: bool) -> Manifest:
    return {
        "name": command,
        "image": NAME,
        "imagePullPolicy": "IfNotPresent",
        "args": [command, "/etc/twinlens/flow.yml"],
        "env": environment,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "volumeMounts": [
            {"name": "model", "mountPath": "/cache", "readOnly": not writes_model},
            {"name": "flow", "mountPath": "/etc/twinlens", "readOnly": True},
            {"name": "tmp", "mountPath": "/tmp"},
        ],
    }


def _probe(service: str, *, period: int, failures: int) -> Manifest:
    return {
        "grpc": {"port": GRPC_PORT, "service": service},
        "periodSeconds": period,
        "timeoutSeconds": 3,
        "failureThreshold": failures,
    }


def _namespace() -> Manifest:
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAME, "labels": labels}}


def _model_claim(models: int) -> Manifest:
    spec = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": f"{10 * models}Gi"}}}
    return _object("v1", "PersistentVolumeClaim", f"{NAME}-model", _labels(), spec)


def _network_policies(stages: list[Deployment]) -> list[Manifest]:
    gateway = {"podSelector": {"matchLabels": _labels(GATEWAY)}}
    monitoring = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}
    grpc, http = {"port": GRPC_PORT}, {"port": HTTP_PORT}

    def pods_in(role: str) -> Manifest:
        names = [_dns_label(each.name) for each in stages if each.role == role]
        among = {"key": "app.kubernetes.io/component", "operator": "In", "values": names}
        return {"matchExpressions": [among], "matchLabels": _labels()}

    def policy(
        name: str, labels: dict[str, str], rules: list[Manifest], pods: Manifest | None = None
    ) -> Manifest:
        spec = {"podSelector": pods or {"matchLabels": labels}, "policyTypes": ["Ingress"], "ingress": rules}
        return _object("networking.k8s.io/v1", "NetworkPolicy", name, labels, spec)

    inner = [{"from": [gateway], "ports": [grpc]}, {"from": [monitoring], "ports": [http]}]
    pixels = [{"from": [{"podSelector": pods_in("preprocess")}], "ports": [grpc]}]
    return [
        policy(NAME, _labels(), inner),
        policy(f"{NAME}-pixels", _labels(), pixels, pods_in("encode")),
        policy(_name(GATEWAY), _labels(GATEWAY), [{"ports": [grpc, http]}]),
    ]


def _kustomization(resources: list[str]) -> Manifest:
    return {"namespace": NAME, "resources": resources}


def _object(version: str, kind: str, name: str, labels: dict[str, str], spec: Manifest) -> Manifest:
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": labels}, "spec": spec}


def _labels(stage: str | None = None) -> dict[str, str]:
    component = {"app.kubernetes.io/component": _dns_label(stage)} if stage else {}
    return {"app.kubernetes.io/name": NAME, **component}


def _name(stage: str) -> str:
    return f"{NAME}-{_dns_label(stage)}"


def _dns_label(text: str) -> str:
    return re.sub(r"[^a-z0-9]", "-", text.lower())


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _is_generated(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(HEADER)) == HEADER.encode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flow", nargs="?", type=Path, default=FLOWS / "default.yml", metavar="FLOW.yml")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("base"), help="[k8s/base]")
    parser.add_argument(
        "--on", metavar="BASE", help="Write an overlay on this base, with only the added stages."
    )
    parsed = parser.parse_args()
    # The pods will not have this shell's variables.
    for name in FIELDS:
        os.environ.pop(variable(name), None)
    try:
        files = render(parsed.flow, parsed.on)
    except (ServiceError, OSError) as error:
        sys.exit(f"generate.py: {error}")

    existing = {path for path in parsed.out.rglob("*") if path.is_file()}
    ours = {path for path in existing if _is_generated(path)}
    if foreign := (existing - ours) & {parsed.out / path for path in files}:
        sys.exit(f"generate.py: {min(foreign)} is not a generated file: give --out a folder of its own")
    if parsed.flow.resolve() in map(Path.resolve, ours):
        sys.exit(f"generate.py: {parsed.flow} is a generated copy: give the Flow that it came from")
    for path in ours:
        path.unlink()
    for path, text in files.items():
        (parsed.out / path).parent.mkdir(parents=True, exist_ok=True)
        (parsed.out / path).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
