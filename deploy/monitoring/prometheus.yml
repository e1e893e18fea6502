# Scrapes every server, and every node by way of a server. Put your own addresses in place of 127.0.0.1:4646.
#
# With ACLs, add `authorization: {credentials_file: …}` with a token that has agent:read. With TLS, add
# `scheme: https` and `tls_config`. The entry under http_sd_configs needs the same token and tls_config.
rule_files:
  - alerts.yml

scrape_configs:
  - job_name: muster
    scrape_interval: 15s
    metrics_path: /v1/metrics
    params:
      format: [prometheus]
      type: [server] # a server that is also a node would otherwise count twice
    static_configs:
      - targets: ["127.0.0.1:4646"] # every server

  - job_name: muster-nodes
    scrape_interval: 15s
    metrics_path: /v1/client/metrics
    sample_limit: 10000
    http_sd_configs:
      - url: http://127.0.0.1:4646/v1/nodes/targets # one name for all servers, such as a load balancer's
        refresh_interval: 30s
    relabel_configs:
      # A target is a node's id. Ask the server that listed it.
      - {source_labels: [__address__], target_label: __param_node_id}
      - {source_labels: [__address__], target_label: node_id}
      - {source_labels: [__meta_url], regex: "https?://([^/]+)/.*", target_label: __address__}
      - {source_labels: [__meta_muster_name], target_label: instance}
      - {source_labels: [__meta_muster_pool], target_label: pool}
      # The alerts and the dashboard take all of one cluster to have the same job.
      - {target_label: job, replacement: muster}
    metric_relabel_configs:
      # A node must not be able to speak for the servers.
      - source_labels: [__name__]
        regex: "muster_(task|group|host|gpu|client|certificate|build)_.*|process_.*"
        action: keep
