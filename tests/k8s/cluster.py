"""Deploys an image to a real cluster, in a new namespace, and checks its answers, scaling and restarts."""

import argparse
import json
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.k8s import inside
from twinlens import Client
from twinlens.runtime.local import local_server

K8S = Path(__file__).parents[2] / "k8s"
STAGES = ("gateway", "split", "preprocess", "encode", "rank")
MAIN_POOL, SECOND_POOL = "twinlens-encode", "twinlens-encode-gpu"
TIMEOUT = "--timeout=900s"
# Run in the pod itself, since the NetworkPolicy keeps other pods away from a stage.
READ_METRICS = """import os, urllib.request as http
key = {"Authorization": os.environ["TWINLENS_API_KEY"]}
print(http.urlopen(http.Request("http://127.0.0.1:51001/metrics", headers=key), timeout=30).read().decode())"""


class Failed(Exception):
    pass


class Cluster:
    def __init__(self, kubectl):
        self.namespace = f"twinlens-test-{secrets.token_hex(3)}"
        self._kubectl = [*shlex.split(kubectl), f"--namespace={self.namespace}"]

    def __call__(self, *arguments, stdin=""):
        command = [*self._kubectl, *arguments]
        return subprocess.run(command, input=stdin, stdout=subprocess.PIPE, text=True, check=True).stdout

    def pods(self, stage):
        """Those that are ready and staying."""
        found = self("get", "pods", f"--selector=app.kubernetes.io/component={stage}", "--output=json")
        return [
            pod["metadata"]["name"]
            for pod in json.loads(found)["items"]
            if "deletionTimestamp" not in pod["metadata"]
            and any(each["ready"] for each in pod["status"].get("containerStatuses", ()))
        ]

    def metric(self, pod, name):
        page = self("exec", pod, "--container=serve", "--", "python", "-S", "-c", READ_METRICS)
        samples = (sample for family in text_string_to_metric_families(page) for sample in family.samples)
        return sum(sample.value for sample in samples if sample.name == name)

    def scale(self, deployment, replicas):
        self("scale", f"deployment/{deployment}", f"--replicas={replicas}")

    def settle(self):
        """Wait until every rollout is done, and its old pods have gone."""
        self("rollout", "status", "deployment", TIMEOUT)
        wait_for(
            "the old pods to go", lambda: "deletionTimestamp" not in self("get", "pods", "--output=json")
        )

    def ask(self, job, **arguments):
        return json.loads(self._in_client('python -c "$0" "$1"', job, stdin=json.dumps(arguments)))

    @contextmanager
    def under_load(self, vectors):
        def output():
            return self._in_client("cat /tmp/output")

        # Detached, since a long `kubectl exec` does not always survive.
        start = f'rm -f {inside.STOP}; cat >/tmp/job; python -c "$0" "$1" </tmp/job >/tmp/output 2>/tmp/log &'
        self._in_client(start, "load", stdin=json.dumps({"vectors": vectors}))
        try:
            wait_for("the load to start", output)
            yield
        finally:
            self._in_client(f"touch {inside.STOP}")
        wait_for("the load's report", lambda: output().endswith("}\n"))
        report = json.loads(output().removeprefix("started"))
        print(
            f"  {report['requests']} requests, {len(report['failures'])} failed, {report['wrong']} wrong; "
            f"least cosine {report['least_cosine']:.5f}, longest wait {report['longest_seconds']:.1f} s"
        )
        require(
            not report["failures"] and not report["wrong"], f"requests went wrong: {report['failures'][:5]}"
        )
        require(report["lasted"] and report["requests"], "the load ended early")

    def _in_client(self, script, *arguments, stdin=""):
        """In the shell script, $0 is the source of `inside`."""
        source = Path(inside.__file__).read_text()
        return self("exec", "--stdin", "client", "--", "sh", "-c", script, source, *arguments, stdin=stdin)


def require(condition, problem):
    if not condition:
        raise Failed(problem)


