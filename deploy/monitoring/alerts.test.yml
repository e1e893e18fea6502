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
  - name: a certificate of two hours that is renewed as late as can be
    interval: 1m
    input_series:
      - {series: 'muster_certificate_issued_timestamp_seconds', values: 0x71 4320x71 8640x71}
      - {series: 'muster_certificate_expiry_timestamp_seconds', values: 7200x71 11520x71 15840x71}
    promql_expr_test:
      - expr: &firing group by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 71m
        exp_samples: []
      - expr: *firing
        eval_time: 143m
        exp_samples: []
      - expr: *firing
        eval_time: 215m
        exp_samples: []
  - name: one that is not
    interval: 1m
    input_series:
      - {series: 'muster_certificate_issued_timestamp_seconds', values: 0x120}
      - {series: 'muster_certificate_expiry_timestamp_seconds', values: 7200x120}
    promql_expr_test:
      - expr: *firing
        eval_time: 89m
        exp_samples: []
      - expr: *firing
        eval_time: 100m
        exp_samples:
          - {labels: '{alertname="MusterCertificateNotRenewed"}', value: 1}
      - expr: *firing
        eval_time: 111m
        exp_samples:
          - {labels: '{alertname="MusterCertificateNotRenewed"}', value: 1}
          - {labels: '{alertname="MusterCertificateExpiring"}', value: 1}
  - name: a certificate of a year, with 100 days left
    interval: 1m
    input_series:
      - {series: 'muster_certificate_issued_timestamp_seconds', values: -22896000x10}
      - {series: 'muster_certificate_expiry_timestamp_seconds', values: 8640000x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: []
  - name: with 60 days left
    interval: 1m
    input_series:
      - {series: 'muster_certificate_issued_timestamp_seconds', values: -26352000x10}
      - {series: 'muster_certificate_expiry_timestamp_seconds', values: 5184000x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="MusterCertificateNotRenewed"}', value: 1}
  - name: with 29 days left
    interval: 1m
    input_series:
      - {series: 'muster_certificate_issued_timestamp_seconds', values: -29030400x10}
      - {series: 'muster_certificate_expiry_timestamp_seconds', values: 2505600x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="MusterCertificateNotRenewed"}', value: 1}
          - {labels: '{alertname="MusterCertificateExpiring"}', value: 1}
  - name: a certificate of five years, with one left
    interval: 1m
    input_series:
      - {series: 'muster_certificate_issued_timestamp_seconds', values: -126144000x10}
      - {series: 'muster_certificate_expiry_timestamp_seconds', values: 31536000x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: []
  - name: hourly backups that stop after the second
    interval: 1m
    input_series:
      - {series: 'muster_backup_interval_seconds', values: 3600x240}
      - {series: 'muster_backup_last_timestamp_seconds', values: 0x59 3600x180}
    promql_expr_test:
      - expr: *firing
        eval_time: 179m
        exp_samples: []
      - expr: *firing
        eval_time: 200m
        exp_samples:
          - {labels: '{alertname="MusterBackupStale"}', value: 1}
  - name: a service stays down while another server takes the lead
    interval: 1m
    input_series:
      - {series: 'muster_service_wanted{instance="a", job_id="web"}', values: 2x3 stale}
      - {series: 'muster_service_healthy{instance="a", job_id="web"}', values: 0x3 stale}
      - {series: 'muster_service_wanted{instance="b", job_id="web"}', values: _x4 2x30}
      - {series: 'muster_service_healthy{instance="b", job_id="web"}', values: _x4 0x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="MusterServiceDown"}', value: 1}
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="MusterServiceDown"}', value: 1}
  - name: a service that is down is not also degraded
    interval: 1m
    input_series:
      - {series: 'muster_service_wanted', values: 1x30}
      - {series: 'muster_service_healthy', values: 0x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="MusterServiceDown"}', value: 1}
  - name: a crash loop that moves from node to node, and batch work that fails
    interval: 1m
    input_series:
      - {series: 'muster_task_failures_total{kind="service", instance="a"}', values: 0 1x15 stale}
      - {series: 'muster_task_failures_total{kind="service", instance="b"}', values: _x3 0 1x15 stale}
      - {series: 'muster_task_failures_total{kind="service", instance="c"}', values: _x6 0 2x15 stale}
      - {series: 'muster_task_failures_total{kind="batch"}', values: 0+50x40}
      - {series: 'muster_task_oom_kills_total{kind="batch"}', values: 0+5x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples: []
      - expr: *firing
        eval_time: 9m
        exp_samples:
          - {labels: '{alertname="MusterTaskKeepsFailing"}', value: 1}
      - expr: *firing
        eval_time: 40m
        exp_samples: []
  - name: one kill for memory
    interval: 1m
    input_series:
      - {series: 'muster_task_oom_kills_total{kind="service"}', values: _x5 0 1x15 stale}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: []
      - expr: *firing
        eval_time: 7m
        exp_samples:
          - {labels: '{alertname="MusterTaskKilledForMemory"}', value: 1}
      - expr: *firing
        eval_time: 30m
        exp_samples: []
  - name: a disk that is low but steady, and then fills
    interval: 1m
    input_series:
      - {series: 'muster_host_disk_bytes', values: 1000x120}
      - {series: 'muster_host_disk_available_bytes', values: 90x60 90-1x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 60m
        exp_samples: []
      - expr: *firing
        eval_time: 119m
        exp_samples:
          - {labels: '{alertname="MusterNodeDiskFilling"}', value: 1}
  - name: owed work waits only where the whole demand is within the guarantee
    interval: 1m
    input_series:
      - {series: 'muster_queue_guaranteed{queue="a", resource="gpu"}', values: 8x20}
      - {series: 'muster_queue_demand{queue="a", resource="gpu"}', values: 2x20}
      - {series: 'muster_queue_guaranteed{queue="a", resource="memory"}', values: 8x20}
      - {series: 'muster_queue_demand{queue="a", resource="memory"}', values: 9x17 4x3}
      - {series: 'muster_queue_longest_wait_seconds{queue="a"}', values: 0+60x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 17m
        exp_samples: []
      - expr: *firing
        eval_time: 19m
        exp_samples:
          - {labels: '{alertname="MusterOwedWorkWaits"}', value: 1}
