#!/usr/bin/env python3
"""A year of a secured fleet in a few minutes: an upgrade, a new node, renewals, a new authority and a revocation.

Three servers and three nodes of OLD_MUSTER_BIN run in network namespaces, and are upgraded to MUSTER_BIN one at a time.
All the while a service is called, the API is read and written, and a sweep runs. Exits 1 if a request fails, a task
restarts or an element runs twice. It needs root.
"""

import argparse
import collections
import http.client
import json
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path

import harness
import testbed
from harness import Failure, Json, until
from testbed import Host, Testbed

SERVICE_PORT = 8080
ELEMENTS = 1000


def task(script: str) -> Json:
    config = {"command": "/bin/sh", "args": ["-c", script]}
    return {"Name": "t", "Driver": "raw_exec", "Config": config, "Resources": {"CPU": 300, "MemoryMB": 16}}


class Load:
    """Makes one kind of request over and over, and keeps every failure."""

    def __init__(self, name: str, request: Callable[[int], None]) -> None:
        self.name, self.request = name, request
        self.count, self.failures = 0, list[str]()
        self.stopping = threading.Event()
        self.thread = threading.Thread(target=self.run, daemon=True)
        self.thread.start()

    def run(self) -> None:
        while not self.stopping.wait(0.05):
            self.count += 1
            try:
                self.request(self.count)
            except (OSError, http.client.HTTPException, Failure) as error:
                self.failures.append(f"{self.name} at {time.strftime('%T')}: {error!r}")

    def stop(self) -> list[str]:
        self.stopping.set()
        self.thread.join()
        print(f"{self.name}: {self.count} requests, {len(self.failures)} failed")
        return self.failures