def wait_for(what, condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        require(time.monotonic() < deadline, f"waited {seconds} s for {what}")
        time.sleep(1)


def manifests(cluster, image, node_cache):
    """The mixed overlay, fitted to one small node with no GPU, and a pod for the client."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(K8S, Path(folder, "k8s"))
        overlay = {"namespace": cluster.namespace, "resources": ["k8s/overlays/mixed"]}
        Path(folder, "kustomization.yaml").write_text(yaml.safe_dump(overlay))
        rendered = yaml.safe_load_all(cluster("kustomize", folder))
    # The test does the scaling.
    objects = [each for each in rendered if each["kind"] != "HorizontalPodAutoscaler"]
    deployments = {each["metadata"]["name"]: each["spec"] for each in objects if each["kind"] == "Deployment"}
    deployments[SECOND_POOL]["replicas"] = 0
    for name, deployment in deployments.items():
        pod = deployment["template"]["spec"]
        backend = "onnxruntime:cpu" if name == SECOND_POOL else "openvino:CPU"
        variables = {"TWINLENS_BACKEND": backend, "TWINLENS_TEXT_CACHE": "0"}
        for container in (*pod["initContainers"], *pod["containers"]):
            container["image"] = image
            container["env"] = [each for each in container["env"] if each["name"] not in variables]
            container["env"] += [{"name": key, "value": value} for key, value in variables.items()]
            container["resources"]["requests"]["cpu"] = "100m"
            container["resources"]["limits"].pop("nvidia.com/gpu", None)

    claim = next(each["spec"] for each in objects if each["kind"] == "PersistentVolumeClaim")
    claim["accessModes"] = ["ReadWriteOnce"]
    if node_cache:
        claim |= {"storageClassName": "", "volumeName": cluster.namespace}
        volume = {"capacity": claim["resources"]["requests"], "hostPath": {"path": node_cache}}
        volume["accessModes"] = claim["accessModes"]
        objects.append(core_object("PersistentVolume", cluster.namespace, spec=volume))

    gateway = deployments["twinlens-gateway"]["template"]["spec"]
    client = {key: gateway["containers"][0][key] for key in ("image", "imagePullPolicy", "env")}
    client["securityContext"] = gateway["containers"][0]["securityContext"] | {
        "readOnlyRootFilesystem": False
    }
    client |= {"name": "client", "command": ["sleep", "3600"]}
    pod = {key: gateway[key] for key in ("securityContext", "enableServiceLinks")}
    pod |= {"containers": [client], "terminationGracePeriodSeconds": 0}
    return objects, core_object("Pod", "client", spec=pod)


def core_object(kind, name, **body):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **body}


@contextmanager
def deployed(cluster, image, node_cache):
    objects, client = manifests(cluster, image, node_cache)
    objects.append(core_object("Secret", "twinlens", stringData={"api-key": secrets.token_hex(16)}))
    try:
        cluster("apply", "--filename=-", stdin=yaml.safe_dump_all(objects))
        cluster.settle()
        cluster("apply", "--filename=-", stdin=yaml.safe_dump(client))
        cluster("wait", "--for=condition=Ready", "pod/client", TIMEOUT)
        yield
    except BaseException:
        print(cluster("get", "pods"), cluster("events", "--types=Warning"), file=sys.stderr)
        raise
    finally:
        owned = f"namespace/{cluster.namespace}", f"persistentvolume/{cluster.namespace}"
        cluster("delete", *owned, "--ignore-not-found", "--wait=false")


def check_answers(cluster, local):
    print("1. /encode and /rank through the Service, against a local run in fp32")
    served = cluster.ask("answers")
    least = (np.array(served["vectors"]) * local["vectors"]).sum(axis=1).min()
    gap = np.abs(np.subtract(served["cosines"], local["cosines"])).max()
    print(f"  least cosine {least:.5f} over {len(inside.ITEMS)} items; /rank's cosines within {gap:.4f}")
    require(served["fingerprint"] == local["fingerprint"], "the fingerprints differ")
    require(least >= inside.LEAST_COSINE, "the vectors differ")
    require(served["best"] == local["best"] and gap < 0.01, "the rankings differ")


def print_costs(cluster):
    print("Costs: processor ms for each item or idle second, and MiB resident afterwards")
    pods = [cluster.pods(stage)[0] for stage in STAGES]

    def read(name):
        return np.array([cluster.metric(pod, name) for pod in pods])

    def spent(action):
        before, started = read("process_cpu_seconds_total"), time.monotonic()
        action()
        return 1000 * (read("process_cpu_seconds_total") - before), time.monotonic() - started

    def row(title, values):
        print(f"  {title:<12}", *(f"{value:>11.2f}" for value in values))

    print(f"  {'':<12}", *(f"{stage:>11}" for stage in STAGES))
    idle = np.divide(*spent(lambda: time.sleep(20)))
    row("idle", idle)
    for kind, count in (("text", 256), ("small", 96), ("large", 32)):
        total, seconds = spent(lambda kind=kind, count=count: cluster.ask("send", kind=kind, count=count))
        row(kind, (total - idle * seconds) / count)
    row("resident", read("process_resident_memory_bytes") / 2**20)


def check_two_back_ends(cluster, _):
    print("2. Two back ends share one connection's work")
    cluster.scale(SECOND_POOL, 1)
    cluster.settle()
    (gateway,), pods = cluster.pods("gateway"), cluster.pods("encode")
    wait_for("both encode pods", lambda: cluster.metric(gateway, "twinlens_ready_replicas") == len(STAGES))
    before = [cluster.metric(pod, "twinlens_items_total") for pod in pods]
    cluster.ask("send", kind="small", count=32)
    runtimes = set()
    for pod, earlier in zip(pods, before, strict=True):
        device = cluster("logs", pod, "--container=serve").partition("  device ")[2].splitlines()[0].strip()
        took = cluster.metric(pod, "twinlens_items_total") - earlier
        print(f"  {took:g} of 32 images on {device}")
        require(took > 0, f"{pod} took no work")
        runtimes.add(device.partition(":")[0])
    require(len(runtimes) == 2, "the pods run the same back end")


def check_scaling(cluster, local):
    print("3. Encode scales from 1 to 3 under load")
    cluster.scale(SECOND_POOL, 0)
    cluster.settle()
    with cluster.under_load(local["vectors"]):
        working, started = set(cluster.pods("encode")), time.monotonic()

        def all_have_work():
            for pod in set(cluster.pods("encode")) - working:
                if cluster.metric(pod, "twinlens_items_total"):
                    working.add(pod)
                    print(f"  a new pod has work {time.monotonic() - started:.1f} s after `kubectl scale`")
            return len(working) == 3

        cluster.scale(MAIN_POOL, 3)
        wait_for("the new pods to get work", all_have_work)
        took = time.monotonic() - started
    require(took <= 30, "the new pods took over 30 s")


def check_restarts(cluster, local):
    print("4. Under load, an encode pod is deleted")
    with cluster.under_load(local["vectors"]):
        busiest = max(cluster.pods("encode"), key=lambda pod: cluster.metric(pod, "twinlens_items_total"))
        cluster("delete", "pod", busiest, TIMEOUT)
        cluster.settle()
    print("   and every stage and the gateway restart at once")
    before = {pod for stage in STAGES for pod in cluster.pods(stage)}
    with cluster.under_load(local["vectors"]):
        cluster("rollout", "restart", "deployment")
        cluster.settle()
    after = {pod for stage in STAGES for pod in cluster.pods(stage)}
    require(len(after) == len(before) and not after & before, "not every pod was replaced")
    restarts = cluster("get", "pods", "--output=jsonpath={..restartCount}").split()
    require(set(restarts) == {"0"}, "a container has crashed")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kubectl", required=True, help="such as 'kubectl --context kind-kind'")
    parser.add_argument("--image", required=True, help="the CPU image, by a name that the nodes know")
    parser.add_argument(
        "--node-cache",
        metavar="DIR",
        help="a cache on the node, owned by user 65532. By default, pods download the model to a new volume",
    )
    parser.add_argument("--costs", action="store_true", help="also measure each stage's costs")
    parsed = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)

    with (
        local_server(["--backend=onnxruntime:cpu", "--precision=fp32"]) as server,
        Client(server.grpc) as client,
    ):
        local = inside.answers(client)
    cluster = Cluster(parsed.kubectl)
    checks, failed = (check_answers, check_two_back_ends, check_scaling, check_restarts), 0
    with deployed(cluster, parsed.image, parsed.node_cache):
        if parsed.costs:
            print_costs(cluster)
        for check in checks:
            try:
                check(cluster, local)
            except Failed as problem:
                print(f"  FAILED: {problem}")
                failed += 1
    print(f"{len(checks) - failed} passed, {failed} failed")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
