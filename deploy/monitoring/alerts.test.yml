# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
tests:
  - name: the leader goes
    interval: 1m
    input_series:
      - {series: 'muster_raft_leader{job="muster", instance="a"}', values: 1x4 0x5}
      - {series: 'muster_raft_leader{job="muster", instance="b"}', values: 0x10}
    alert_rule_test:
      - {alertname: MusterNoLeader, eval_time: 4m, exp_alerts: []}
      - alertname: MusterNoLeader
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: muster, severity: critical}
            exp_annotations:
              summary: No server leads. Tasks keep running, but nothing can be changed or placed.
  - name: a queue that holds nothing has no series for its use
    interval: 1m
    input_series:
      - {series: 'muster_queue_guaranteed{queue="root.starved", resource="gpu"}', values: 8x40}
      - {series: 'muster_queue_demand{queue="root.starved", resource="gpu"}', values: 8x40}
      - {series: 'muster_queue_guaranteed{queue="root.served", resource="gpu"}', values: 8x40}
      - {series: 'muster_queue_demand{queue="root.served", resource="gpu"}', values: 16x40}
      - {series: 'muster_queue_used{queue="root.served", resource="gpu"}', values: 8x40}
      - {series: 'muster_queue_guaranteed{queue="root.idle", resource="gpu"}', values: 8x40}
    alert_rule_test:
      - alertname: MusterGuaranteeNotMet
        eval_time: 35m
        exp_alerts:
          - exp_labels: {queue: root.starved, resource: gpu, severity: warning}
            exp_annotations:
              summary: root.starved asks for its guaranteed gpu, and does not get it.
