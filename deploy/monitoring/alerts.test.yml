# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
tests:
  - name: the leader goes
    input_series:
      - {series: 'muster_raft_leader{job="muster", instance="a"}', values: 1x4 0x5}
      - {series: 'muster_raft_leader{job="muster", instance="b"}', values: 0x10}
    promql_expr_test:
      - {expr: 'ALERTS', eval_time: 4m, exp_samples: []}
      - expr: count by (alertname, alertstate) (ALERTS)
        eval_time: 7m
        exp_samples:
          - {labels: '{alertname="MusterNoLeader", alertstate="firing"}', value: 1}
  - name: a queue that holds nothing has no series for its use
    input_series:
      - {series: 'muster_queue_guaranteed{queue="root.starved", resource="gpu"}', values: 8x40}
      - {series: 'muster_queue_demand{queue="root.starved", resource="gpu"}', values: 8x40}
      - {series: 'muster_queue_guaranteed{queue="root.served", resource="gpu"}', values: 8x40}
      - {series: 'muster_queue_demand{queue="root.served", resource="gpu"}', values: 16x40}
      - {series: 'muster_queue_used{queue="root.served", resource="gpu"}', values: 8x40}
      - {series: 'muster_queue_guaranteed{queue="root.idle", resource="gpu"}', values: 8x40}
    promql_expr_test:
      - expr: count by (alertname, alertstate, queue) (ALERTS)
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="MusterGuaranteeNotMet", alertstate="firing", queue="root.starved"}', value: 1}
