# All targets of one cluster are taken to have the same job label, which begins with "muster".
# docs/monitoring.md says what to do about each alert.
groups:
  - name: muster-servers
    rules:
      - alert: MusterAgentDown
        expr: up{job=~"muster.*", node_id=""} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer."
      - alert: MusterNoLeader
        # A server that is down, or cannot check the scrape's token, has no series at all.
        expr: |
          max by (job) (muster_raft_leader) == 0
          or (count by (job) (up{job=~"muster.*"}) unless count by (job) (muster_raft_leader))
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: No server leads. Tasks keep running, but nothing can be changed or placed.
      - alert: MusterServerMissing
        expr: muster_raft_answering_servers < muster_raft_voters
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Only {{ $value }} servers answer the leader. See `muster server members`.
      - alert: MusterNoFailureTolerance
        expr: max by (job) (muster_raft_failure_tolerance == 0 and muster_raft_voters >= 3)
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: The cluster will stop if one more server fails. See `muster server members`.
      - alert: MusterBackupStale
        expr: time() - muster_backup_last_timestamp_seconds > 2 * muster_backup_interval_seconds
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has missed its backups. Its log says why."
      - alert: MusterVariablesKeyDiffers
        expr: muster_variables_keys_ok == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} lacks a key of the variables, or disagrees about them. Its log says which."
      - alert: MusterFrequentElections
        expr: max by (job) (changes(muster_raft_term[15m])) > 3
        labels: {severity: warning}
        annotations:
          summary: The leader keeps changing. Look at the network and the disks, or raise raft_multiplier.
      - alert: MusterPlannerStalled
        expr: muster_planner_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The planner on {{ $labels.instance }} does not answer.
      - alert: MusterRequestsTurnedAway
        expr: sum by (job, instance) (rate(muster_http_requests_total{code=~"429|503"}[5m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is overloaded or cannot reach a leader."

  - name: muster-certificates
    rules:
      # The servers renew a certificate by three fifths of its life, however short that is.
      - alert: MusterCertificateNotRenewed
        expr: |
          muster_certificate_expiry_timestamp_seconds - time()
          < clamp_max((muster_certificate_expiry_timestamp_seconds - muster_certificate_issued_timestamp_seconds) / 4, 92 * 86400)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The certificate of {{ $labels.instance }} has not been renewed. See `muster cluster status`.
      - alert: MusterCertificateExpiring
        expr: |
          muster_certificate_expiry_timestamp_seconds - time()
          < clamp_max((muster_certificate_expiry_timestamp_seconds - muster_certificate_issued_timestamp_seconds) / 12, 30 * 86400)
        labels: {severity: critical}
        annotations:
          summary: The certificate of {{ $labels.instance }} expires in {{ $value | humanizeDuration }}.
      - alert: MusterAuthorityExpiring
        expr: min by (job) (muster_authority_expiry_timestamp_seconds) - time() < 180 * 86400
        labels: {severity: warning}
        annotations:
          summary: The cluster's authority expires in {{ $value | humanizeDuration }}. Run `muster cluster rotate`.

  - name: muster-services
    rules:
      - alert: MusterServiceDown
        expr: max by (job, namespace, job_id, group) (muster_service_wanted > 0 and muster_service_healthy == 0)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No copy of {{ $labels.job_id }}.{{ $labels.group }} in {{ $labels.namespace }} is healthy.
      - alert: MusterServiceDegraded
        expr: |
          max by (job, namespace, job_id, group) (muster_service_wanted - muster_service_healthy > 0)
          unless on (job, namespace, job_id, group) (max_over_time(muster_service_healthy[5m]) == 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_id }}.{{ $labels.group }} in {{ $labels.namespace }} lacks {{ $value }} of its copies."
      - alert: MusterTaskKeepsFailing
        expr: sum by (job, namespace, job_id, group, task) (increase(muster_task_failures_total{kind="service"}[15m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: Task {{ $labels.task }} of {{ $labels.job_id }} in {{ $labels.namespace }} keeps failing.
      - alert: MusterTaskKilledForMemory
        expr: sum by (job, namespace, job_id, group, task) (increase(muster_task_oom_kills_total{kind="service"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Task {{ $labels.task }} of {{ $labels.job_id }} in {{ $labels.namespace }} was killed for lack of memory.

  - name: muster-machines
    rules:
      - alert: MusterNodeDiskFull
        expr: max by (job, pool, node) (muster_node_disk_full) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The disk of {{ $labels.node }} is full. It takes no work, and its tasks may lose their output.
      - alert: MusterNodeDiskFilling
        # A node keeps finished allocations until little is left, so a low level alone is no fault.
        expr: |
          max by (job, instance) (
            (muster_host_disk_available_bytes / muster_host_disk_bytes < 0.1 and predict_linear(muster_host_disk_available_bytes[1h], 4 * 3600) < 0)
            or (muster_host_disk_available_inodes / muster_host_disk_inodes < 0.1 and predict_linear(muster_host_disk_available_inodes[1h], 4 * 3600) < 0)
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The disk of {{ $labels.instance }} will be full within four hours.
      - alert: MusterServerDiskLow
        expr: muster_server_disk_available_bytes / muster_server_disk_bytes < 0.1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Only {{ $value | humanizePercentage }} of the disk of server {{ $labels.instance }} is free.
      - alert: MusterNodeQuarantined
        expr: max by (job, pool, node) (muster_node_quarantines) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }}, or one of its devices, is in quarantine. See `muster node quarantine`."
      - alert: MusterNodesNotScraped
        expr: count by (job) (up{job=~"muster.*", node_id!=""} == 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes cannot be scraped, so their tasks raise no alerts."

  - name: muster-work
    rules:
      - alert: MusterNodesDown
        expr: sum by (job, pool) (muster_nodes{status=~"down|disconnected"}) / sum by (job, pool) (muster_nodes) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the nodes of pool {{ $labels.pool }} are silent."
      - alert: MusterOutsideSystemInTrouble
        expr: muster_outside_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.system }} takes no work. The leader's /v1/agent/health says why."
      - alert: MusterGuaranteeNotMet
        expr: |
          (muster_queue_used or 0 * muster_queue_guaranteed) < 0.9 * muster_queue_guaranteed
          and muster_queue_demand >= muster_queue_guaranteed
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.queue }} asks for its guaranteed {{ $labels.resource }}, and does not get it."
      - alert: MusterOwedWorkWaits
        # For a queue that asks for less than its guarantee. The rule above is for one that asks for all of it.
        expr: |
          muster_queue_longest_wait_seconds > 900
          and on (job, partition, queue) (muster_queue_demand < muster_queue_guaranteed)
          unless on (job, partition, queue) (muster_queue_demand >= muster_queue_guaranteed)
        labels: {severity: warning}
        annotations:
          summary: Work in {{ $labels.queue }} has waited {{ $value | humanizeDuration }}, although it is within the queue's guarantee.
      - alert: MusterLongWait
        expr: muster_queue_longest_wait_seconds > 6 * 3600
        labels: {severity: info}
        annotations:
          summary: Work in {{ $labels.queue }} has waited {{ $value | humanizeDuration }}. See `muster queue status`.
      - alert: MusterEvictionChurn
        expr: |
          sum by (job, pool) (increase(muster_evictions_total[30m]))
          > clamp_min(0.5 * sum by (job, pool) (increase(muster_placements_total[30m])), 20)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Most of what starts in pool {{ $labels.pool }} does so by evicting other work.
