# Scrapes every server. With ACLs, add `authorization: {credentials_file: …}` with a token that has
# agent:read; with TLS, `scheme: https` and `tls_config`.
rule_files:
  - alerts.yml

scrape_configs:
  - job_name: muster
    scrape_interval: 15s
    metrics_path: /v1/metrics
    params:
      format: [prometheus]
    static_configs:
      - targets: ["127.0.0.1:4646"]
