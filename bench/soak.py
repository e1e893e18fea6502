#!/usr/bin/env python3
"""Short batch jobs at a steady pace, with thousands of blocking queries open. Memory and disk have to stay flat."""

import argparse
import itertools
import re
import resource
import select
import socket
import sys

import harness
from harness import Failure, now, until
from placement import Job
from rig import Rig, rig

COLLECTION = {"job_gc_interval": "5s", "job_gc_threshold": "20s", "eval_gc_threshold": "20s"}
TOLERANCE = 1.1


class Watchers:
    """Each follows one thing: half of them a node, and half a recent job until that is collected, and then another."""

    def __init__(self, run: Rig) -> None:
        self.run, self.poller, self.answers, self.newest = run, select.epoll(), 0, 0
        self.connections: dict[int, tuple[socket.socket, bytearray]] = {}
        self.subjects: dict[int, str] = {}

    def add(self) -> None:
        connection = socket.create_connection(("127.0.0.1", self.run.server.port))
        self.connections[connection.fileno()] = connection, bytearray()
        self.poller.register(connection, select.EPOLLIN)
        self.choose(connection)

    def choose(self, connection: socket.socket) -> None:
        node, job = self.run.rng.choice(self.run.fleet)["ID"], max(0, self.newest - self.run.rng.randrange(50))
        self.subjects[connection.fileno()] = f"node/{node}" if connection.fileno() % 2 else f"job/short-{job}/summary"
        self.ask(connection, 1)

    def ask(self, connection: socket.socket, index: int) -> None:
        connection.sendall(harness.request("GET", f"/v1/{self.subjects[connection.fileno()]}?index={index}&wait=30s"))

    def serve_until(self, deadline: float) -> None:
        for descriptor, _ in self.poller.poll(max(0, deadline - now())):
            connection, data = self.connections[descriptor]
            if not (chunk := connection.recv(1 << 16)):
                raise Failure("the server closed a blocking query")
            data += chunk
            if harness.whole_reply(bytes(data)):
                if data[9:12] == b"404":
                    self.choose(connection)
                elif data[9:12] == b"200" and (index := re.search(rb"x-nomad-index: (\d+)", data, re.IGNORECASE)):
                    self.ask(connection, int(index[1]))
                else:
                    raise Failure(f"a blocking query failed: {bytes(data[:300])!r}")
                self.answers += 1
                data.clear()


def soak(minutes: float, rate: float, queries: int) -> None:
    with rig(500, **COLLECTION, batch_eval_gc_threshold="20s") as run, run.live_nodes("1s"):
        watchers, began, samples = Watchers(run), now(), list[tuple[float, float]]()
        for number in itertools.takewhile(lambda _: now() < began + 60 * minutes, itertools.count()):
            run.server.api.call("PUT", "/v1/jobs", Job(f"short-{number}", "batch", 4).body())
            watchers.newest = number
            for _ in range(min(10, queries - len(watchers.connections))):
                watchers.add()
            watchers.serve_until(0)
            while now() < (due := began + (number + 1) / rate):
                watchers.serve_until(due)
            while len(samples) < now() - began:
                samples.append((run.mib(), run.server.disk_bytes() / 2**20))
        until("every job to end", lambda: run.gauge("muster_jobs") == 0)
        placed = sum(c["Sum"] for c in run.server.api.get("/v1/metrics")["Counters"] if "placements" in c["Name"])
        if placed != 4 * (number + 1):
            raise Failure(f"{number + 1} jobs made {placed} allocations")
    print(f"{number + 1} jobs, {placed:.0f} allocations, {queries} queries open, {watchers.answers} answers")
    size = len(samples) // 4
    for column, name in enumerate(("memory", "disk")):
        peaks = [max(sample[column] for sample in samples[i * size : (i + 1) * size]) for i in range(4)]
        print(f"peak MiB of {name} in each quarter: " + ", ".join(f"{peak:.1f}" for peak in peaks))
        if peaks[3] > TOLERANCE * peaks[1]:
            raise Failure(f"{name} grew by more than a tenth from the second quarter to the last")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--rate", type=float, default=50, help="jobs a second, of four allocations each")
    parser.add_argument("--queries", type=int, default=3000)
    options = parser.parse_args()
    harness.isolate()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    try:
        soak(options.minutes, options.rate, options.queries)
    except Failure as error:
        sys.exit(f"FAILED: {error}")


if __name__ == "__main__":
    main()
