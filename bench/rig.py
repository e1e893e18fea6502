"""A muster server with simulated nodes, for the benchmarks that have no peer."""

import argparse
import concurrent.futures
import contextlib
import itertools
import json
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator

import fakenodes
import harness
from harness import Failure, Json, now
from placement import Job, Run

OPTIONS = argparse.Namespace(seed=1, scale=1, connections=64, timeout=900)
SILENT = {"min_heartbeat_ttl": "6h", "heartbeat_grace": "6h"}
PROBE_INTERVAL = 0.005
PROBE_CONNECTIONS = 64


def role(**settings: Json) -> str:
    every = {"enabled": True, "failover_heartbeat_ttl": "6h", "job_max_count": 0} | settings
    lines = "".join(f"  {key} = {json.dumps(value)}\n" for key, value in every.items())
    return f"server {{\n{lines}}}\nlimits {{ http_max_conns_per_client = 0 }}\n"


class Rig(Run):
    def __init__(self, server: harness.Agent, directory: str, nodes: list[Json]) -> None:
        super().__init__(server, nodes, OPTIONS)
        self.directory, self.fleet, self.numbers = directory, nodes, itertools.count()
        server.wait("a leader", lambda: server.api.get("/v1/status/leader") and server.api.get("/v1/jobs") == [])

    def simulator(self, nodes: list[Json], *flags: str) -> list[str]:
        file = f"{self.directory}/nodes-{next(self.numbers)}.json"
        with open(file, "w") as out:
            out.write(json.dumps(nodes))
        return [self.server.exe, "sim", "nodes", "--address", f"127.0.0.1:{self.server.port}", "--file", file, *flags]

    def register(self) -> None:
        subprocess.run(self.simulator(self.fleet, "--register-only"), check=True, capture_output=True)

    @contextlib.contextmanager
    def live_nodes(self, batch_time: str = "1s") -> Iterator[None]:
        with subprocess.Popen(
            self.simulator(self.fleet, "--batch-time", batch_time),
            stderr=subprocess.PIPE,
            preexec_fn=lambda: harness.LIBC.prctl(1, signal.SIGKILL),
        ) as process:
            try:
                if b"are ready" not in (line := process.stderr.readline() if process.stderr else b""):
                    raise Failure(f"the simulated nodes did not start: {line!r}")
                yield
            finally:
                process.kill()

    def restart_with(self, **settings: Json) -> None:
        """Nodes that do not call again keep the long failover time-out, whatever the new settings."""
        self.server.kill()
        self.server.configure(role(**settings))
        self.server.start().wait("a leader", lambda: self.server.api.get("/v1/queues"), 300)

    def gauge(self, name: str, **labels: str) -> float:
        gauges = self.server.api.get("/v1/metrics")["Gauges"]
        return float(sum(g["Value"] for g in gauges if g["Name"] == name and labels.items() <= g["Labels"].items()))

    def mib(self, field: str = "VmRSS") -> float:
        return harness.proc_mib(self.server.pid, "status", field)

    def is_idle(self) -> bool:
        return not self.server.api.get("/v1/evaluations?status=pending&per_page=1")

    def probe(self, goes_on: Callable[[int], bool]) -> list[float]:
        """Milliseconds until each of a series of urgent jobs is placed. They are sent at a fixed pace, whether or not
        the last has been answered, so that a stall counts against every job that comes during it."""
        own = threading.local()

        def place(body: bytes, due: float) -> float:
            if not hasattr(own, "api"):
                own.api = harness.Api(self.server.port)
            path = "/v1/evaluation/" + own.api.call("PUT", "/v1/jobs", body)["EvalID"]
            evaluation = own.api.watch(path, lambda e: e["Status"] != "pending", now() + 60)
            if evaluation["Status"] != "complete" or evaluation.get("FailedTGAllocs"):
                raise Failure(f"an urgent job was not placed: {evaluation}")
            return (now() - due) * 1e3

        began, times = now(), []
        with concurrent.futures.ThreadPoolExecutor(PROBE_CONNECTIONS) as pool:
            for number in itertools.takewhile(goes_on, itertools.count()):
                body = Job(f"urgent-{next(self.numbers)}", "batch", 1, 10, 16, priority=100).body()
                due = began + number * PROBE_INTERVAL
                if due > now():
                    time.sleep(max(0, due - now()))
                    due = now()
                times.append(pool.submit(place, body, due))
        return [each.result() for each in times]


@contextlib.contextmanager
def rig(nodes: int, **settings: Json) -> Iterator[Rig]:
    with harness.workdir() as d, harness.Agent(harness.binary("muster"), d, "server", role(**settings)) as server:
        yield Rig(server, d, fakenodes.make_nodes(nodes, OPTIONS.seed))
