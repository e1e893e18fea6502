#!/usr/bin/env python3
"""How long a service is down while its ephemeral disk moves to another node."""

import argparse
import contextlib
import hashlib
import json
import os
import random
import signal
import statistics
import sys
import time

import harness
from footprint import CLIENT, ONE_SERVER, descendants
from harness import Agent, Failure, Json

MIB = 1 << 20
SMALL_FILE_BYTES = 16 << 10
LARGE_FILE_MIB = 100
# It notes when it starts and when it is told to stop, and appends to its disk meanwhile.
SCRIPT = """\
date +%s.%N > '{notes}/started-{release}.new'; mv '{notes}/started-{release}.new' '{notes}/started-{release}'
trap "date +%s.%N > '{notes}/stopped-{release}'; echo {release} >> ../alloc/data/last-words; exit" INT TERM
while :; do echo {release} >> ../alloc/data/journal; sleep 0.1 & wait $!; done
"""


def job(release: int, node: str, notes: str, mib: int) -> Json:
    task = {
        "Name": "work",
        "Driver": "raw_exec",
        "Config": {"command": "/bin/sh", "args": ["-c", SCRIPT.format(notes=notes, release=release)]},
        "Resources": {"CPU": 20, "MemoryMB": 16},
    }
    group = {
        "Name": "main",
        "Tasks": [task],
        "EphemeralDisk": {"Sticky": True, "Migrate": True, "SizeMB": mib + 300},
        "Constraints": [{"LTarget": "${node.unique.name}", "Operand": "=", "RTarget": node}],
        "Update": {"MaxParallel": 0},
    }
    return {"Job": {"ID": "mover", "Name": "mover", "Type": "service", "Datacenters": ["*"], "TaskGroups": [group]}}


def fill(directory: str, mib: int) -> None:
    """Nine tenths in large files and the rest in small ones, all incompressible."""
    dice, large = random.Random(1), mib * 9 // 10
    os.mkdir(directory)
    for first in range(0, large, LARGE_FILE_MIB):
        with open(f"{directory}/large-{first}", "wb") as f:
            f.writelines(dice.randbytes(MIB) for _ in range(min(LARGE_FILE_MIB, large - first)))
    for number in range((mib - large) * MIB // SMALL_FILE_BYTES):
        os.makedirs(f"{directory}/{number // 100}", exist_ok=True)
        with open(f"{directory}/{number // 100}/{number}", "wb") as f:
            f.write(dice.randbytes(SMALL_FILE_BYTES))


def digests(directory: str) -> dict[str, str]:
    found = {}
    for root, _, names in os.walk(directory):
        for name in names:
            with open(f"{root}/{name}", "rb") as f:
                found[os.path.relpath(f.name, directory)] = hashlib.file_digest(f, "sha256").hexdigest()
    return found


def read(path: str) -> str:
    with open(path) as f:
        return f.read()


def moves(exe: str, mib: int, count: int) -> dict[str, float]:
    with harness.workdir() as d, contextlib.ExitStack() as stack:
        server = stack.enter_context(Agent(exe, d, "server", ONE_SERVER))
        api = server.api
        server.wait("a leader", lambda: api.get("/v1/status/leader"))
        nodes = [stack.enter_context(Agent(exe, d, f"n{i}", CLIENT, port=4656 + 10 * i)) for i in range(2)]
        server.wait("two ready nodes", lambda: [n["Status"] for n in api.get("/v1/nodes")] == ["ready"] * 2)
        stack.callback(clean_up, server, nodes)

        def run(release: int) -> str:
            """Returns the new allocation's shared data directory."""
            api.call("PUT", "/v1/jobs", job(release, f"n{release % 2}", d, mib))
            harness.until(f"release {release} to start", lambda: read(f"{d}/started-{release}"), 600, 0.05)
            running = server.wait(
                "its report",
                lambda: [
                    a["ID"]
                    for a in api.get("/v1/job/mover/allocations")
                    if a["JobVersion"] == release and a["ClientStatus"] == "running"
                ],
            )
            return f"{nodes[release % 2].data}/alloc/{running[0]}/alloc/data"

        fill(first := f"{run(0)}/files", mib)
        original, down, total = digests(first), [], []
        for release in range(1, count + 1):
            os.sync()
            time.sleep(3)
            submitted = time.time()
            data = run(release)
            started = float(read(f"{d}/started-{release}"))
            down.append(started - float(read(f"{d}/stopped-{release - 1}")))
            total.append(started - submitted)
            if digests(f"{data}/files") != original:
                raise Failure(f"the files differ after move {release}")
            if read(f"{data}/last-words").split() != [str(each) for each in range(release)]:
                raise Failure(f"what was written at shutdown is missing after move {release}")
            nodes[(release - 1) % 2].api.get("/v1/client/gc")
    return {"downtime_s": statistics.median(down), "submit_to_start_s": statistics.median(total)}


def clean_up(server: Agent, nodes: list[Agent]) -> None:
    with contextlib.suppress(Failure):
        server.api.call("DELETE", "/v1/job/mover")
        # Collecting them makes a client running as root undo its mounts.
        for node in nodes:
            harness.until(
                "clean-up", lambda: node.api.get("/v1/client/gc") or not os.listdir(f"{node.data}/alloc"), 20, 0.5
            )
    for pid in descendants(os.getpid()).keys() - {agent.pid for agent in [server, *nodes]}:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--system", required=True, choices=["nomad", "muster", "both"])
    parser.add_argument("--mib", type=int, default=1024, help="the size of the disk")
    parser.add_argument("--moves", type=int, default=3, help="how often it moves; the medians are reported")
    options = parser.parse_args()
    if options.mib < 1 or options.moves < 1:
        parser.error("--mib and --moves must be at least 1")
    systems = ["nomad", "muster"] if options.system == "both" else [options.system]
    programs = {system: harness.binary(system) for system in systems}
    harness.isolate()
    harness.LIBC.prctl(36, 1)  # PR_SET_CHILD_SUBREAPER: orphans stay below this script
    try:
        result = {system: moves(exe, options.mib, options.moves) for system, exe in programs.items()}
    except Failure as error:
        sys.exit(f"FAILED: {error}")
    if len(result) == 2:
        result["muster/nomad"] = {key: value / result["nomad"][key] for key, value in result["muster"].items()}
    rounded = {name: {key: round(value, 3) for key, value in row.items()} for name, row in result.items()}
    print(json.dumps(rounded | {"machine": harness.machine(), "load_average": round(os.getloadavg()[0], 1)}, indent=1))


if __name__ == "__main__":
    main()
