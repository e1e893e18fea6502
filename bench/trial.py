#!/usr/bin/env python3
"""Three servers and three nodes under continuous submissions, with kills, partitions, pauses and restarts.

A round is one fault of each of those four kinds. No acknowledged write may be lost or unseen by a later read, no node
may run more than it holds, and no duplicate may outlive the fault.
"""

import argparse
import itertools
import json
import random
import shutil
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable

import harness
import testbed
from harness import Failure, Json, now, until
from testbed import NODE_CPU, NODE_MEMORY, Host, Testbed

SERVICES = {"web": 3, "api": 2, "db": 1}
SERVICE_MEMORY, BATCH_MEMORY = 250, 300
MAX_WAITING_BATCH_JOBS = 12
SECOND = 10**9


def job(name: str, kind: str, count: int, memory: int, seconds: float, **more: Json) -> Json:
    task = {
        "Name": "work",
        "Driver": "raw_exec",
        "Config": {"command": "/bin/sleep", "args": [str(seconds)]},
        "Resources": {"CPU": memory - 50, "MemoryMB": memory},
    }
    group = {
        "Name": "g",
        "Count": count,
        "Tasks": [task],
        "ReschedulePolicy": {"Unlimited": True, "Attempts": 0, "Delay": 5 * SECOND, "DelayFunction": "constant"},
        "Update": {"MaxParallel": 0} if kind == "service" else None,
    }
    return {"Job": {"ID": name, "Type": kind, "TaskGroups": [group], **more}}


def service(name: str, edition: int) -> Json:
    return job(name, "service", SERVICES[name], SERVICE_MEMORY, 100_000 + edition, Priority=70)


