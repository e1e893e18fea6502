#!/usr/bin/env python3
"""What dispatching to Slurm costs: commands for each poll, and the time of many trivial jobs beside a bare loop."""

import argparse
import collections
import contextlib
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import harness
from harness import Agent, Failure, Json, now, until

SLURM = Path(__file__).resolve().parent.parent / "crates/hpc/peers/slurm.py"
COMMANDS = ["sacct", "sbatch", "scancel", "scontrol", "sinfo", "squeue"]
MEMORY_MB = 16
POLLS = 10
ALLOWED_RATIO = 1.25
PATIENCE = 1800
SERVER = """\
server {{
  enabled = true
}}
slurm "hpc" {{
  job_dir            = "{directory}/jobs"
  allow_root         = true
  poll_interval      = "{poll}s"
  inventory_interval = "1h"
  env {{
    PATH       = "{path}"
    SLURM_CONF = "{directory}/slurm/slurm.conf"
  }}
}}
"""


@contextlib.contextmanager
def slurm() -> Iterator[str]:
    """A fresh cluster, which the commands of this process then talk to."""
    with harness.workdir() as directory:
        os.mkdir(f"{directory}/jobs")
        subprocess.run([sys.executable, SLURM, "up", f"{directory}/slurm"], check=True)
        os.environ["SLURM_CONF"] = f"{directory}/slurm/slurm.conf"
        try:
            yield directory
        finally:
            subprocess.run([sys.executable, SLURM, "down", f"{directory}/slurm"], check=True)


@contextlib.contextmanager
def server(directory: str, poll: float, path: str) -> Iterator[Agent]:
    role = SERVER.format(directory=directory, poll=poll, path=path)
    with Agent(harness.binary("muster"), directory, "server", role) as agent:
        agent.wait("the pool", lambda: agent.api.get("/v1/node/pool/hpc-batch"))
        yield agent


def job(name: str, script: str, count: int = 1, options: tuple[str, ...] = ()) -> Json:
    task = {
        "Name": "work",
        "Driver": "raw_exec",
        "Config": {"command": "/bin/sh", "args": ["-c", script]},
        "Resources": {"CPU": 100, "MemoryMB": MEMORY_MB},
    }
    groups = [{"Name": "main", "Count": count, "Tasks": [task]}]
    return {
        "Job": {"ID": name, "Type": "batch", "NodePool": "hpc-batch", "HPC": {"Options": options}, "TaskGroups": groups}
    }


def note(directory: str, number: int) -> str:
    return f"echo {number} >> {shlex.quote(directory)}/ran"


def check_each_ran_once(directory: str, jobs: int) -> None:
    if sorted(map(int, Path(directory, "ran").read_text().split())) != list(range(jobs)):
        raise Failure("not every job ran exactly once")


def bare_seconds(jobs: int) -> float:
    """Until the last job has run. Slurm's taking note of that is not counted."""
    with slurm() as directory:
        ran, start = Path(directory, "ran"), now()
        for number in range(jobs):
            command = ["sbatch", "--quiet", f"--mem={MEMORY_MB}M", "--wrap", note(directory, number)]
            subprocess.run(command, check=True, cwd=f"{directory}/jobs")
        until("the jobs", lambda: len(ran.read_text().split()) >= jobs, PATIENCE, pause=0.1)
        seconds = now() - start
        check_each_ran_once(directory, jobs)
        return seconds


def muster_seconds(jobs: int, poll: float) -> float:
    """Until muster says that the last job has succeeded."""
    with slurm() as directory, server(directory, poll, os.environ["PATH"]) as agent:
        start = now()
        for number in range(jobs):
            agent.api.call("PUT", "/v1/jobs", job(f"j{number}", note(directory, number)))
        for number in range(jobs):
            path = f"/v1/job/j{number}/summary"
            agent.api.watch(path, lambda summary: summary["Summary"]["main"]["Complete"], start + PATIENCE)
        seconds = now() - start
        check_each_ran_once(directory, jobs)
        return seconds


