#!/usr/bin/env python3
"""Writes a data directory with every kind of record, in its snapshot and in its log, and what was answered about it.

record.py target/debug/muster crates/server/formats/N
record.py target/debug/muster crates/server/formats/N-slurm slurm     # as root, with a Slurm in reach
"""

import json
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

TOKEN = "00000000-0000-0000-0000-00000000beef"
CONFIG = 'acl { enabled = true }\nports {\n http = 0\n rpc = 0\n serf = 0\n}\nserver { heartbeat_grace = "1h" }\n'
QUEUES = """\
partitions:
  - name: default
    queues:
      - name: root
        queues:
          - {name: default}
          - {name: team-%s, resources: {guaranteed: {vcore: 4}, max: {vcore: 40}}, properties: {usage.halflife: 1h}}
"""
LISTS = """jobs allocations?resources=true deployments nodes namespaces node/pools operator/scheduler/configuration
    vars services queues/config acl/policies acl/roles acl/tokens""".split()
OF_EACH_SET = """job/web-%s/versions job/web-%s/scale job/web-%s/submission?version=0 job/web-%s/evaluations
    job/gang-%s job/waiting-%s var/app/%s service/web-%s acl/policy/readers-%s""".split()
SLURM = """\
slurm "hpc" {
  job_dir       = "%s"
  allow_root    = true
  poll_interval = "1s"
  users         = { "Bootstrap Token" = "root" }
}
"""
# Not the lists of nodes and pools, which change when the data is opened without the `slurm` block.
OF_EACH_SLURM_SET = "job/held-%s job/held-%s/allocations job/done-%s/allocations job/later-%s".split()
address = ""


def raw(method: str, path: str, body: bytes | None = None) -> bytes:
    request = urllib.request.Request(f"{address}/v1/{path}", body, {"X-Nomad-Token": TOKEN}, method=method)
    try:
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read()
    except urllib.error.HTTPError as refusal:
        sys.exit(f"{method} {path}: {refusal.read()!r}")


def ask(method: str, path: str, body: Any = None) -> Any:
    return json.loads(raw(method, path, None if body is None else json.dumps(body).encode()) or "null")


def until(check: Callable[[], Any]) -> None:
    deadline = time.monotonic() + 60
    while not check():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def submit(name: str, kind: str, group: dict[str, Any], **more: Any) -> None:
    task = {"Name": "t", "Driver": "raw_exec", "Config": {"command": "true"}}
    job = {"ID": name, "Type": kind, "TaskGroups": [{"Name": "g", "Tasks": [task], **group}], **more}
    ask("PUT", "jobs", {"Job": job, "Submission": {"Source": 'job "x" {}', "Format": "hcl2"}})


def settle() -> None:
    until(lambda: not ask("GET", "evaluations?status=pending"))
    until(lambda: all(it["ClientStatus"] != "pending" for it in ask("GET", "allocations")))
    until(lambda: all(it["Status"] != "running" for it in ask("GET", "deployments")))
    time.sleep(1)


def fill(mark: str) -> None:
    ask("PUT", "namespace", {"Name": f"team-{mark}", "Description": "A team"})
    ask("PUT", "node/pools", {"Name": f"pool-{mark}"})
    ask("PUT", "operator/scheduler/configuration", {"SchedulerAlgorithm": "spread"})
    ask("PUT", f"var/app/{mark}", {"Items": {"colour": "red"}})
    policy = {"Name": f"readers-{mark}", "Rules": 'namespace "default" { policy = "read" }'}
    ask("PUT", f"acl/policy/{policy['Name']}", policy)
    ask("PUT", "acl/role", {"Name": f"role-{mark}", "Policies": [{"Name": policy["Name"]}]})
    ask("PUT", "acl/token", {"Name": mark, "Type": "client", "Roles": [{"Name": f"role-{mark}"}]})
    ask("PUT", "queues/config", {"Source": QUEUES % mark})
    service = {"Name": f"web-{mark}", "Provider": "nomad", "PortLabel": "http"}
    web = {"Count": 2, "Networks": [{"DynamicPorts": [{"Label": "http"}]}], "Services": [service]}
    submit(f"web-{mark}", "service", web, Queue=f"root.team-{mark}")
    submit(f"daemon-{mark}", "system", {})
    submit(f"gang-{mark}", "service", {"Count": 2}, Gang={})
    submit(f"waiting-{mark}", "batch", {"Constraints": [{"LTarget": "${meta.none}", "Operand": "is_set"}]})
    submit(f"yearly-{mark}", "batch", {}, Periodic={"Spec": "0 0 1 1 *", "Enabled": False})
    submit(f"asked-{mark}", "batch", {}, ParameterizedJob={"Payload": "optional"})
    child = ask("PUT", f"job/asked-{mark}/dispatch", {"Payload": "aGk="})["DispatchedJobID"]
    until(lambda: ask("GET", f"job/{child}")["Status"] == "dead")
    settle()
    ask("PUT", f"job/web-{mark}/scale", {"Target": {"Group": "g"}, "Count": 1, "Message": "fewer"})
    ask("PUT", f"job/web-{mark}/versions/first/tag", {"Version": 0})
    ask("PUT", f"job/waiting-{mark}/priority", {"Priority": 70})
    node = ask("GET", "nodes")["ab".index(mark)]["ID"]
    ask("PUT", f"node/{node}/drain", {"DrainSpec": {"Deadline": -1}})
    until(lambda: not ask("GET", f"node/{node}")["DrainStrategy"])
    settle()


