#!/usr/bin/env python3
"""Pod scheduling throughput against a real kube-apiserver, with the result checked.

    kube.py --system kube-scheduler|muster|both|floor [--scenario plain|rules|all]
            [--nodes 1000] [--pods 5000] [--timeout 600] [--keep]

Needs etcd, kube-apiserver, kube-scheduler, openssl, curl, `unshare` and `ip` on PATH, and MUSTER_BIN
(a release build) for muster. The script moves itself into a network namespace that has only
loopback, so muster must be able to start on such a host. Each run gets a fresh control plane;
all nodes and pending pods exist before the scheduler starts.

Systems
    kube-scheduler  default profile, client limits raised from 50/100 to 10,000, no leader election
    muster          `$MUSTER_BIN agent -config FILE` (see MUSTER_CONFIG); schedulerName is muster
    both            the two above, one after the other
    floor           this script posts ready-made bindings on 32 connections and writes no events:
                    about the most the API server can take on this machine

Scenarios (roomy enough that every legal placement order can finish)
    plain   three pod sizes; nodes large or small, short of CPU or of memory; 72% full by default
    rules   a quarter each: required node affinity; toleration plus node selector; host
            anti-affinity in groups of 10; zone spread (maxSkew 1) in groups of 20

Output is one JSON line per run. The exit status is 1 unless every run has "ok": true.
    pods_per_s         pods / time from launch to the last binding, start-up included
    steady_pods_per_s  the same from the first binding on (flatters a scheduler that plans first)
    cpu_s, peak_rss_mb the scheduler process, read once every pod has its event, so that deferred
                       work counts (for floor: this script's CPU, and no RSS)
    api_cpu_s          kube-apiserver plus etcd over the same period
    events             Event objects written; a scheduler must write at least one per pod
    violations         unbound pods, over-committed nodes and broken rules, from a fresh list

Everything shares the machine's cores. With few cores the API server bounds pods_per_s, so
cpu_s is the sharper comparison. Compare only runs made back to back on an idle machine.
"""

import argparse
import http.client
import json
import math
import os
import re
import shlex
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

Json = dict[str, Any]

KUBE = Path(__file__).resolve().parent.parent / "crates/muster/tests/e2e/kubernetes/control-plane"
PODS = "/api/v1/namespaces/default/pods"
HOST, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
UNIT_MILLICPU, UNIT_MIB = 250, 512  # a pod asks for 1, 2 or 3 such units

EVENTS = "/api/v1/namespaces/default/events"
MUSTER_CONFIG = """data_dir = "{dir}/muster"
server {{
  enabled          = true
  bootstrap_expect = 1
}}
kubernetes "bench" {{
  kubeconfig = "{dir}/kubeconfig"
}}
"""


class Api:
    """The cluster that KUBE started in `dir`; one kept-alive connection per thread."""

    def __init__(self, dir: Path) -> None:
        env = dict(word.split("=", 1) for word in shlex.split((dir / "env").read_text())[1:])
        self.address = env["KUBE_URL"].removeprefix("https://")
        self.tls = ssl.create_default_context(cafile=env["KUBE_CA"])
        self.headers = {"Authorization": "Bearer " + env["KUBE_TOKEN"], "Content-Type": "application/json"}
        self.local = threading.local()

    def connect(self) -> http.client.HTTPSConnection:
        return http.client.HTTPSConnection(self.address, context=self.tls)

    def call(self, path: str, body: Json | None = None, connection: http.client.HTTPSConnection | None = None) -> bytes:
        connection = connection or self.connect()
        connection.request("POST" if body else "GET", path, json.dumps(body).encode() if body else None, self.headers)
        response = connection.getresponse()
        data = response.read()
        if response.status >= 300:
            raise RuntimeError(f"{path}: {response.status} {data[:300]!r}")
        return data

    def items(self, path: str) -> list[Json]:
        return json.loads(self.call(path))["items"]

    def count(self, path: str) -> int:
        page = json.loads(self.call(path + "?limit=1"))
        return len(page["items"]) + page["metadata"].get("remainingItemCount", 0)

    def post_all(self, requests: Iterable[tuple[str, Json]]) -> None:
        def post(request: tuple[str, Json]) -> None:
            if not hasattr(self.local, "connection"):
                self.local.connection = self.connect()
            self.call(*request, self.local.connection)

        with ThreadPoolExecutor(32) as pool:
            list(pool.map(post, requests))

    def watch_bindings(self, seen: dict[str, float], want: int) -> None:
        """Fill `seen` with pod name -> time bound. Metadata only, to disturb the run little."""
        accept = {"Accept": "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"}
        version, resumable = "0", True  # "0" replays the present state, in which nothing is bound yet
        try:
            while len(seen) < want:  # the API server closes a watch that lags
                connection = self.connect()
                connection.request(
                    "GET",
                    f"{PODS}?watch=1&fieldSelector=spec.nodeName!%3D&resourceVersion={version}",
                    headers=self.headers | accept,
                )
                for line in connection.getresponse():
                    event = json.loads(line)
                    if event.get("type", "ERROR") == "ERROR":
                        version, resumable = "0", False  # a replay is unordered, so cannot be resumed
                        time.sleep(0.2)
                        break
                    metadata = event["object"]["metadata"]
                    seen.setdefault(metadata["name"], time.monotonic())
                    if resumable:
                        version = metadata["resourceVersion"]
                    if len(seen) == want:
                        break
                connection.close()
        except (OSError, http.client.HTTPException):
            pass  # the API server is gone; the caller notices that this thread ended


