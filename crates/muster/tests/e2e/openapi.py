"""Checks an agent's answers against the OpenAPI description: every field that it names or requires, and no other.

Takes the description, the agent's address, and NAME=VALUE for parameters of paths. Routes with other parameters are
left out. `batch=` names the job for what only batch jobs have.
Prints the operations that it checked.
"""

import json
import sys
import urllib.request
from pathlib import Path

import jsonschema
import openapi_spec_validator
import yaml

description = yaml.safe_load(Path(sys.argv[1]).read_text())
openapi_spec_validator.validate(description)
names = dict(argument.split("=") for argument in sys.argv[3:])
BODIES = {"applyQueueFile": {"Source": "partitions: [{queues: [{name: a}]}]"}, "moveJob": {"First": True}}
BODIES["setJobPriority"] = {"Priority": 70}
BODIES |= {"whatIf": {}, "planRebalance": {"Goals": {"Empty": True}}}

for schema in description["components"]["schemas"].values():
    if "properties" in schema:
        schema |= {"required": schema.get("required", list(schema["properties"])), "additionalProperties": False}

for path, operations in description["paths"].items():
    for method, operation in operations.items():
        name = operation["operationId"]
        wanted = {each["name"] for each in operation.get("parameters", []) if each["in"] == "path"}
        if any(each["in"] == "query" and each.get("required") for each in operation.get("parameters", [])):
            continue
        own = names | {"job": names["batch"]} if name == "readProgress" and "batch" in names else names
        if wanted <= names.keys() and (method == "get" or name in BODIES):
            url = f"http://{sys.argv[2]}/v1{path.format(**own)}?dry_run=true"
            body = json.dumps(BODIES[name]).encode() if name in BODIES else None
            answer = json.load(urllib.request.urlopen(urllib.request.Request(url, body, method=method.upper())))
            schema = operation["responses"]["200"]["content"]["application/json"]["schema"]
            jsonschema.validate(answer, schema | {"components": description["components"]})
            print(name)