class Fleet:
    def __init__(self, bed: Testbed) -> None:
        self.bed, self.directory = bed, Path(bed.directory)
        self.files = str(self.directory / "cluster")
        # As a load balancer would: a server is taken out before it is stopped, and its requests are let finish.
        self.in_service, self.balancing = list(bed.servers), threading.Lock()

    def muster(self, *words: str) -> str:
        environment = {
            "MUSTER_ADDR": f"https://{self.in_service[0].ip}:4646",
            "MUSTER_CACERT": f"{self.files}/admin/ca.pem",
            "MUSTER_TOKEN": self.bed.token,
        }
        done = subprocess.run([self.bed.exe, *words], env=environment, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise Failure(f"muster {' '.join(words[:3])}: {done.stdout}{done.stderr}")
        return done.stdout

    def get(self, path: str) -> Json:
        return self.in_service[0].get(path)

    def put(self, path: str, body: Json, server: Host | None = None) -> None:
        status, answer = (server or self.in_service[0]).ask("PUT", path, body)
        if status != 200:
            raise Failure(f"PUT {path}: {status} {answer!r}")

    def lines(self, name: str) -> list[str]:
        path = self.directory / name
        return path.read_text().splitlines() if path.exists() else []

    def start_work(self) -> None:
        never_again = {"RestartPolicy": {"Attempts": 0, "Mode": "fail"}}
        (self.directory / "index.html").write_text("hello")
        serve = f"echo $$ >> {self.directory}/web; exec busybox httpd -f -p {SERVICE_PORT} -h {self.directory}"
        port = {"ReservedPorts": [{"Label": "http", "Value": SERVICE_PORT}]}
        web = {"Name": "g", "Count": 3, "Networks": [port], "Tasks": [task(serve)]} | never_again
        self.put("/v1/jobs", {"Job": {"ID": "web", "Type": "service", "TaskGroups": [web]}})

        def all_answer() -> bool:
            for turn in range(3):
                self.call_service(turn)
            return True

        until("the service", all_answer, pause=0.1)
        element = f"echo $NOMAD_ALLOC_INDEX >> {self.directory}/sweep; [ -e {self.directory}/hurry ] || sleep 3"
        sweep = {"Name": "g", "Count": ELEMENTS, "Tasks": [task(element)]} | never_again
        self.put("/v1/jobs", {"Job": {"ID": "sweep", "Type": "batch", "TaskGroups": [sweep]}})

    def call_service(self, turn: int) -> None:
        connection = http.client.HTTPConnection(self.bed.nodes[turn % 3].ip, SERVICE_PORT, timeout=10)
        try:
            connection.request("GET", "/")
            if connection.getresponse().read() != b"hello":
                raise Failure("the wrong answer")
        finally:
            connection.close()

    def call_api(self, turn: int) -> None:
        with self.balancing:
            writer, reader = (self.in_service[(turn + step) % len(self.in_service)] for step in (0, 1))
            self.put("/v1/var/turn", {"Items": {"turn": str(turn)}}, writer)
            if reader.get("/v1/var/turn")["Items"]["turn"] != str(turn):
                raise Failure("a read has missed a write")

    def await_progress(self) -> None:
        before = len(self.lines("sweep"))
        until("the sweep to go on", lambda: len(self.lines("sweep")) > before, pause=0.1)

    def restart(self, host: Host) -> None:
        is_server = host in self.bed.servers
        with self.balancing:
            self.in_service = [server for server in self.bed.servers if server is not host]
        host.end(signal.SIGTERM)
        host.start()
        until(f"{host.name} to answer", lambda: host.get("/v1/nodes"), pause=0.1)
        if is_server:
            index = self.get("/v1/var/turn")["ModifyIndex"]
            until(f"{host.name} to catch up", lambda: host.get("/v1/var/turn?stale")["ModifyIndex"] >= index)
        self.in_service = list(self.bed.servers)
        self.await_progress()

    def certificates(self) -> dict[str, Json]:
        return {agent["Name"]: agent for agent in self.get("/v1/trust")["Agents"]}

    def node_status(self, name: str) -> str | None:
        return next((node["Status"] for node in self.get("/v1/nodes") if node["Name"] == name), None)

    def join(self) -> Host:
        host = Host(self.bed, "n4", 24)
        token = self.muster("cluster", "token", "create", "-pool", "spare").strip()
        places = ["-config-dir", host.home, "-data-dir", f"{host.home}/data"]
        command = [self.bed.exe, "cluster", "join", "-name", host.name, "-bind", host.ip, *places, token]
        testbed.run("nsenter", f"--net=/run/netns/{host.name}", *command)
        self.bed.hosts.append(host)
        host.start()
        until("the new node", lambda: self.node_status("n4") == "ready", pause=0.1)
        return host

    def outlive_certificates(self, seconds: int) -> None:
        """Waits until every certificate of this length that exists now has expired."""

        def expiries() -> list[float]:
            return [(agent["Expiry"] or float("inf")) / 1e9 for agent in self.certificates().values()]

        until("short certificates", lambda: max(expiries()) < time.time() + seconds + 5, pause=0.2)
        last = max(expiries())
        until("those to expire", lambda: time.time() > last + 1, timeout=seconds + 60, pause=0.5)
        if min(expiries()) < time.time():
            raise Failure(f"not every certificate was renewed: {self.certificates()}")

    def rotate(self) -> None:
        old = self.get("/v1/trust")["Authorities"][0]["ID"]
        self.muster("cluster", "rotate", self.files)
        with self.balancing:
            self.bed.tls.load_verify_locations(f"{self.files}/admin/ca.pem")
        self.muster("cluster", "rotate", "-finish", self.files)
        [new] = [authority["ID"] for authority in self.get("/v1/trust")["Authorities"]]
        if new == old or {agent["Authority"] for agent in self.certificates().values()} != {new}:
            raise Failure(f"the rotation has left {self.certificates()}")

    def check_work(self) -> list[str]:
        (self.directory / "hurry").touch()

        def outcomes() -> collections.Counter[str]:
            return collections.Counter(run["ClientStatus"] for run in self.get("/v1/job/sweep/allocations"))

        until("the sweep to end", lambda: self.get("/v1/job/sweep")["Status"] == "dead", timeout=300, pause=0.5)
        faults = self.bed.quitters()
        if sorted(map(int, self.lines("sweep"))) != list(range(ELEMENTS)) or outcomes() != {"complete": ELEMENTS}:
            faults.append(f"the sweep made {len(self.lines('sweep'))} starts, and ended as {outcomes()}")
        if len(self.lines("web")) != 3 or not all(os.path.exists(f"/proc/{pid}") for pid in self.lines("web")):
            faults.append(f"the service's processes are {self.lines('web')}")
        return faults


def trial(fleet: Fleet, new: str, lifetime: int) -> list[str]:
    bed = fleet.bed
    bed.leader()
    until("the nodes", lambda: [node["Status"] for node in fleet.get("/v1/nodes")] == ["ready"] * 3, pause=0.1)
    fleet.start_work()
    fleet.call_api(0)
    loads = [Load("service", fleet.call_service), Load("API", fleet.call_api)]

    bed.exe = new
    for host in bed.hosts:
        fleet.restart(host)
        print(f"upgraded {host.name}", flush=True)
    until("healthy servers", lambda: json.loads(fleet.muster("operator", "autopilot", "health", "-json"))["Healthy"])
    fleet.muster("cluster", "adopt", "-lifetime", f"{lifetime}s", fleet.files)
    newcomer = fleet.join()
    print("joined n4", flush=True)
    fleet.outlive_certificates(lifetime)
    for host in (bed.leader(), bed.nodes[0]):
        fleet.restart(host)
    print("outlived the certificates", flush=True)
    fleet.rotate()
    for host in (bed.leader(), bed.nodes[1]):
        fleet.restart(host)
    print("rotated the authority", flush=True)
    fleet.muster("cluster", "revoke", newcomer.name)
    newcomer.end(signal.SIGTERM)
    newcomer.start()
    until("n4 to be told", lambda: b"revoked" in newcomer.ask("GET", "/v1/nodes")[1], pause=0.1)
    until("n4 to be down", lambda: fleet.node_status("n4") == "down", pause=0.2)
    print(f"shut n4 out, with {len(fleet.lines('sweep'))} elements started", flush=True)
    return [failure for load in loads for failure in load.stop()] + fleet.check_work()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lifetime", type=int, default=120, help="of the certificates, in seconds")
    parser.add_argument("--keep", action="store_true", help="keep the agents' logs and data")
    arguments = parser.parse_args()
    old, new = harness.binary("old_muster"), harness.binary("muster")
    testbed.isolate()
    with harness.workdir(arguments.keep) as directory:
        bed = Testbed(old, directory)
        try:
            faults = trial(Fleet(bed), new, arguments.lifetime)
        finally:
            bed.close()
    if faults:
        raise SystemExit("\n".join(faults))
    print("no request failed, no task restarted, and nothing ran twice")


if __name__ == "__main__":
    main()
