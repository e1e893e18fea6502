"""A secured cluster of real agents, each in a network namespace of its own, and ways to harm it."""

import contextlib
import glob
import http.client
import itertools
import json
import os
import re
import signal
import ssl
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass

from harness import Failure, Json, until

SUBNET = "10.77.0"
NOBODY = "02:00:00:00:00:99"  # a hardware address that no interface has
NODE_CPU, NODE_MEMORY = 1000, 1024
SERVER_SETTINGS = """\
server {
  min_heartbeat_ttl      = "1s"
  heartbeat_grace        = "5s"
  failover_heartbeat_ttl = "12s"
  default_scheduler_config {
    preemption_config { service_scheduler_enabled = true }
  }
}
"""
NODE_SETTINGS = f"""\
client {{
  network_interface = "eth0"
  cpu_total_compute = {NODE_CPU}
  memory_total_mb   = {NODE_MEMORY}
}}
plugin "raw_exec" {{
  config {{ enabled = true }}
}}
"""


def run(*words: str) -> None:
    subprocess.run(words, check=True, stdout=subprocess.DEVNULL)


def isolate() -> None:
    """Re-exec with a network, mounts and processes of our own, all of which end with this script."""
    if os.environ.get("TESTBED_OUTER_NETNS") in (None, os.readlink("/proc/self/ns/net")):
        spaces = ["--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
        user = ["--user", "--map-root-user"] if os.geteuid() else []
        reaper = ["bash", "-c", '"$@"; exit', "-"]
        environment = dict(os.environ, TESTBED_OUTER_NETNS=os.readlink("/proc/self/ns/net"))
        os.execvpe("unshare", ["unshare", *user, *spaces, *reaper, sys.executable, *sys.argv], environment)
    for shared in ("/run", "/sys/fs/cgroup"):
        run("mount", "-t", "tmpfs", "testbed", shared)
    run("ip", "link", "set", "lo", "up")
    run("ip", "link", "add", "switch", "address", "02:00:00:00:00:01", "type", "bridge")
    run("ip", "address", "add", f"{SUBNET}.1/24", "dev", "switch")
    run("ip", "link", "set", "switch", "up")


class Host:
    """One machine. The script itself can always reach it."""

    def __init__(self, bed: "Testbed", name: str, number: int) -> None:
        self.bed, self.name, self.ip = bed, name, f"{SUBNET}.{number}"
        self.home, self.log = f"{bed.directory}/cluster/agents/{name}", f"{bed.directory}/{name}.log"
        self.process: subprocess.Popen[bytes] | None = None
        run("ip", "netns", "add", name)
        run("ip", "link", "add", name, "type", "veth", "peer", "eth0", "netns", name)
        run("ip", "link", "set", name, "master", "switch", "up")
        self.configure("address", "add", f"{self.ip}/24", "dev", "eth0")
        for interface in ("lo", "eth0"):
            self.configure("link", "set", interface, "up")
        self.network = os.stat(f"/run/netns/{name}").st_ino

    def configure(self, *words: str) -> None:
        run("ip", "-n", self.name, *words)

    def start(self) -> None:
        with open(self.log, "ab") as log:
            self.process = subprocess.Popen(
                ["nsenter", f"--net=/run/netns/{self.name}", self.bed.exe, "agent", "-config", self.home],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=dict(os.environ, DOCKER_HOST=f"unix://{self.home}/no-docker"),
            )

    def signal(self, number: int) -> None:
        assert self.process
        self.process.send_signal(number)

    def end(self, number: int) -> None:
        assert self.process
        process, self.process = self.process, None
        process.send_signal(number)
        if process.wait(60) != 0 and number == signal.SIGTERM:
            raise Failure(f"{self.name} answered SIGTERM with status {process.returncode}")

    def ask(self, method: str, path: str, body: Json = None, timeout: float = 10) -> tuple[int, bytes]:
        """Status 0 stands for no answer."""
        connection = http.client.HTTPSConnection(self.ip, 4646, timeout=timeout, context=self.bed.tls)
        try:
            data = None if body is None else json.dumps(body)
            connection.request(method, path, data, {"X-Nomad-Token": self.bed.token})
            response = connection.getresponse()
            return response.status, response.read()
        except (OSError, http.client.HTTPException) as error:
            return 0, repr(error).encode()
        finally:
            connection.close()

    def get(self, path: str) -> Json:
        status, data = self.ask("GET", path)
        if status != 200:
            raise Failure(f"GET {path} on {self.name}: {status} {data[:200]!r}")
        return json.loads(data)


@dataclass(frozen=True)
class Task:
    """A process that really runs, whatever the servers believe."""

    pid: int
    node: str
    allocation: str
    name: str
    cpu: int
    memory: int

    def is_alive(self) -> bool:
        with contextlib.suppress(OSError), open(f"/proc/{self.pid}/stat") as stat:
            return ") Z " not in stat.read()
        return False


class Testbed:
    def __init__(self, exe: str, directory: str) -> None:
        self.exe, self.directory = exe, directory
        self.servers = [Host(self, f"s{i}", 10 + i) for i in (1, 2, 3)]
        self.nodes = [Host(self, f"n{i}", 20 + i) for i in (1, 2, 3)]
        self.hosts = self.servers + self.nodes
        self.cuts: set[tuple[Host, Host]] = set()
        members = [f"-server={h.name}={h.ip}" for h in self.servers] + [f"-node={h.name}={h.ip}" for h in self.nodes]
        run(exe, "cluster", "init", "-in-place", *members, f"{directory}/cluster")
        with open(f"{directory}/cluster/admin/env.sh") as f:
            self.token = re.findall(r"NOMAD_TOKEN='?([-\w]+)", f.read())[0]
        self.tls = ssl.create_default_context(cafile=f"{directory}/cluster/admin/ca.pem")
        self.tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        for host in self.hosts:
            with open(f"{host.home}/trial.hcl", "w") as f:
                f.write(SERVER_SETTINGS if host in self.servers else NODE_SETTINGS)
            host.start()

    def leader(self, among: Iterable[Host] = ()) -> Host:
        """Waits until these servers, by default all, agree that one of them leads."""
        servers = list(among) or self.servers

        def agreed() -> Host | None:
            named = {server.get("/v1/status/leader") for server in servers}
            return next((server for server in servers if named == {f"{server.ip}:4647"}), None)

        return until(f"a leader among {[server.name for server in servers]}", agreed, pause=0.05)

    def mute(self, sender: Host, receiver: Host) -> None:
        """Packets in this one direction vanish without a word."""
        sender.configure("neigh", "replace", receiver.ip, "lladdr", NOBODY, "dev", "eth0", "nud", "permanent")
        self.cuts.add((sender, receiver))

    def cut(self, some: Iterable[Host], others: Iterable[Host]) -> None:
        for one, other in itertools.product(some, others):
            if one is not other:
                self.mute(one, other)
                self.mute(other, one)

    def heal(self) -> None:
        while self.cuts:
            sender, receiver = self.cuts.pop()
            sender.configure("neigh", "delete", receiver.ip, "dev", "eth0")

    def quitters(self) -> list[str]:
        return [
            f"{host.name} exited by itself" for host in self.hosts if host.process and host.process.poll() is not None
        ]

    def close(self) -> None:
        """Tasks end with the process namespace, but the memory for their secrets is in the way of clearing up."""
        for host in self.hosts:
            if host.process:
                host.end(signal.SIGKILL)
        with open("/proc/self/mounts") as mounts:
            for place in [line.split()[1] for line in mounts]:
                if place.startswith(self.directory + "/"):
                    run("umount", "--lazy", place)

    def tasks(self) -> list[Task]:
        """Those that were all alive at one moment."""
        found, nodes = [], {node.network: node.name for node in self.nodes}
        for process in glob.glob("/proc/[0-9]*"):
            with contextlib.suppress(OSError, KeyError), open(f"{process}/comm") as comm:
                if comm.read() == "sleep\n":
                    with open(f"{process}/environ") as environ:
                        told = dict(item.partition("=")[::2] for item in environ.read().split("\0"))
                    node = nodes[os.stat(f"{process}/ns/net").st_ino]
                    size = int(told["NOMAD_CPU_LIMIT"]), int(told["NOMAD_MEMORY_LIMIT"])
                    found.append(Task(int(process[6:]), node, told["NOMAD_ALLOC_ID"], told["NOMAD_ALLOC_NAME"], *size))
        return [task for task in found if task.is_alive()]