def count_calls(directory: str) -> str:
    """Returns a PATH on which each of Slurm's commands first adds its name to `calls`."""
    os.mkdir(f"{directory}/bin")
    for name in COMMANDS:
        wrapper = Path(directory, "bin", name)
        wrapper.write_text(f'#!/bin/sh\necho {name} >> {directory}/calls\nexec {shutil.which(name)} "$@"\n')
        wrapper.chmod(0o755)
    return f"{directory}/bin:{os.environ['PATH']}"


def shells(agent: Agent) -> float:
    """The scripts that the dispatcher has run. Over ssh, each would be one session."""
    _, text = agent.api.exchange(harness.request("GET", "/v1/metrics?format=prometheus"))
    lines = [line for line in text.decode().splitlines() if line.startswith("muster_outside_calls_total{")]
    return sum(float(line.split()[-1]) for line in lines)


def poll_costs(sizes: list[int]) -> dict[int, dict[str, float]]:
    """With that many jobs held in Slurm's queue."""
    costs = {}
    with slurm() as directory, server(directory, 2, count_calls(directory)) as agent:

        def calls() -> list[str]:
            return Path(directory, "calls").read_text().split()

        def after_polls(count: int) -> tuple[collections.Counter[str], float, float]:
            """Taken just after a listing has begun, so that two readings are whole polls apart."""
            wanted = calls().count("squeue") + count
            until("polls", lambda: calls().count("squeue") >= wanted, PATIENCE)
            return collections.Counter(calls()), shells(agent), agent.cpu_seconds()

        def queued() -> int:
            jobs = (allocation.get("BatchJob", {}) for allocation in agent.api.get("/v1/allocations"))
            return sum(job.get("Phase") == "queued" for job in jobs)

        for size in sizes:
            agent.api.call("PUT", "/v1/jobs", job("held", "true", size, ("--hold",)))
            until("the jobs to be queued", lambda: queued() == size, PATIENCE, pause=1)  # noqa: B023
            print(f"{size} jobs are queued; counting", file=sys.stderr)
            before, after = after_polls(3), after_polls(POLLS)
            costs[size] = {
                "slurm_commands": (after[0] - before[0]).total() / POLLS,
                "scripts": (after[1] - before[1]) / POLLS,
                "server_cpu_ms": round((after[2] - before[2]) / POLLS * 1e3, 1),
            }
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tracked", type=int, default=1000, help="jobs to poll, beside 10; 0 skips this part")
    parser.add_argument("--jobs", type=int, default=200, help="trivial jobs to run; 0 skips this part")
    parser.add_argument("--poll", type=float, default=5, help="poll interval in seconds, for the trivial jobs")
    parser.add_argument("--repeat", type=int, default=1, help="runs of the trivial jobs; medians are given")
    arguments = parser.parse_args()
    harness.isolate()
    # Slurm resolves no name while 127.0.0.1 is the only address.
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    results: dict[str, Json] = {"machine": harness.machine()}
    missed = []
    if arguments.tracked:
        results["per_poll"] = costs = poll_costs([10, arguments.tracked])
        print(f"per poll: {costs}", file=sys.stderr)
        few, many = costs[10], costs[arguments.tracked]
        # A reading may fall before or after a script ends.
        if any(many[count] > few[count] + 0.5 for count in ("slurm_commands", "scripts")):
            missed.append("a poll costs more commands with more jobs")
    if arguments.jobs:
        runs = [
            (bare_seconds(arguments.jobs), muster_seconds(arguments.jobs, arguments.poll))
            for _ in range(arguments.repeat)
        ]
        bare, muster = (statistics.median(seconds) for seconds in zip(*runs, strict=True))
        allowed = ALLOWED_RATIO * bare + arguments.poll
        results["trivial_jobs"] = {
            "bare_s": round(bare, 1),
            "muster_s": round(muster, 1),
            "allowed_s": round(allowed, 1),
        }
        if muster > allowed:
            missed.append("the trivial jobs took longer than is allowed")
    print(json.dumps(results, indent=2))
    if missed:
        raise Failure("; ".join(missed))


if __name__ == "__main__":
    try:
        main()
    except Failure as failure:
        sys.exit(f"FAILED: {failure}")
