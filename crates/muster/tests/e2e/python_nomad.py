"""Submits, watches and stops a job through the python-nomad library. Takes the agent's port and a job file."""

import sys
from pathlib import Path

import nomad

client = nomad.Nomad(host="127.0.0.1", port=int(sys.argv[1]), timeout=60)
job = client.jobs.parse(Path(sys.argv[2]).read_text(), canonicalize=True)
name = job["ID"]
assert client.job.plan_job(name, {"Job": job}, diff=True)["Diff"]["Type"] == "Added"

stream, stop_streaming, events = client.event.stream.get_stream(topic={"Allocation": name}, index=1)
stream.daemon = True
stream.start()


def await_status(status):
    while True:
        for event in events.get(timeout=60).get("Events") or []:
            if event["Payload"]["Allocation"]["ClientStatus"] == status:
                return event["Key"]


evaluation = client.jobs.register_job({"Job": job})["EvalID"]
allocation = await_status("running")
assert client.evaluation.get_evaluation(evaluation)["Status"] == "complete"
assert [each["ID"] for each in client.job.get_allocations(name)] == [allocation]
assert name in client.jobs and client.job[name]["Status"] == "running"
assert client.allocation[allocation]["NodeID"] in client.nodes

client.job.deregister_job(name)
assert await_status("complete") == allocation
assert client.job[name]["Stop"]
stop_streaming.set()
print("stopped", allocation)
