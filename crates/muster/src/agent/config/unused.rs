//! Nomad's settings that muster knows but does not act on. Nothing inside such a block is checked.

use super::value::{Field, Outcome, Problem};

/// These only turn off something that muster never does, turn on what it always does, or tune
/// something that is refused.
const MOOT: &str = "
    disable_anonymous_signature disable_update_check
    acl.policy_ttl acl.replication_token acl.role_ttl acl.token_ttl
    telemetry.prometheus_metrics tls.tls_prefer_server_cipher_suites
    plugin.docker.config.infra_image plugin.docker.config.infra_image_pull_timeout plugin.raw_exec.config.no_cgroups";

const IGNORED: &str = "
    autopilot.disable_upgrade_migration autopilot.enable_custom_upgrades autopilot.enable_redundancy_zones
    consul.* enable_debug enable_syslog eventlog http_api_response_headers keyring
    log_file log_include_location log_rotate_bytes
    log_rotate_duration log_rotate_max_files plugin_dir reporting rpc sentinel syslog_facility
    telemetry.* vault.* vault.default_identity.*
    ui.consul ui.content_security_policy ui.label ui.vault
    audit.filter audit.sink.*.mode audit.sink.*.rotate_duration tls.tls_cipher_suites
    limits.https_handshake_timeout limits.rpc_handshake_timeout
    plugin.* plugin.docker.args plugin.exec.args plugin.nomad-device-nvidia.args plugin.raw_exec.args
    plugin.nomad-driver-exec2.args plugin.nomad-driver-podman.args plugin.nomad-driver-podman.config.*
    plugin.docker.config.container_exists_attempts plugin.docker.config.gc.dangling_containers
    plugin.docker.config.nvidia_runtime plugin.docker.config.oom_score_adj
    plugin.docker.config.windows_allow_insecure_container_admin
    plugin.nomad-device-nvidia.config.fingerprint_period

    server.authoritative_region server.csi_plugin_gc_threshold
    server.csi_volume_claim_gc_interval server.csi_volume_claim_gc_threshold server.data_dir
    server.deploy_query_rate_limit server.enabled_schedulers server.encrypt
    server.job_tracked_versions server.license_path server.non_voting_server server.num_schedulers
    server.plan_rejection_tracker server.protocol_version server.raft_boltdb
    server.raft_logstore server.raft_protocol server.raft_snapshot_interval
    server.raft_snapshot_threshold server.raft_trailing_logs server.redundancy_zone
    server.rejoin_after_leave server.retry_max server.root_key_gc_interval
    server.root_key_gc_threshold server.root_key_rotation_threshold server.search
    server.start_timeout server.upgrade_version
    server.server_join.retry_max
    server.client_introduction.default_identity_ttl server.client_introduction.max_identity_ttl

    client.alloc_mounts_dir client.artifact.* client.bind_wildcard_default_host_network
    client.client_max_port client.client_min_port client.common_plugin_dir
    client.cpu_disable_dmidecode client.default_ineligible client.disk_free_mb
    client.fingerprint client.gc_interval client.gc_parallel_destroys
    client.gc_volumes_on_node_gc
    client.log_file client.no_host_uuid client.node_max_allocs client.nomad_service_discovery
    client.template.* client.users
    client.server_join.retry_interval client.server_join.retry_max";

pub(super) fn paths() -> impl Iterator<Item = &'static str> {
    MOOT.split_whitespace().chain(IGNORED.split_whitespace())
}

/// `None` if the path is not one of these.
pub(super) fn judge(path: &str, field: Field<'_>) -> Option<Outcome> {
    let listed = |list: &str| list.split_whitespace().any(|each| each == path);
    // What is left of `consul` turns features on: advertising, joining, Connect.
    let disabled_block = (field.entries().is_ok() || path == "consul.*") && field.is_off();
    if listed(IGNORED) && !disabled_block {
        Some(ignored())
    } else {
        (listed(IGNORED) || listed(MOOT)).then_some(Ok(()))
    }
}

pub(super) fn ignored() -> Outcome {
    Err(Problem::Ignored(
        "muster does not act on this setting".into(),
    ))
}
