openapi: 3.1.0
info:
  title: muster's own routes
  version: "1"
  license: {name: Apache-2.0, identifier: Apache-2.0}
  description: The routes that Nomad does not have. api.md lists the others, and has the limits.
servers:
  - url: http://127.0.0.1:4646/v1
security:
  - token: []
  - {}

paths:
  /queues:
    get:
      operationId: listQueues
      summary: Every queue, each followed by those below it
      description: Needs read-job in some namespace.
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {type: array, items: {$ref: '#/components/schemas/Queue'}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /queue/{queue}:
    get:
      operationId: readQueue
      summary: A queue's waiting and running work, up to 1,000 of each
      description: Needs read-job in some namespace.
      parameters:
        - {name: queue, in: path, required: true, schema: {type: string}}
        - {name: partition, in: query, schema: {type: string}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {$ref: '#/components/schemas/QueueStatus'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /queues/config:
    get:
      operationId: readQueueFile
      summary: The queues.yaml in force
      description: Needs operator read.
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {$ref: '#/components/schemas/QueueFile'}}}
        default: {$ref: '#/components/responses/Refusal'}
    put:
      operationId: applyQueueFile
      summary: Replace the tree with the text in Source
      description: Needs operator write.
      parameters:
        - {name: dry_run, in: query, schema: {type: boolean}}
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: '#/components/schemas/QueueFile'}}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {$ref: '#/components/schemas/QueuesApplied'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /runs:
    get:
      operationId: listRuns
      summary: Allocations as queues see them
      description: Needs read-job.
      parameters:
        - {name: namespace, in: query, schema: {type: string}}
        - {name: state, in: query, schema: {type: string}}
        - {name: queue, in: query, schema: {type: string}}
        - {name: job, in: query, schema: {type: string}}
        - {name: node, in: query, schema: {type: string}}
        - {name: prefix, in: query, schema: {type: string}}
        - {name: per_page, in: query, schema: {type: integer}}
        - {name: next_token, in: query, schema: {type: string}}
        - {name: index, in: query, schema: {type: integer}}
        - {name: wait, in: query, schema: {type: string}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {type: array, items: {$ref: '#/components/schemas/Run'}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /job/{job}/why:
    get:
      operationId: explainJob
      summary: What keeps a job waiting
      description: Needs read-job.
      parameters:
        - {name: job, in: path, required: true, schema: {type: string}}
        - {name: namespace, in: query, schema: {type: string}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {$ref: '#/components/schemas/Why'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /job/{job}/move:
    put:
      operationId: moveJob
      summary: Put a waiting job before another, or first
      description: Needs read-job, and operator write or the queue's adminacl.
      parameters:
        - {name: job, in: path, required: true, schema: {type: string}}
        - {name: namespace, in: query, schema: {type: string}}
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: '#/components/schemas/Move'}}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {$ref: '#/components/schemas/JobChanged'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /job/{job}/priority:
    put:
      operationId: setJobPriority
      summary: Change a job's priority without a new version
      description: Needs submit-job.
      parameters:
        - {name: job, in: path, required: true, schema: {type: string}}
        - {name: namespace, in: query, schema: {type: string}}
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: '#/components/schemas/Priority'}}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {$ref: '#/components/schemas/JobChanged'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /jobs/submit:
    put:
      operationId: submitJobs
      summary: Store several jobs together or not at all
      description: Needs submit-job.
      parameters:
        - {name: namespace, in: query, schema: {type: string}}
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: '#/components/schemas/Submission'}}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {$ref: '#/components/schemas/Submitted'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /job/{job}/progress:
    get:
      operationId: readProgress
      summary: How far a batch job has got
      description: Needs read-job. Of a job that has been collected, only the Ending is left.
      parameters:
        - {name: job, in: path, required: true, schema: {type: string}}
        - {name: namespace, in: query, schema: {type: string}}
        - {name: index, in: query, schema: {type: integer}}
        - {name: wait, in: query, schema: {type: string}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {$ref: '#/components/schemas/Progress'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /job/{job}/extend:
    put:
      operationId: extendJob
      summary: Lengthen a job's time limit
      description: Needs submit-job.
      parameters:
        - {name: job, in: path, required: true, schema: {type: string}}
        - {name: namespace, in: query, schema: {type: string}}
      requestBody:
        required: true
        content: {application/json: {schema: {type: object, properties: {By: {type: integer, description: Nanoseconds}}}}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {$ref: '#/components/schemas/JobChanged'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /job/{job}/cancel:
    put:
      operationId: cancelElements
      summary: Cancel elements of an array
      description: Needs submit-job.
      parameters:
        - {name: job, in: path, required: true, schema: {type: string}}
        - {name: namespace, in: query, schema: {type: string}}
      requestBody:
        required: true
        content: {application/json: {schema: {type: object, properties: {Indexes: {type: string}}}}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {$ref: '#/components/schemas/JobChanged'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /history:
    get:
      operationId: listHistory
      summary: What waits or runs, and then what has ended, the latest first
      description: Needs read-job. Times are RFC 3339 or nanoseconds. A filter may be repeated.
      parameters:
        - {name: namespace, in: query, schema: {type: string}}
        - {name: since, in: query, schema: {type: string}}
        - {name: until, in: query, schema: {type: string}}
        - {name: job, in: query, schema: {type: string}}
        - {name: name, in: query, schema: {type: string}}
        - {name: user, in: query, schema: {type: string}}
        - {name: queue, in: query, schema: {type: string}}
        - {name: pool, in: query, schema: {type: string}}
        - {name: node, in: query, schema: {type: string}}
        - {name: outcome, in: query, schema: {type: string}}
        - {name: per_page, in: query, schema: {type: integer}}
        - {name: next_token, in: query, schema: {type: string}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {type: array, items: {$ref: '#/components/schemas/PastRun'}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /usage:
    get:
      operationId: readPastUsage
      summary: What runs held and used within a period
      description: Needs read-job. by lists any of namespace, pool, queue and user.
      parameters:
        - {name: namespace, in: query, schema: {type: string}}
        - {name: by, in: query, schema: {type: string}}
        - {name: since, in: query, schema: {type: string}}
        - {name: until, in: query, schema: {type: string}}
        - {name: user, in: query, schema: {type: string}}
        - {name: queue, in: query, schema: {type: string}}
        - {name: pool, in: query, schema: {type: string}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {$ref: '#/components/schemas/UsageReport'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /allocation/{allocation}/release:
    put:
      operationId: releaseDisk
      summary: Delete a disk that was kept because a replacement could not take it over
      description: Needs purge-job in the job's namespace.
      parameters:
        - {name: allocation, in: path, required: true, schema: {type: string}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {type: object}}}
        default: {$ref: '#/components/responses/Refusal'}
  /kv/{key}:
    get:
      operationId: readKey
      summary: A key of muster's own store, or all that start so, in the shape of Consul's API
      description: Needs read on the variable nomad/kv/KEY. The key may contain slashes.
      parameters:
        - {name: key, in: path, required: true, schema: {type: string}}
        - {name: namespace, in: query, schema: {type: string}}
        - {name: recurse, in: query, description: Every key with this prefix, schema: {type: string}}
        - {name: keys, in: query, description: Only their names, schema: {type: string}}
        - {name: separator, in: query, description: Where to cut the names short, schema: {type: string}}
        - {name: raw, in: query, description: Only the value, schema: {type: string}}
      responses:
        '200':
          description: Done
          content:
            application/json:
              schema: {type: array, items: {oneOf: [{$ref: '#/components/schemas/KvPair'}, {type: string}]}}
            text/plain: {schema: {type: string}}
        '404': {description: There is no such key}
        default: {$ref: '#/components/responses/Refusal'}
    put:
      operationId: writeKey
      summary: Set a key to up to 512 KiB of text
      description: Needs write on the variable nomad/kv/KEY.
      parameters:
        - {name: key, in: path, required: true, schema: {type: string}}
        - {name: namespace, in: query, schema: {type: string}}
        - {name: cas, in: query, schema: {type: integer}}
        - {name: flags, in: query, schema: {type: integer}}
      requestBody:
        content: {text/plain: {schema: {type: string}}}
      responses:
        '200':
          description: False if cas did not match
          content: {application/json: {schema: {type: boolean}}}
        default: {$ref: '#/components/responses/Refusal'}
    delete:
      operationId: deleteKey
      summary: Delete a key, or all that start so
      description: Needs destroy on each variable nomad/kv/KEY.
      parameters:
        - {name: key, in: path, required: true, schema: {type: string}}
        - {name: namespace, in: query, schema: {type: string}}
        - {name: cas, in: query, schema: {type: integer}}
        - {name: recurse, in: query, description: Every key with this prefix, schema: {type: string}}
      responses:
        '200':
          description: False if cas did not match
          content: {application/json: {schema: {type: boolean}}}
        default: {$ref: '#/components/responses/Refusal'}
  /nodes/cheapest:
    get:
      operationId: listCheapestNodes
      summary: Nodes by what it would cost to empty them
      description: Needs node read.
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {type: array, items: {$ref: '#/components/schemas/VacancyCost'}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /operator/cluster:
    get:
      operationId: readCluster
      summary: The cluster's identity, and the nodes that it waits for or turns away
      description: Needs node read.
      responses:
        '200':
          description: Done
          content:
            application/json:
              schema:
                type: object
                properties:
                  ID: {type: string}
                  Recovering: {type: boolean}
                  AwaitedNodes: {type: array, items: {type: string}}
                  ForeignNodes:
                    type: array
                    items: {type: object, properties: {ID: {type: string}, Name: {type: string}, ClusterID: {type: string}}}
        default: {$ref: '#/components/responses/Refusal'}
  /operator/cluster/admit:
    put:
      operationId: admitNodes
      summary: Let nodes of another cluster join this one
      description: Needs a management token.
      requestBody:
        required: true
        content: {application/json: {schema: {type: object, properties: {NodeIDs: {type: array, items: {type: string}}}}}}
      responses:
        '200': {description: Done}
        default: {$ref: '#/components/responses/Refusal'}
  /orphans:
    get:
      operationId: listOrphans
      summary: The allocations that no job owns, as in Nomad's list of allocations
      description: Needs read-job.
      parameters:
        - {name: namespace, in: query, schema: {type: string}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {type: array, items: {type: object}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /orphans/release:
    put:
      operationId: releaseOrphans
      summary: Stop orphans and delete their directories
      description: Needs alloc-lifecycle in the namespace of each. One that has ended and holds the place of a job's copy needs Force.
      requestBody:
        required: true
        content: {application/json: {schema: {type: object, properties: {AllocIDs: {type: array, items: {type: string}}, Force: {type: boolean}}}}}
      responses:
        '200': {description: Done}
        default: {$ref: '#/components/responses/Refusal'}
  /quarantines:
    get:
      operationId: listQuarantines
      summary: The nodes and devices that are in quarantine
      description: Needs node read.
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {type: array, items: {$ref: '#/components/schemas/Quarantine'}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /quarantines/release:
    put:
      operationId: releaseQuarantine
      summary: End the quarantine of a node and its devices
      description: Needs node write.
      requestBody:
        required: true
        content: {application/json: {schema: {type: object, properties: {Node: {type: string}}}}}
      responses:
        '200': {description: Done}
        default: {$ref: '#/components/responses/Refusal'}
  /maintenance:
    get:
      operationId: listMaintenance
      summary: The windows of maintenance that have not ended
      description: Needs node read.
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {type: array, items: {$ref: '#/components/schemas/Maintenance'}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /maintenance/{window}:
    put:
      operationId: putMaintenance
      summary: Make or replace a window
      description: Needs node write. Only Nodes and End are required.
      parameters:
        - {name: window, in: path, required: true, schema: {type: string}}
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: '#/components/schemas/Maintenance'}}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {$ref: '#/components/schemas/Maintenance'}}}
        default: {$ref: '#/components/responses/Refusal'}
    delete:
      operationId: endMaintenance
      summary: End a window
      description: Needs node write.
      parameters:
        - {name: window, in: path, required: true, schema: {type: string}}
      responses:
        '200': {description: Done}
        default: {$ref: '#/components/responses/Refusal'}
  /trust:
    get:
      operationId: readTrust
      summary: The authorities, each agent's certificate, and the revoked agents
      description: Needs operator read.
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {$ref: '#/components/schemas/Trust'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /trust/authorities:
    get:
      operationId: readAuthorities
      summary: The certificates of the authorities that agents trust
      description: Needs no token.
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {$ref: '#/components/schemas/Authorities'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /trust/adopt:
    put:
      operationId: adoptAuthority
      summary: Give the servers the key of the authority that has signed their certificates
      description: Needs a management token.
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: '#/components/schemas/AuthorityKey'}}}
      responses:
        '200': {description: Done}
        default: {$ref: '#/components/responses/Refusal'}
  /trust/prepare:
    put:
      operationId: prepareAuthority
      summary: Begin a rotation, by having agents trust a second authority
      description: Needs a management token.
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: '#/components/schemas/AuthorityKey'}}}
      responses:
        '200': {description: Done}
        default: {$ref: '#/components/responses/Refusal'}
  /trust/activate/{authority}:
    put:
      operationId: activateAuthority
      summary: Let the prepared authority sign
      description: Needs a management token. 409 while an agent does not trust it; force overrules that for nodes.
      parameters:
        - {name: authority, in: path, required: true, schema: {type: string}}
        - {name: force, in: query, schema: {type: boolean}}
      responses:
        '200': {description: Done}
        default: {$ref: '#/components/responses/Refusal'}
  /trust/finish/{authority}:
    put:
      operationId: finishRotation
      summary: Retire the authority that signed before this one
      description: Needs a management token. 409 while an agent has an old certificate; force overrules that for nodes.
      parameters:
        - {name: authority, in: path, required: true, schema: {type: string}}
        - {name: force, in: query, schema: {type: boolean}}
      responses:
        '200': {description: Done}
        default: {$ref: '#/components/responses/Refusal'}
  /trust/lifetime:
    put:
      operationId: setCertificateLifetime
      summary: Set how long renewed certificates last
      description: Needs a management token.
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: '#/components/schemas/Lifetime'}}}
      responses:
        '200': {description: Done}
        default: {$ref: '#/components/responses/Refusal'}
  /trust/revoke/{agent}:
    put:
      operationId: revokeAgent
      summary: Void an agent's certificates
      description: Needs a management token. force takes a name that no node has.
      parameters:
        - {name: agent, in: path, required: true, schema: {type: string}}
        - {name: force, in: query, schema: {type: boolean}}
      responses:
        '200': {description: Done}
        default: {$ref: '#/components/responses/Refusal'}
  /trust/tokens:
    get:
      operationId: listJoinTokens
      summary: The join tokens that can still be used
      description: Needs a management token.
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {type: array, items: {$ref: '#/components/schemas/JoinToken'}}}}
        default: {$ref: '#/components/responses/Refusal'}
    put:
      operationId: createJoinToken
      summary: Make a join token
      description: Needs a management token.
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: '#/components/schemas/JoinTokenRequest'}}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {$ref: '#/components/schemas/JoinToken'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /trust/token/{token}:
    delete:
      operationId: deleteJoinToken
      summary: Delete a join token, by its id
      description: Needs a management token.
      parameters:
        - {name: token, in: path, required: true, schema: {type: string}}
      responses:
        '200': {description: Done}
        default: {$ref: '#/components/responses/Refusal'}
  /trust/join:
    put:
      operationId: joinNode
      summary: Trade a join token's secret for a node's certificate
      description: Needs no other token.
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: '#/components/schemas/EnrolRequest'}}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {$ref: '#/components/schemas/Enrolment'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /operator/rebalance:
    get:
      operationId: readRebalance
      summary: The rebalance that is under way, or this leader's last
      description: Needs operator read.
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {oneOf: [{$ref: '#/components/schemas/Rebalance'}, {type: 'null'}]}}}
        default: {$ref: '#/components/responses/Refusal'}
    delete:
      operationId: cancelRebalance
      summary: Begin no more moves
      description: Needs operator write.
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {oneOf: [{$ref: '#/components/schemas/Rebalance'}, {type: 'null'}]}}}
        default: {$ref: '#/components/responses/Refusal'}
  /operator/rebalance/plan:
    put:
      operationId: planRebalance
      summary: Work out moves, and make none
      description: Needs operator write.
      requestBody:
        required: true
        content: {application/json: {schema: {type: object, properties: {Goals: {type: object, properties: {Room: {type: boolean}, Empty: {type: boolean}, Spread: {type: boolean}}}, Pool: {type: string}, MaxMoves: {type: integer}}}}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {$ref: '#/components/schemas/Rebalance'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /operator/rebalance/start/{plan}:
    put:
      operationId: startRebalance
      summary: Carry a plan out
      description: Needs operator write. 404 if the plan is forgotten, and 409 while another is under way.
      parameters:
        - {name: plan, in: path, required: true, schema: {type: string}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {$ref: '#/components/schemas/Rebalance'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /what-if:
    put:
      operationId: whatIf
      summary: Who would start and who would be evicted, with and without a change
      description: Needs read-job in some namespace, and more for each kind of change. Horizon is in nanoseconds.
      requestBody:
        required: true
        content: {application/json: {schema: {type: object, properties: {Queues: {type: object, properties: {Source: {type: string}}}, AddNodes: {type: object, additionalProperties: {type: integer}}, RemoveNodes: {type: array, items: {type: string}}, Job: {type: object}, Horizon: {type: integer}}}}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {$ref: '#/components/schemas/Forecast'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /node/{node}/device:
    put:
      operationId: switchDevice
      summary: Keep new work off one device, or allow it again
      description: Needs node write.
      parameters:
        - {name: node, in: path, required: true, schema: {type: string}}
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: '#/components/schemas/DeviceSwitch'}}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {type: object}}}
        default: {$ref: '#/components/responses/Refusal'}
  /acl/disable:
    put:
      operationId: disableAcls
      summary: Turn access control off for the whole cluster
      description: Needs a management token. Refused while the leader's configuration sets acl.enabled.
      responses:
        '200':
          description: Done
        default: {$ref: '#/components/responses/Refusal'}
  /apps:
    get:
      operationId: listApps
      summary: The applications of Kubernetes pools
      description: Needs read-job in their namespace.
      parameters:
        - {name: pool, in: query, schema: {type: string}}
        - {name: queue, in: query, schema: {type: string}}
        - {name: prefix, in: query, schema: {type: string}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {type: array, items: {$ref: '#/components/schemas/App'}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /app/{app}:
    get:
      operationId: readApp
      summary: An application and its pods
      description: Needs read-job in its namespace.
      parameters:
        - {name: app, in: path, required: true, schema: {type: string}}
        - {name: pool, in: query, schema: {type: string}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {$ref: '#/components/schemas/AppStatus'}}}
        default: {$ref: '#/components/responses/Refusal'}
    delete:
      operationId: killApp
      summary: Delete an application's pods
      description: Needs read-job, and operator write or the queue's adminacl.
      parameters:
        - {name: app, in: path, required: true, schema: {type: string}}
        - {name: pool, in: query, schema: {type: string}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {$ref: '#/components/schemas/App'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /app/{app}/why:
    get:
      operationId: explainApp
      summary: What keeps an application waiting
      description: Needs read-job in its namespace.
      parameters:
        - {name: app, in: path, required: true, schema: {type: string}}
        - {name: pool, in: query, schema: {type: string}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {$ref: '#/components/schemas/Why'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /hpc:
    get:
      operationId: listBatchSystems
      summary: Slurm and PBS clusters and their pools, as last sampled
      description: Needs node read.
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {type: array, items: {$ref: '#/components/schemas/BatchSystem'}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /hpc/{system}/nodes:
    get:
      operationId: listBatchNodes
      summary: A batch system's machines
      description: Needs node read.
      parameters:
        - {name: system, in: path, required: true, schema: {type: string}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {type: array, items: {$ref: '#/components/schemas/BatchNode'}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /hpc/{system}/jobs:
    get:
      operationId: listOtherJobs
      summary: Its jobs that muster did not submit
      description: Needs node read.
      parameters:
        - {name: system, in: path, required: true, schema: {type: string}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {type: array, items: {$ref: '#/components/schemas/OtherJob'}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /overview:
    get:
      operationId: readTotals
      summary: How many jobs and copies are in each state
      description: Needs read-job.
      parameters:
        - {name: namespace, in: query, schema: {type: string}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {$ref: '#/components/schemas/Totals'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /overview/jobs:
    get:
      operationId: pageJobs
      summary: A page of jobs, the last submitted first
      description: Needs list-jobs.
      parameters:
        - {name: namespace, in: query, schema: {type: string}}
        - {name: job, in: query, schema: {type: string}}
        - {name: parent, in: query, schema: {type: string}}
        - {name: pool, in: query, schema: {type: string}}
        - {name: page, in: query, schema: {type: integer}}
        - {name: per_page, in: query, schema: {type: integer}}
        - {name: state, in: query, schema: {type: string}}
        - {name: queue, in: query, schema: {type: string}}
        - {name: search, in: query, schema: {type: string}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {$ref: '#/components/schemas/JobPage'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /overview/allocations:
    get:
      operationId: pageAllocations
      summary: A page of allocations, the newest first
      description: Needs read-job.
      parameters:
        - {name: namespace, in: query, schema: {type: string}}
        - {name: job, in: query, schema: {type: string}}
        - {name: node, in: query, schema: {type: string}}
        - {name: deployment, in: query, schema: {type: string}}
        - {name: dispatched, in: query, schema: {type: string}}
        - {name: page, in: query, schema: {type: integer}}
        - {name: per_page, in: query, schema: {type: integer}}
        - {name: state, in: query, schema: {type: string}}
        - {name: queue, in: query, schema: {type: string}}
        - {name: search, in: query, schema: {type: string}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {$ref: '#/components/schemas/AllocationPage'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /overview/services:
    get:
      operationId: pageServices
      summary: A page of services, those with a failing check first
      description: Needs read-job.
      parameters:
        - {name: namespace, in: query, schema: {type: string}}
        - {name: job, in: query, schema: {type: string}}
        - {name: page, in: query, schema: {type: integer}}
        - {name: per_page, in: query, schema: {type: integer}}
        - {name: state, in: query, schema: {type: string}}
        - {name: search, in: query, schema: {type: string}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {$ref: '#/components/schemas/ServicePage'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /overview/elements:
    get:
      operationId: mapElements
      summary: An array's elements by state, in up to 1,000 cells
      description: Needs read-job. from and to are positions, counted from 0.
      parameters:
        - {name: namespace, in: query, schema: {type: string}}
        - {name: from, in: query, schema: {type: integer}}
        - {name: to, in: query, schema: {type: integer}}
        - {name: job, in: query, required: true, schema: {type: string}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {$ref: '#/components/schemas/Elements'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /overview/nodes:
    get:
      operationId: listNodeLoads
      summary: Each node's capacity and what is allocated of it
      description: Needs node read.
      parameters:
        - {name: prefix, in: query, schema: {type: string}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {type: array, items: {$ref: '#/components/schemas/NodeLoad'}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /overview/pools:
    get:
      operationId: listPoolLoads
      summary: The same for each pool
      description: Needs node read.
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {type: array, items: {$ref: '#/components/schemas/PoolLoad'}}}}
        default: {$ref: '#/components/responses/Refusal'}
  /overview/usage:
    get:
      operationId: readUsage
      summary: Use and demand over time, of a queue and its children
      description: Needs read-job in some namespace.
      parameters:
        - {name: queue, in: query, schema: {type: string}}
        - {name: partition, in: query, schema: {type: string}}
        - {name: span, in: query, schema: {type: string}}
        - {name: resource, in: query, schema: {type: string}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {$ref: '#/components/schemas/Usage'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /overview/changes:
    get:
      operationId: awaitChange
      summary: The state's index, once anything has changed since index
      description: Needs any token.
      parameters:
        - {name: index, in: query, schema: {type: integer}}
        - {name: wait, in: query, schema: {type: string}}
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {$ref: '#/components/schemas/Change'}}}
        default: {$ref: '#/components/responses/Refusal'}
  /overview/rights:
    get:
      operationId: readRights
      summary: Who the caller is, and what it may do
      description: Needs nothing.
      responses:
        '200':
          description: Done
          content: {application/json: {schema: {$ref: '#/components/schemas/Rights'}}}
        default: {$ref: '#/components/responses/Refusal'}

components:
  securitySchemes:
    token: {type: apiKey, in: header, name: X-Nomad-Token}
  responses:
    Refusal:
      description: A sentence that names the cause
      content: {text/plain: {schema: {type: string}}}
  schemas:
    Time:
      description: Nanoseconds since 1970
      type: integer
      format: int64
    Amounts:
      description: By resource. memory and disk are in bytes; vcore, slack and gpu in thousandths
      type: object
      additionalProperties: {type: integer, format: int64}
    KvPair:
      type: object
      properties:
        Key: {type: string}
        Value: {type: [string, 'null'], description: In base64; null if it is empty}
        Flags: {type: integer}
        CreateIndex: {type: integer}
        ModifyIndex: {type: integer}
        LockIndex: {type: integer, description: Always 0}
    Queue:
      type: object
      properties:
        Partition: {type: string}
        Name: {type: string}
        Leaf: {type: boolean}
        Draining: {type: boolean}
        Created: {type: boolean}
        Guaranteed: {$ref: '#/components/schemas/Amounts'}
        Max: {$ref: '#/components/schemas/Amounts'}
        Used: {$ref: '#/components/schemas/Amounts'}
        Entitlement: {$ref: '#/components/schemas/Amounts'}
        Demand: {$ref: '#/components/schemas/Amounts'}
        RunningJobs: {type: integer}
        WaitingJobs: {type: integer}
        DecayedUsage: {type: [number, 'null']}
    Submission:
      type: object
      properties:
        Jobs: {type: array, items: {type: object, description: The body of a PUT to /jobs}}
        Numbered: {type: boolean, description: Each job's id gets a dash and a new number at its end}
        Cores: {type: number, description: "If not 0, each task's CPU is so many times mhz_per_core"}
    Submitted:
      type: object
      properties:
        Index: {type: integer}
        Jobs:
          type: array
          items: {type: object, properties: {ID: {type: string}, Namespace: {type: string}, EvalID: {type: string}, Warnings: {type: string}}}
    Progress:
      type: object
      properties:
        Ending: {enum: [succeeded, failed, stopped, null]}
        Failure: {type: string, description: Why it never started}
        Total: {type: integer}
        Waiting: {type: integer}
        Running: {type: integer}
        Succeeded: {type: integer}
        Failed:
          type: array
          items: {type: object, properties: {Cause: {type: string}, Count: {type: integer}, Indexes: {type: string}, Example: {type: string}}}
    PastRun:
      required: [ID, Namespace, Job, Name, Group, Copy, User, Queue, Pool, Submitted, Asked, Outcome]
      type: object
      properties:
        ID: {type: string}
        Namespace: {type: string}
        Job: {type: string}
        Name: {type: string}
        Group: {type: string}
        Number: {type: integer}
        OwnNumber: {type: integer}
        Copy: {type: integer}
        Elements: {type: string, description: "An element's index, or ranges of those that have not started"}
        GangSize: {type: integer}
        User: {type: string}
        Queue: {type: string}
        Pool: {type: string}
        Node: {type: string}
        Submitted: {$ref: '#/components/schemas/Time'}
        Started: {type: [integer, 'null']}
        Ended: {type: [integer, 'null']}
        Asked: {type: object, properties: {Cores: {type: number}, MemoryMB: {type: integer}, GPUs: {type: number}, TimeLimit: {type: [integer, 'null']}}}
        PeakMemory: {type: [integer, 'null'], description: Bytes}
        CPUTime: {type: [integer, 'null'], description: Nanoseconds}
        Outcome: {enum: [waiting, running, succeeded, failed, out-of-memory, timed-out, cancelled, preempted, requeued, lost]}
        ExitCode: {type: [integer, 'null']}
        Cause: {type: string}
    UsageReport:
      type: object
      properties:
        Since: {$ref: '#/components/schemas/Time'}
        Until: {$ref: '#/components/schemas/Time'}
        Rows:
          type: array
          items:
            type: object
            properties:
              Key: {type: object, additionalProperties: {type: string}}
              Totals:
                type: object
                description: >-
                  Runs, WaitSeconds and LongestWaitSeconds, of the runs that started in the period. GPUSeconds, CoreSeconds and
                  MemoryMBSeconds, of what was asked for. CPUSeconds of MeasuredCoreSeconds, and PeakMBSeconds of MeasuredMBSeconds,
                  for the runs that were measured.
                additionalProperties: {type: number}
    QueueStatus:
      type: object
      properties:
        Queue: {$ref: '#/components/schemas/Queue'}
        Pending: {type: array, items: {$ref: '#/components/schemas/Waiting'}}
        Running: {type: array, items: {$ref: '#/components/schemas/Holding'}}
        Victims: {type: array, items: {$ref: '#/components/schemas/Run'}}
    Waiting:
      type: object
      properties:
        Namespace: {type: string}
        JobID: {type: string}
        Queue: {type: string}
        Priority: {type: integer}
        Copies: {type: integer}
        Asks: {$ref: '#/components/schemas/Amounts'}
        Since: {$ref: '#/components/schemas/Time'}
        Reason: {type: string}
        Reserved: {type: boolean}
        ExpectedStart: {oneOf: [{$ref: '#/components/schemas/Time'}, {type: 'null'}]}
    Holding:
      type: object
      properties:
        Namespace: {type: string}
        JobID: {type: string}
        Queue: {type: string}
        Runs: {type: integer}
        Holds: {$ref: '#/components/schemas/Amounts'}
        Until: {oneOf: [{$ref: '#/components/schemas/Time'}, {type: 'null'}]}
    Run:
      type: object
      properties:
        ID: {type: string}
        Name: {type: string}
        Namespace: {type: string}
        JobID: {type: string}
        Queue: {type: string}
        NodeID: {type: string}
        State: {enum: [launching, running, stopping, orphaned, succeeded, failed, killed, lost]}
        Description: {type: string}
        CreateTime: {$ref: '#/components/schemas/Time'}
    Why:
      type: object
      properties:
        Queue: {type: string}
        Blocker: {enum: [nothing, dependency, queue-limit, line, constraint, shortfall, delay]}
        Reason: {type: string}
        Ahead: {type: [integer, 'null']}
        Holders: {type: array, items: {$ref: '#/components/schemas/Holding'}}
        Remedy: {type: string}
        ExpectedStart: {oneOf: [{$ref: '#/components/schemas/Time'}, {type: 'null'}]}
    QueueFile:
      type: object
      properties:
        Name: {type: string}
        Source: {type: string}
        ModifyIndex: {type: integer}
    QueuesApplied:
      type: object
      properties:
        Warnings: {type: array, items: {type: string}}
        Before: {type: array, items: {$ref: '#/components/schemas/Queue'}}
        After: {type: array, items: {$ref: '#/components/schemas/Queue'}}
        Index: {type: integer}
    Move:
      type: object
      properties:
        Before: {type: string}
        First: {type: boolean}
    Priority:
      type: object
      properties:
        Priority: {type: integer}
    JobChanged:
      type: object
      properties:
        EvalID: {type: string}
        EvalCreateIndex: {type: integer}
        JobModifyIndex: {type: integer}
        Warnings: {type: string}
        Index: {type: integer}
    VacancyCost:
      type: object
      properties:
        ID: {type: string}
        Name: {type: string}
        Controllers: {type: integer}
        Runs: {type: integer}
        Priority: {type: number}
        MeanRunningSeconds: {type: integer}
    DeviceSwitch:
      type: object
      properties:
        ID: {type: string}
        Disabled: {type: boolean}
    App:
      type: object
      properties:
        ID: {type: string}
        Pool: {type: string}
        Namespace: {type: string}
        State: {type: string}
        Queue: {type: [string, 'null']}
        User: {type: string}
        CreateTime: {$ref: '#/components/schemas/Time'}
        Running: {type: integer}
        Used: {$ref: '#/components/schemas/Amounts'}
        Waiting: {type: integer}
        Asks: {$ref: '#/components/schemas/Amounts'}
    AppStatus:
      type: object
      properties:
        App: {$ref: '#/components/schemas/App'}
        Tasks: {type: array, items: {$ref: '#/components/schemas/AppTask'}}
        Why: {$ref: '#/components/schemas/Why'}
    AppTask:
      type: object
      properties:
        Namespace: {type: string}
        Name: {type: string}
        State: {enum: [held, waiting, reserved, placed, admitted, bound, stopping]}
        Node: {type: string}
        Priority: {type: integer}
        Gang: {type: string}
        Placeholder: {type: boolean}
        Request: {$ref: '#/components/schemas/Amounts'}
        CreateTime: {$ref: '#/components/schemas/Time'}
        Reason: {type: string}
    BatchSystem:
      type: object
      properties:
        Name: {type: string}
        Kind: {type: string}
        Trouble: {type: string}
        SampleTime: {oneOf: [{$ref: '#/components/schemas/Time'}, {type: 'null'}]}
        Pools: {type: array, items: {$ref: '#/components/schemas/BatchPool'}}
    BatchPool:
      type: object
      properties:
        Name: {type: string}
        Partition: {type: string}
        Description: {type: string}
        Virtual: {type: boolean}
        DefaultCompute: {type: boolean}
        DefaultAuxiliary: {type: boolean}
        Nodes: {type: integer}
        NodesInService: {type: integer}
        SlotKind: {enum: [cpu, cuda, rocm]}
        Slots: {type: integer}
        SlotsUsed: {type: integer}
        Queued: {type: integer}
        Running: {type: integer}
        OthersQueued: {type: integer}
        OthersRunning: {type: integer}
    BatchNode:
      type: object
      properties:
        ID: {type: string}
        Name: {type: string}
        Pools: {type: array, items: {type: string}}
        Partitions: {type: array, items: {type: string}}
        State: {type: string}
        Reason: {type: string}
        InService: {type: boolean}
        Excluded: {type: boolean}
        Total: {$ref: '#/components/schemas/Size'}
        Used: {$ref: '#/components/schemas/Size'}
        GPUType: {type: string}
        BusyGPUs: {type: array, items: {type: integer}}
    Size:
      type: object
      properties:
        CPUs: {type: integer}
        MemoryMB: {type: integer}
        GPUs: {type: integer}
    OtherJob:
      type: object
      properties:
        ID: {type: string}
        Name: {type: string}
        User: {type: string}
        Pool: {type: string}
        State: {type: string}
        Queued: {type: boolean}
        SubmitTime: {$ref: '#/components/schemas/Time'}
        Slots: {type: integer}
    Totals:
      type: object
      properties:
        Jobs: {type: object, additionalProperties: {type: integer}}
        Copies: {type: object, additionalProperties: {type: integer}}
    JobPage:
      type: object
      properties:
        Page: {type: integer}
        Total: {type: integer}
        States: {type: object, additionalProperties: {type: integer}}
        Rows: {type: array, items: {$ref: '#/components/schemas/JobRow'}}
    JobRow:
      type: object
      properties:
        ID: {type: string}
        Namespace: {type: string}
        Name: {type: string}
        Type: {type: string}
        State: {enum: [waiting, running, succeeded, failed, stopped]}
        Queue: {type: string}
        NodePool: {type: string}
        Priority: {type: integer}
        Gang: {type: boolean}
        Periodic: {type: boolean}
        Parameterized: {type: boolean}
        SubmitTime: {$ref: '#/components/schemas/Time'}
        Copies: {type: object, additionalProperties: {type: integer}}
    AllocationPage:
      type: object
      properties:
        Page: {type: integer}
        Total: {type: integer}
        States: {type: object, additionalProperties: {type: integer}}
        Rows: {type: array, items: {$ref: '#/components/schemas/AllocationRow'}}
    AllocationRow:
      type: object
      properties:
        ID: {type: string}
        Name: {type: string}
        Namespace: {type: string}
        JobID: {type: string}
        JobVersion: {type: integer}
        Queue: {type: string}
        NodeID: {type: string}
        NodeName: {type: string}
        State: {type: string}
        Description: {type: string}
        Canary: {type: boolean}
        Healthy: {type: [boolean, 'null']}
        Restarts: {type: integer}
        CreateTime: {$ref: '#/components/schemas/Time'}
        BatchJob: {oneOf: [{$ref: '#/components/schemas/BatchJob'}, {type: 'null'}]}
    ServicePage:
      type: object
      properties:
        Page: {type: integer}
        Total: {type: integer}
        States: {type: object, additionalProperties: {type: integer}}
        Rows: {type: array, items: {$ref: '#/components/schemas/ServiceRow'}}
    ServiceRow:
      type: object
      properties:
        Name: {type: string}
        Namespace: {type: string}
        State: {enum: [healthy, degraded, unhealthy]}
        Instances: {type: integer}
        Healthy: {type: integer}
        Jobs: {type: array, items: {type: string}, description: Up to 20}
        Tags: {type: array, items: {type: string}, description: Up to 20}
    Elements:
      type: object
      properties:
        Total: {type: integer}
        States: {type: object, additionalProperties: {type: integer}, description: 'succeeded, failed, cancelled, running and waiting'}
        Causes:
          type: array
          items: {type: object, properties: {Cause: {type: string}, Count: {type: integer}, Named: {type: integer}, Indexes: {type: string, description: The first Named of them}, Example: {type: [string, 'null']}}}
        From: {type: integer}
        To: {type: integer}
        Step: {type: integer}
        Cells:
          type: array
          description: First and Last are indexes. Cause and Allocation are given if Step is 1.
          items: {type: object, properties: {First: {type: integer}, Last: {type: integer}, States: {type: object, additionalProperties: {type: integer}}, Cause: {type: [string, 'null']}, Allocation: {type: [string, 'null']}}}
    BatchJob:
      type: object
      properties:
        System: {type: string}
        Pool: {type: string}
        ID: {type: string}
        User: {type: string}
        Directory: {type: string}
        Phase: {type: string}
        Status: {type: string}
        Nodes: {type: array, items: {type: string}}
        Rank: {type: integer}
        Ranks: {type: integer}
        RanksStarted: {type: integer}
        StderrTail: {type: string}
    NodeLoad:
      type: object
      properties:
        ID: {type: [string, 'null']}
        Name: {type: string}
        Pool: {type: string}
        System: {type: [string, 'null']}
        State: {type: string}
        Runs: {type: [integer, 'null']}
        Used: {$ref: '#/components/schemas/Amounts'}
        Capacity: {$ref: '#/components/schemas/Amounts'}
    PoolLoad:
      type: object
      properties:
        Name: {type: string}
        System: {type: [string, 'null']}
        States: {type: object, additionalProperties: {type: integer}}
        Used: {$ref: '#/components/schemas/Amounts'}
        Capacity: {$ref: '#/components/schemas/Amounts'}
    Usage:
      type: object
      properties:
        Step: {type: integer}
        Times: {type: array, items: {$ref: '#/components/schemas/Time'}}
        Queues: {type: array, items: {$ref: '#/components/schemas/UsageSeries'}}
    UsageSeries:
      type: object
      properties:
        Name: {type: string}
        Used: {type: array, items: {type: integer}}
        Demand: {type: array, items: {type: integer}}
    Change:
      type: object
      properties:
        Index: {type: integer}
    Rights:
      type: object
      properties:
        ACL: {type: boolean}
        User: {type: [string, 'null']}
        Refusal: {type: [string, 'null']}
        Management: {type: boolean}
        Node: {type: [string, 'null']}
        Operator: {type: [string, 'null']}
        Namespaces: {type: object, additionalProperties: {type: array, items: {type: string}}}
    Quarantine:
      type: object
      properties:
        Node: {type: string}
        Device: {type: string, description: Empty for the whole node}
        Reason: {type: string}
        Since: {type: string, format: date-time}
        TrialTime: {type: string, format: date-time}
        OnTrial: {type: boolean}
    Maintenance:
      type: object
      required: [Nodes, End]
      properties:
        Name: {type: string}
        Nodes: {type: array, items: {type: string}}
        Start: {type: string, format: date-time}
        End: {type: string, format: date-time}
        Queue: {type: string, description: Empty for nobody}
        Lead: {type: integer, description: In nanoseconds}
        Evict: {type: boolean}
        Reason: {type: string}
    Rebalance:
      type: object
      properties:
        ID: {type: string}
        Stage: {enum: [planned, moving, done, dropped]}
        Moves: {type: array, items: {$ref: '#/components/schemas/Move'}}
    Move:
      type: object
      properties:
        Namespace: {type: string}
        Name: {type: string}
        From: {type: string}
        To: {type: string}
        Purpose: {type: string}
        Stage: {enum: [planned, moving, done, dropped]}
    Forecast:
      type: object
      properties:
        From: {$ref: '#/components/schemas/Time'}
        Until: {$ref: '#/components/schemas/Time'}
        CutShort: {type: boolean}
        Warnings: {type: array, items: {type: string}}
        Work: {type: array, items: {$ref: '#/components/schemas/Prospect'}}
    Prospect:
      type: object
      properties:
        Namespace: {type: string}
        Name: {type: string}
        Queue: {type: string}
        AsIs: {$ref: '#/components/schemas/Fate'}
        WithChange: {$ref: '#/components/schemas/Fate'}
    Fate:
      description: The counts are of allocations or pods
      type: object
      properties:
        Started: {type: integer}
        FirstStart: {type: [integer, 'null']}
        LastStart: {type: [integer, 'null']}
        Evicted: {type: integer}
        FirstEviction: {type: [integer, 'null']}
        Waiting: {type: integer}
    Trust:
      type: object
      properties:
        Authorities: {type: array, items: {$ref: '#/components/schemas/Authority'}}
        Lifetime: {type: integer, format: int64, description: Nanoseconds}
        Trouble: {type: string, description: Why the servers cannot issue certificates}
        Agents: {type: array, items: {$ref: '#/components/schemas/AgentCertificate'}}
        Revoked: {type: array, items: {$ref: '#/components/schemas/Revocation'}}
    Authority:
      type: object
      properties:
        ID: {type: string, description: The SHA-256 of its certificate}
        State: {enum: [signing, next, previous]}
        Expiry: {$ref: '#/components/schemas/Time'}
    AgentCertificate:
      type: object
      properties:
        Name: {type: string}
        Role: {enum: [server, node]}
        State: {enum: [ok, unheard, expired, revoked, lacks the next authority, from another authority]}
        Authority: {type: string}
        Expiry: {type: [integer, 'null']}
    Revocation:
      type: object
      properties:
        Agent: {type: string}
        Time: {$ref: '#/components/schemas/Time'}
    Authorities:
      type: object
      properties:
        Certificates: {type: string, description: In PEM form}
    AuthorityKey:
      type: object
      properties:
        Certificate: {type: string, description: In PEM form}
        Key: {type: string, description: In PEM form}
    Lifetime:
      type: object
      properties:
        Lifetime: {type: integer, format: int64, description: Nanoseconds}
    JoinTokenRequest:
      type: object
      properties:
        TTL: {type: integer, format: int64, description: Nanoseconds}
        Uses: {type: integer}
        Pool: {type: string}
        Node: {type: string, description: The only node that it admits}
    JoinToken:
      type: object
      properties:
        ID: {type: string}
        Secret: {type: string, description: Empty in lists}
        Authority: {type: string}
        Region: {type: string}
        Expiry: {$ref: '#/components/schemas/Time'}
        UsesLeft: {type: integer}
        Pool: {type: string}
        Node: {type: string}
    EnrolRequest:
      type: object
      properties:
        Secret: {type: string}
        Node: {type: string}
        Address: {type: string, description: The IP address that the node will listen on}
        PublicKey: {type: string, description: In PEM form}
    Enrolment:
      type: object
      properties:
        Certificate: {type: string, description: In PEM form}
        Authorities: {type: string, description: In PEM form}
        Pool: {type: string}
        Datacenter: {type: string}
        Servers: {type: array, items: {type: string}}