def make_node(i: int, scenario: str, pods_per_node: float) -> Json:
    # Two spare units per node cover fragmentation. In `rules`, one zone must be able to hold
    # every pod that is free to go there, and its own share of the spread pods.
    room = 2 * pods_per_node * (2.5 if scenario == "rules" else 1.15) * (0.5, 1.5)[i // 12 % 2]
    units = math.ceil(room) + 2
    cpu, memory = ((1, 2), (2, 1))[i // 24 % 2]
    pool = ("reserved", "ssd", "ssd", "hdd")[i % 4]
    size = {
        "cpu": f"{units * cpu * UNIT_MILLICPU}m",
        "memory": f"{units * memory * UNIT_MIB}Mi",
        "pods": str(max(110, units)),
    }
    taints = [{"key": "reserved", "effect": "NoSchedule"}] if (scenario, pool) == ("rules", "reserved") else []
    name = f"node-{i:05}"
    return {
        "metadata": {"name": name, "labels": {HOST: name, ZONE: f"zone-{i % 3}", "pool": pool}},
        "spec": {"taints": taints},
        "status": {"capacity": size, "allocatable": size, "conditions": [{"type": "Ready", "status": "True"}]},
    }


def make_pod(i: int, scenario: str, scheduler: str) -> Json:
    units = 1 + i % 3
    requests = {"cpu": f"{units * UNIT_MILLICPU}m", "memory": f"{units * UNIT_MIB}Mi"}
    spec: Json = {
        "schedulerName": scheduler,
        "containers": [{"name": "main", "image": "none", "resources": {"requests": requests}}],
    }
    kind = ("ssd", "reserved", "apart", "spread")[i % 4] if scenario == "rules" else "plain"
    labels = {"kind": kind, "group": f"{kind}-{i // (40 if kind == 'apart' else 80)}"}
    peers: Json = {"labelSelector": {"matchLabels": {"group": labels["group"]}}}
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    if kind == "ssd":
        term = {"matchExpressions": [{"key": "pool", "operator": "In", "values": ["ssd"]}]}
        spec["affinity"] = {"nodeAffinity": {required: {"nodeSelectorTerms": [term]}}}
    elif kind == "reserved":
        spec["nodeSelector"] = {"pool": "reserved"}
        spec["tolerations"] = [{"key": "reserved", "operator": "Exists", "effect": "NoSchedule"}]
    elif kind == "apart":
        spec["affinity"] = {"podAntiAffinity": {required: [peers | {"topologyKey": HOST}]}}
    elif kind == "spread":
        spec["topologySpreadConstraints"] = [
            peers | {"topologyKey": ZONE, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
        ]
    return {"metadata": {"name": f"pod-{i:06}", "labels": labels}, "spec": spec}


def amounts(resources: dict[str, str]) -> Counter[str]:
    """Quantities in thousandths. The API server rewrites them (1000m becomes 1), so parse."""
    scale = {"m": 1, "": 1000, "k": 10**6, "Mi": 1000 << 20, "Gi": 1000 << 30, "Ti": 1000 << 40}
    parts: Json = {name: re.fullmatch(r"(\d+)(\D*)", text) for name, text in resources.items()}
    return Counter({name: int(part[1]) * scale[part[2]] for name, part in parts.items()})


def demand(pod: Json) -> Counter[str]:
    return amounts(pod["spec"]["containers"][0]["resources"]["requests"] | {"pods": "1"})


def node_rule_broken(pod: Json, node: Json) -> str | None:
    kind = pod["metadata"]["labels"]["kind"]
    if node["spec"].get("taints") and kind != "reserved":
        return "taint"
    if kind in ("ssd", "reserved") and node["metadata"]["labels"]["pool"] != kind:
        return "node affinity or selector"
    return None


def verify(listed: list[Json], pods: list[Json], expected: int) -> dict[str, int]:
    nodes = {node["metadata"]["name"]: node for node in listed}
    zones = {node["metadata"]["labels"][ZONE] for node in nodes.values()}
    used: dict[str, Counter[str]] = defaultdict(Counter)
    groups: dict[str, list[str]] = defaultdict(list)
    bad = Counter({"pods missing or extra": abs(expected - len(pods))})
    for pod in pods:
        name = pod["spec"].get("nodeName")
        if name not in nodes:
            bad["unknown node" if name else "unbound"] += 1
            continue
        used[name] += demand(pod)
        groups[pod["metadata"]["labels"]["group"]].append(name)
        if rule := node_rule_broken(pod, nodes[name]):
            bad[rule] += 1
    bad["over-committed node"] = sum(not used[n] <= amounts(nodes[n]["status"]["allocatable"]) for n in used)
    for group, names in groups.items():
        if group.startswith("apart"):
            bad["anti-affinity"] += len(names) - len(set(names))
        elif group.startswith("spread"):
            count = Counter(nodes[name]["metadata"]["labels"][ZONE] for name in names)
            bad["spread"] += max(count.values()) - min(count[zone] for zone in zones) > 1
    return dict(+bad)


def floor_bindings(nodes: list[Json], pods: list[Json]) -> list[tuple[str, Json]]:
    """A legal placement by next fit, worked out before the clock starts."""
    free = [amounts(node["status"]["allocatable"]) for node in nodes]
    taken: dict[str, list[int]] = defaultdict(list)
    cursor, bindings = 0, []
    for pod in pods:
        name, labels, need = pod["metadata"]["name"], pod["metadata"]["labels"], demand(pod)
        group = taken[labels["group"]]
        for step in range(1, len(nodes) + 1):
            i = (cursor + step) % len(nodes)
            if (
                need <= free[i]
                and not node_rule_broken(pod, nodes[i])
                and not (labels["kind"] == "apart" and i in group)
                and not (labels["kind"] == "spread" and i % 3 != len(group) % 3)
            ):
                break
        else:
            raise RuntimeError(f"no room for {name}")
        cursor = i
        free[i] -= need
        group.append(i)
        target = {"kind": "Node", "name": nodes[i]["metadata"]["name"]}
        bindings.append((f"{PODS}/{name}/binding", {"metadata": {"name": name}, "target": target}))
    return bindings


def launch(system: str, dir: Path) -> subprocess.Popen[bytes]:
    config = dir / ("muster.hcl" if system == "muster" else "scheduler.json")
    if system == "muster":
        config.write_text(MUSTER_CONFIG.format(dir=dir))
        command = [os.environ["MUSTER_BIN"], "agent", "-config", str(config)]
    else:
        config.write_text(
            json.dumps(
                {
                    "apiVersion": "kubescheduler.config.k8s.io/v1",
                    "kind": "KubeSchedulerConfiguration",
                    "leaderElection": {"leaderElect": False},
                    "clientConnection": {"kubeconfig": f"{dir}/kubeconfig", "qps": 10000, "burst": 10000},
                }
            )
        )
        command = ["kube-scheduler", "--config", str(config), "--secure-port=0"]
    with open(dir / "scheduler.log", "w") as log:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def cpu_seconds(*pids: int) -> float:
    stats = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids)
    return sum(int(stat[11]) + int(stat[12]) for stat in stats) / os.sysconf("SC_CLK_TCK")


def measure(system: str, scenario: str, args: argparse.Namespace, dir: Path) -> Json:
    api = Api(dir)
    nodes = [make_node(i, scenario, args.pods / args.nodes) for i in range(args.nodes)]
    pods = [make_pod(i, scenario, "muster" if system == "muster" else "default-scheduler") for i in range(args.pods)]
    api.post_all(("/api/v1/nodes", node) for node in nodes)
    api.post_all((PODS, pod) for pod in pods)
    bindings = floor_bindings(nodes, pods) if system == "floor" else None
    seen: dict[str, float] = {}
    result: Json = {}
    watcher = threading.Thread(target=api.watch_bindings, args=(seen, args.pods), daemon=True)
    watcher.start()
    time.sleep(2)

    servers = [int((dir / f"{name}.pid").read_text()) for name in ("kube-apiserver", "etcd")]
    api_cpu, own_cpu, start = cpu_seconds(*servers), time.process_time(), time.monotonic()
    process = None if bindings else launch(system, dir)
    try:
        if bindings:
            api.post_all(bindings)
        while watcher.is_alive() and time.monotonic() < start + args.timeout:
            if process and process.poll() is not None:
                break
            watcher.join(0.2)
        times = sorted(seen.copy().values())
        time.sleep(2)
        patience = time.monotonic() + 60  # events may trail the bindings, but their cost counts
        while process and process.poll() is None and api.count(EVENTS) < args.pods and time.monotonic() < patience:
            time.sleep(1)
        result["api_cpu_s"] = cpu_seconds(*servers) - api_cpu
        if not process:
            result["cpu_s"] = time.process_time() - own_cpu
        elif process.poll() is None:
            result["cpu_s"] = cpu_seconds(process.pid)
            status = Path(f"/proc/{process.pid}/status").read_text()
            result["peak_rss_mb"] = int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024
        else:
            log = (dir / "scheduler.log").read_text(errors="replace")
            result["error"] = f"scheduler exited with {process.returncode}: {log[-500:]}"
    finally:
        if process:
            process.kill()
            process.wait()

    if len(times) == args.pods:
        result |= {
            "pods_per_s": args.pods / (times[-1] - start),
            "steady_pods_per_s": (args.pods - 1) / (times[-1] - times[0]),
            "first_bind_s": times[0] - start,
            "last_bind_s": times[-1] - start,
        }
    else:
        result.setdefault("error", f"only {len(times)} pods bound in time")
    result["events"] = api.count(EVENTS)
    if process and result["events"] < args.pods:
        result.setdefault("error", f"only {result['events']} events for {args.pods} pods")
    result["violations"] = verify(api.items("/api/v1/nodes"), api.items(PODS), args.pods)
    result["ok"] = not result["violations"] and "error" not in result
    return {key: round(value, 2) if isinstance(value, float) else value for key, value in result.items()}


def run(system: str, scenario: str, args: argparse.Namespace) -> bool:
    dir = Path(tempfile.mkdtemp(prefix="kube-bench-"))
    row: Json = {
        "system": system,
        "scenario": scenario,
        "nodes": args.nodes,
        "pods": args.pods,
        "cores": len(os.sched_getaffinity(0)),
        "load_before": round(os.getloadavg()[0], 1),
    }
    try:
        subprocess.run([KUBE, "up", dir], check=True, stdout=subprocess.DEVNULL)
        row |= measure(system, scenario, args, dir)
    finally:
        subprocess.run([KUBE, "down", dir])
        if args.keep:
            print(f"kept {dir}", file=sys.stderr)
        else:
            shutil.rmtree(dir)
    print(json.dumps(row), flush=True)
    return row["ok"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--system", required=True, choices=["kube-scheduler", "muster", "both", "floor"])
    parser.add_argument("--scenario", default="all", choices=["plain", "rules", "all"])
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--pods", type=int, default=5000)
    parser.add_argument("--timeout", type=float, default=600, help="seconds allowed for binding")
    parser.add_argument("--keep", action="store_true", help="keep each run's directory and logs")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    systems = ["kube-scheduler", "muster"] if args.system == "both" else [args.system]
    if args.nodes < 100 or args.pods < 2:
        parser.error("use at least 100 nodes and 2 pods")
    if "muster" in systems and not shutil.which(os.environ.get("MUSTER_BIN", "")):
        parser.error("set MUSTER_BIN to the muster executable")
    if "kube-scheduler" in systems and not shutil.which("kube-scheduler"):
        parser.error("kube-scheduler is not on PATH")
    if not args.inside:
        flags = "-n" if os.geteuid() == 0 else "-rn"
        os.execvp("unshare", ["unshare", flags, sys.executable, __file__, *sys.argv[1:], "--inside"])
    if socket.if_nameindex() != [(1, "lo")] and subprocess.check_output(["ip", "-o", "link", "show", "up"]):
        sys.exit("not in a fresh network namespace")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the finally blocks run
    scenarios = ["plain", "rules"] if args.scenario == "all" else [args.scenario]
    results = [run(system, scenario, args) for scenario in scenarios for system in systems]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