def fill_slurm(mark: str) -> None:
    def allocation(name: str) -> Any:
        return next(iter(ask("GET", f"job/{name}-{mark}/allocations")), {})

    until(lambda: ask("GET", "node/pools?prefix=hpc-batch"))
    submit(f"held-{mark}", "batch", {"Count": 2}, NodePool="hpc-batch", Gang={}, HPC={"Options": ["--hold"]})
    submit(f"done-{mark}", "batch", {}, NodePool="hpc-batch")
    submit(f"later-{mark}", "batch", {}, After=[f"held-{mark}", f"done-{mark}"])
    until(lambda: allocation("held").get("BatchJob", {}).get("Phase") == "queued")
    until(lambda: allocation("done").get("ClientStatus") == "complete")
    time.sleep(3)


def compact(server: Path) -> None:
    """Cancelling a drain that is not under way stores nothing. Each of these fills a file of the log by itself."""
    node = next(it["ID"] for it in ask("GET", "nodes") if it["NodePool"] == "default")
    for _ in range(8):
        ask("PUT", f"node/{node}/drain", {"DrainSpec": None, "Meta": {"ballast": "x" * 2_200_000}})
    until((server / "snapshot").exists)
    until(lambda: len(list(server.glob("log/*.wal"))) == 1)


def main(exe: str, target: Path, has_slurm: bool) -> None:
    global address
    fill_set, lists, of_each = (fill_slurm, [], OF_EACH_SLURM_SET) if has_slurm else (fill, LISTS, OF_EACH_SET)
    with tempfile.TemporaryDirectory() as scratch:
        config, server = Path(scratch, "agent.hcl"), Path(scratch, "data/server")
        config.write_text(CONFIG + (SLURM % scratch if has_slurm else ""))
        words = [exe, "agent", "-server", "-node", "s1", "-data-dir", str(server.parent), "-config", str(config)]
        agent = subprocess.Popen(words, stdout=subprocess.PIPE, text=True)
        assert agent.stdout
        address = next(line for line in agent.stdout if "API:" in line).split()[-1]
        nodes = subprocess.Popen([exe, "sim", "nodes", "-count", "3", "-batch-time", "0.1s", "-address", address])
        try:
            ask("PUT", "acl/bootstrap", {"BootstrapSecret": TOKEN})
            until(lambda: sum(it["NodePool"] == "default" for it in ask("GET", "nodes")) == 3)
            fill_set("a")
            compact(server)
            fill_set("b")
            paths = lists + [path % mark for mark in "ab" for path in of_each]
            answers = [f"{json.dumps('/v1/' + path)}: {raw('GET', path).decode()}" for path in paths]
            backup = raw("GET", "operator/snapshot")
        finally:
            for process in (agent, nodes):
                process.send_signal(signal.SIGTERM)
                process.wait()
        shutil.copytree(server, target / "server")
    (target / "answers.json").write_text("{\n" + ",\n".join(answers) + "\n}\n")
    (target / "backup.snap").write_bytes(backup)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:] == ["slurm"])