class Trial:
    def __init__(self, bed: Testbed, seed: int) -> None:
        self.bed, self.dice = bed, random.Random(seed)
        self.variables: list[str] = []  # acknowledged
        self.jobs: list[str] = []
        self.unfinished = 0
        self.counts: Counter[str] = Counter()
        self.problems: list[str] = []
        self.writing = True

    # -- What goes on all the time

    def keep(self, step: Callable[[int], None], pause: float) -> threading.Thread:
        def repeat() -> None:
            try:
                for number in itertools.takewhile(lambda _: self.writing, itertools.count()):
                    step(number)
                    time.sleep(pause)
            except Exception as error:
                self.problems.append(str(error) if isinstance(error, Failure) else repr(error))

        thread = threading.Thread(target=repeat, daemon=True)
        thread.start()
        return thread

    def write(self, path: str, body: Json) -> bool:
        status, text = random.choice(self.bed.hosts).ask("PUT", path, body, timeout=3)
        if status not in (0, 200, 503):
            raise Failure(f"PUT {path}: {status} {text[:200]!r}")
        self.counts["acknowledged writes" if status == 200 else "writes without an answer"] += 1
        return status == 200

    def write_variable(self, number: int) -> None:
        path = f"trial/{threading.get_ident()}-{number}"
        if self.write(f"/v1/var/{path}", {"Items": {"number": str(number)}}):
            self.variables.append(path)

    def submit_job(self, number: int) -> None:
        if number % 25 == 24:
            self.write("/v1/jobs", service(random.choice(list(SERVICES)), number))
        elif self.unfinished < MAX_WAITING_BATCH_JOBS:
            name = f"batch-{number}"
            if self.write("/v1/jobs", job(name, "batch", 1, BATCH_MEMORY, 1.5, Priority=20)):
                self.jobs.append(name)
                self.unfinished += 1
        else:
            status, text = random.choice(self.bed.servers).ask("GET", "/v1/evaluations?status=blocked", timeout=2)
            self.unfinished = len(json.loads(text)) if status == 200 else self.unfinished

    def read_latest(self, _: int) -> None:
        """Whoever answers at all has to show it, a leader that was deposed without knowing included."""
        for path in self.variables[-1:]:
            host = random.choice(self.bed.servers)
            status, _text = host.ask("GET", f"/v1/var/{path}", timeout=0.5)
            if status == 404:
                raise Failure(f"{host.name} does not show {path}, which had been acknowledged")
            self.counts["checked reads"] += status == 200

    def weigh_nodes(self, _: int) -> None:
        tasks = self.bed.tasks()
        for node in self.bed.nodes:
            own = [task for task in tasks if task.node == node.name]
            memory = sum(task.memory for task in own)
            if memory > NODE_MEMORY or sum(task.cpu for task in own) > NODE_CPU:
                raise Failure(f"{node.name} is over-committed: {own}")
            self.counts["samples of a full node"] += memory + SERVICE_MEMORY > NODE_MEMORY
        self.counts["samples with a duplicate"] += len({task.name for task in tasks}) < len(tasks)

    # -- Faults. Each returns with everything running and connected again

    def roles(self) -> tuple[Host, list[Host]]:
        leader = self.bed.leader()
        return leader, self.dice.sample([server for server in self.bed.servers if server is not leader], 2)

    def carry_on(self, servers: list[Host]) -> None:
        """These servers have to elect a leader and take writes."""
        self.bed.leader(servers)
        goal = len(self.variables) + 5
        self.wait("writes to go on", lambda: len(self.variables) >= goal)

    def busy_node(self) -> Host:
        names = [task.node for task in self.bed.tasks() if task.memory == SERVICE_MEMORY]
        return self.dice.choice([node for node in self.bed.nodes if node.name in names] or self.bed.nodes)

    def await_replacements(self, lost: Host, asking: Host) -> None:
        def is_down() -> bool:
            return any(n["Name"] == lost.name and n["Status"] == "down" for n in asking.get("/v1/nodes"))

        def run_elsewhere() -> bool:
            names = {task.name for task in self.bed.tasks() if task.memory == SERVICE_MEMORY and task.node != lost.name}
            return len(names) == sum(SERVICES.values())

        self.wait(f"{lost.name} to be down", is_down)
        self.wait("its services to be replaced", run_elsewhere)

    def kill_leader(self) -> None:
        leader, others = self.roles()
        leader.end(signal.SIGKILL)
        self.carry_on(others)
        leader.start()

    def kill_everything(self) -> None:
        for host in self.bed.hosts:
            host.end(signal.SIGKILL)
        for host in self.bed.hosts:
            host.start()

    def kill_node(self) -> None:
        node = self.busy_node()
        node.end(signal.SIGKILL)
        self.await_replacements(node, self.bed.leader())
        node.start()

    def kill_leader_and_its_disk(self) -> None:
        leader, others = self.roles()
        leader.end(signal.SIGKILL)
        shutil.rmtree(f"{leader.home}/data")
        self.carry_on(others)
        leader.start()

    def kill_follower_until_it_needs_a_snapshot(self) -> None:
        leader, (lagging, other) = self.roles()
        lagging.end(signal.SIGKILL)

        def snapshots_taken() -> int:
            with open(lagging.log) as log:
                return log.read().count("took in the leader's snapshot")

        def index(host: Host, kind: str) -> float:
            gauges = until("metrics", lambda: host.get("/v1/metrics")["Gauges"])
            return float(next(gauge["Value"] for gauge in gauges if gauge["Name"] == f"muster_raft_{kind}_index"))

        # Either of the others may lead by the time that it is back, so both must drop what it lacks.
        taken, known = snapshots_taken(), index(leader, "last")
        for edition in range(200):
            if min(index(leader, "snapshot"), index(other, "snapshot")) > known:
                break
            ballast = job("ballast", "batch", 1, 100, 0, ParameterizedJob={}, Meta={"x": "x" * (900_000 + edition)})
            leader.ask("PUT", "/v1/jobs", ballast)
        leader.ask("DELETE", "/v1/job/ballast?purge=true")
        self.wait("the log to be cut", lambda: min(index(leader, "purged"), index(other, "purged")) > known)
        lagging.start()
        self.wait("a snapshot", lambda: snapshots_taken() > taken)

    def cut_leader_from_servers(self) -> None:
        leader, others = self.roles()
        self.bed.cut([leader], others)
        self.carry_on(others)

    def cut_node(self) -> None:
        node = self.busy_node()
        self.bed.cut([node], self.bed.hosts)
        self.await_replacements(node, self.bed.leader())

    def cut_leader_and_node_from_the_rest(self) -> None:
        (leader, others), node = self.roles(), self.busy_node()
        self.bed.cut([leader, node], set(self.bed.hosts) - {leader, node})
        self.carry_on(others)
        self.await_replacements(node, others[0])

    def cut_what_the_leader_hears(self) -> None:
        leader, others = self.roles()
        for other in others:
            self.bed.mute(other, leader)
        self.carry_on(others)

    def cut_every_server_off(self) -> None:
        self.bed.cut(self.bed.servers, self.bed.servers)
        self.wait("no leader", lambda: not any(server.get("/v1/status/leader") for server in self.bed.servers))
        before = {task for task in self.bed.tasks() if task.memory == SERVICE_MEMORY}
        time.sleep(8)  # longer than a node may be silent
        self.bed.heal()
        self.carry_on(self.bed.servers)
        down = [node["Name"] for node in self.bed.leader().get("/v1/nodes") if node["Status"] != "ready"]
        if down or not before:
            raise Failure(f"the servers' absence was held against {down}, or stopped the services")

    def pause_leader(self) -> None:
        leader, others = self.roles()
        leader.signal(signal.SIGSTOP)
        self.carry_on(others)
        leader.signal(signal.SIGCONT)

    def pause_follower(self) -> None:
        leader, (paused, other) = self.roles()
        paused.signal(signal.SIGSTOP)
        time.sleep(2.5)
        self.carry_on([leader, other])
        paused.signal(signal.SIGCONT)

    def pause_node(self) -> None:
        node = self.busy_node()
        node.signal(signal.SIGSTOP)
        self.await_replacements(node, self.bed.leader())
        node.signal(signal.SIGCONT)

    def restart_one_by_one(self) -> None:
        for host in self.dice.sample(self.bed.hosts, len(self.bed.hosts)):
            host.end(signal.SIGTERM)
            host.start()
            self.wait(f"{host.name} to be back", lambda: host.get("/v1/agent/health"))

    # -- Checks

    def wait(self, what: str, check: Callable[[], Json]) -> None:
        until(what, lambda: self.problems or self.bed.quitters() or check(), 90, 0.1)
        if problems := self.problems + self.bed.quitters():
            raise Failure(problems[0])

    def is_whole(self) -> bool:
        leader = self.bed.leader()
        peers = leader.get("/v1/operator/raft/configuration")["Servers"]
        if [peer["Voter"] for peer in peers] != [True] * 3:
            raise Failure(f"the servers are {peers}")
        if (nodes := [node["Status"] for node in leader.get("/v1/nodes")]) != ["ready"] * 3:
            raise Failure(f"the nodes are {nodes}")
        allocations = [a for name in SERVICES for a in leader.get(f"/v1/job/{name}/allocations")]
        wanted = {(a["ID"], a["Name"]) for a in allocations if a["ClientStatus"] in ("pending", "running")}
        tasks = self.bed.tasks()
        real = {(task.allocation, task.name) for task in tasks if task.memory == SERVICE_MEMORY}
        if real != wanted or len({task.name for task in tasks}) != len(tasks) or len(real) != sum(SERVICES.values()):
            raise Failure(f"the servers want {sorted(wanted)}, and the nodes run {tasks}")
        return True

    def check_nothing_is_lost(self) -> None:
        variables, jobs = set(self.variables), set(self.jobs)

        def lacks(server: Host, query: str) -> set[str]:
            missing = variables - {variable["Path"] for variable in server.get(f"/v1/vars{query}")}
            return missing | jobs - {job["ID"] for job in server.get(f"/v1/jobs{query}")}

        (missing,) = until("a list", lambda: [lacks(self.dice.choice(self.bed.servers), "")])
        if missing:
            raise Failure(f"acknowledged, and lost: {sorted(missing)}")
        for server in self.bed.servers:
            self.wait(f"{server.name}'s own copy", lambda: not lacks(server, "?stale"))

    def run(self, rounds: int) -> None:
        for name in SERVICES:
            self.wait("a first write", lambda: self.write("/v1/jobs", service(name, 0)))
        self.wait("the cluster to form", self.is_whole)
        chores = [(self.write_variable, 0.2)] * 2 + [(self.submit_job, 0.3), (self.read_latest, 0.1)]
        threads = [self.keep(step, pause) for step, pause in [*chores, (self.weigh_nodes, 0.1)]]
        kinds = [[name for name in dir(self) if name.startswith(kind)] for kind in ("kill", "cut", "pause", "restart")]
        turns = [itertools.cycle(self.dice.sample(names, len(names))) for names in kinds]
        for number in range(1, rounds + 1):
            for name in [next(turn) for turn in turns]:
                print(f"round {number}: {name.replace('_', ' ')}", end="", flush=True)
                began = now()
                getattr(self, name)()
                self.bed.heal()
                self.wait("the cluster to be whole", self.is_whole)
                self.check_nothing_is_lost()
                print(f" ({now() - began:.0f} s)", flush=True)
        self.writing = False
        for thread in threads:
            thread.join()

        def batch_is_done() -> bool:
            jobs = [job for job in self.bed.leader().get("/v1/jobs") if job["ID"].startswith("batch")]
            undone = [job["ID"] for job in jobs if not job["JobSummary"]["Summary"]["g"]["Complete"]]
            if undone:
                raise Failure(f"these never ran to their end: {undone}")
            return True

        self.wait("the batch jobs", batch_is_done)
        self.check_nothing_is_lost()
        print(f"passed {rounds} rounds: " + ", ".join(f"{count} {what}" for what, count in sorted(self.counts.items())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="five meet every fault")
    parser.add_argument("--seed", type=int, default=1, help="chooses the order of the faults")
    parser.add_argument("--keep", action="store_true", help="keep the agents' logs and data")
    options = parser.parse_args()
    exe = harness.binary("muster")
    testbed.isolate()
    with harness.workdir(options.keep) as directory:
        bed = Testbed(exe, directory)
        try:
            Trial(bed, options.seed).run(options.rounds)
        except Failure as error:
            for host in bed.hosts:
                with open(host.log, errors="replace") as log:
                    print(f"\n--- end of {host.name}'s log\n" + "".join(log.readlines()[-12:]), end="", file=sys.stderr)
            sys.exit(f"FAILED: {error}")
        finally:
            bed.close()


if __name__ == "__main__":
    main()
