//! The settings that muster acts on, or has to look into. A block's label stands as `*`.

use muster_model::node::HostVolume;
use muster_model::pool::ALL_POOLS;
use muster_model::scheduler_config::Algorithm;
use muster_node::HostNetwork;
use muster_server::Keyring;

use super::plugins::{
    always_off, always_on, chroot_env, device_attributes, device_instances, device_variable,
    docker_endpoint, docker_tls, podman_endpoint,
};
use super::security::{
    audit_delivery, audit_format, audit_type, initial_token, tls_version, upgrade_mode,
    verify_hostname,
};
use super::settings::{RPC_PORT, SERF_PORT, Settings};
use super::unused::ignored;
use super::upkeep::{backup_interval, drain_on_shutdown};
use super::value::{Field, Outcome, Problem, invalid, refuse_if, with_port};

pub(super) type Rule = fn(&mut Settings, Field<'_>) -> Outcome;

const MAX_POOL_NAME: usize = 128;

/// `(place = reading)` stores the value as that method of `Field` reads it; `(function)` does more.
macro_rules! rules {
    (@rule $($place:ident).+ = $read:ident $(($($argument:expr),*))?) => {
        |settings, field| {
            settings.$($place).+ = field.$read($($($argument),*)?)?.into();
            Ok(())
        }
    };
    (@rule $rule:ident) => { $rule };
    ($($key:literal => ($($rule:tt)+),)+) => { &[$(($key, rules!(@rule $($rule)+))),+] };
}

const RULES: &[(&str, Rule)] = rules! {
    "name" => (server.name = name),
    "region" => (server.region = name),
    "datacenter" => (server.datacenter = name),
    "data_dir" => (data_dir = absolute_path),
    "bind_addr" => (bind = ip),
    "log_level" => (log_level),
    "log_json" => (logs_json = flag),
    "addresses.http" => (http.ip = ip),
    "addresses.rpc" => (rpc.ip = ip),
    "addresses.serf" => (serf.ip = ip),
    "advertise.http" => (advertise_http),
    "advertise.rpc" => (rpc.advertised = text),
    "advertise.serf" => (serf.advertised = text),
    "ports.http" => (http.port = port),
    "ports.rpc" => (rpc.port = port),
    "ports.serf" => (serf.port = port),
    "limits.http_max_conns_per_client" => (http_connections_per_client = count),
    "limits.rpc_max_conns_per_client" => (rpc_limit),
    "ui.enabled" => (serves_console = flag),
    "ui.show_cli_hints" => (hints_at_console = flag),

    "allow_insecure_network" => (security.allow_insecure_network = flag),
    "http_allowed_hosts" => (security.allowed_hosts = texts),
    "acl.enabled" => (server.acl.enabled = flag),
    "acl.initial_token_sha256" => (initial_token),
    "acl.unix_users" => (server.unix_users = map),
    "acl.token_min_expiration_ttl" => (server.acl.min_lifetime = period),
    "acl.token_max_expiration_ttl" => (server.acl.max_lifetime = period),
    "server.acl_token_gc_threshold" => (server.collection.tokens = duration),
    "tls.http" => (security.tls.http = flag),
    "tls.rpc" => (security.tls.rpc = flag),
    "tls.ca_file" => (security.tls.ca_file = text),
    "tls.cert_file" => (security.tls.cert_file = text),
    "tls.key_file" => (security.tls.key_file = text),
    "tls.verify_https_client" => (security.tls.verify_https_client = flag),
    "tls.verify_server_hostname" => (verify_hostname),
    "tls.rpc_upgrade_mode" => (upgrade_mode),
    "tls.tls_min_version" => (tls_version),
    "audit.enabled" => (security.audits = flag),
    "audit.sink.*.type" => (audit_type),
    "audit.sink.*.format" => (audit_format),
    "audit.sink.*.delivery_guarantee" => (audit_delivery),
    "audit.sink.*.path" => (security.audit.path = absolute_path),
    "audit.sink.*.rotate_bytes" => (security.audit.rotate_bytes = number(1024..=usize::MAX)),
    "audit.sink.*.rotate_max_files" => (security.audit.rotate_files = count),

    "leave_on_interrupt" => (shutdown.leaves_on_interrupt = flag),
    "leave_on_terminate" => (shutdown.leaves_on_terminate = flag),
    "client.drain_on_shutdown" => (drain_on_shutdown),
    "autopilot.cleanup_dead_servers" => (server.autopilot.cleanup_dead_servers = flag),
    "autopilot.last_contact_threshold" => (server.autopilot.last_contact_threshold = period),
    "autopilot.max_trailing_logs" => (server.autopilot.max_trailing_logs = number(0..=u64::MAX)),
    "autopilot.min_quorum" => (server.autopilot.min_quorum = count),
    "autopilot.server_stabilization_time" => (server.autopilot.server_stabilization_time = period),
    "server.authority_key_file" => (authority_key_file = absolute_path),
    "server.backups.directory" => (server.backups.directory = absolute_path),
    "server.backups.interval" => (backup_interval),
    "server.backups.retain" => (server.backups.retain = number(1..=100_000_usize)),

    "server.enabled" => (runs_server = flag),
    "server.bootstrap_expect" => (bootstrap_expect = number(0..=muster_server::MAX_SERVERS)),
    "server.raft_multiplier" => (server.servers.raft_multiplier = number(1..=10_u32)),
    "server.retry_interval" => (server.servers.retry_interval = period),
    "server.server_join.retry_interval" => (server.servers.retry_interval = period),
    "server.retry_join" => (join_servers),
    "server.start_join" => (join_servers),
    "server.server_join.retry_join" => (join_servers),
    "server.server_join.start_join" => (join_servers),
    "server.client_introduction.enforcement" => (introduction),
    "server.min_heartbeat_ttl" => (server.heartbeats.min_ttl = period),
    "server.heartbeat_grace" => (server.heartbeats.grace = duration),
    "server.failover_heartbeat_ttl" => (server.heartbeats.failover_ttl = period),
    "server.max_heartbeats_per_second" => (heartbeat_rate),
    "server.job_max_count" => (server.jobs.max_count = number(0..=u64::MAX)),
    "server.job_default_priority" => (server.jobs.default_priority = number(1..=32_766)),
    "server.job_max_priority" => (server.jobs.max_priority = number(100..=32_766)),
    "server.job_max_source_size" => (server.jobs.max_source_bytes = bytes),
    "server.job_gc_interval" => (server.collection.interval = period),
    "server.job_gc_threshold" => (job_gc_threshold),
    "server.history_retention" => (server.history_retention = duration),
    "server.eval_gc_threshold" => (server.collection.evaluations = duration),
    "server.batch_eval_gc_threshold" => (server.collection.batch_evaluations = duration),
    "server.deployment_gc_threshold" => (server.collection.deployments = duration),
    "server.node_gc_threshold" => (server.collection.nodes = duration),
    "server.variables_key_file" => (variables_keys),
    "server.oidc_issuer" => (server.identities.issuer = url),
    "server.event_buffer_size" => (server.event_buffer_size = count),
    "server.enable_event_broker" => (streams_events = flag),
    "server.default_scheduler_config.scheduler_algorithm" => (algorithm),
    "server.default_scheduler_config.memory_oversubscription_enabled" =>
        (server.default_scheduler_config.memory_oversubscription_enabled = flag),
    "server.default_scheduler_config.reject_job_registration" =>
        (server.default_scheduler_config.reject_job_registration = flag),
    "server.default_scheduler_config.pause_eval_broker" =>
        (server.default_scheduler_config.pause_eval_broker = flag),
    "server.default_scheduler_config.preemption_config.batch_scheduler_enabled" =>
        (server.default_scheduler_config.preemption_config.batch_scheduler_enabled = flag),
    "server.default_scheduler_config.preemption_config.service_scheduler_enabled" =>
        (server.default_scheduler_config.preemption_config.service_scheduler_enabled = flag),
    "server.default_scheduler_config.preemption_config.sysbatch_scheduler_enabled" =>
        (server.default_scheduler_config.preemption_config.sys_batch_scheduler_enabled = flag),
    "server.default_scheduler_config.preemption_config.system_scheduler_enabled" =>
        (server.default_scheduler_config.preemption_config.system_scheduler_enabled = flag),

    "client.enabled" => (runs_node = flag),
    "client.servers" => (servers),
    "client.server_join.retry_join" => (servers),
    "client.state_dir" => (state_dir = absolute_path),
    "client.alloc_dir" => (alloc_dir = absolute_path),
    "client.node_class" => (node.class = text),
    "client.node_pool" => (pool),
    "client.meta" => (meta),
    "client.options" => (options),
    "client.network_interface" => (node.network_interface = optional),
    "client.preferred_address_family" => (address_family),
    "client.network_speed" => (node.overrides.network_mbits = measure),
    "client.cpu_total_compute" => (node.overrides.cpu_mhz = measure),
    "client.memory_total_mb" => (node.overrides.memory_mb = measure),
    "client.disk_total_mb" => (node.overrides.disk_mb = measure),
    "client.reservable_cores" => (node.overrides.reservable_cores = cores),
    "client.min_dynamic_port" => (min_dynamic_port),
    "client.max_dynamic_port" => (max_dynamic_port),
    "client.max_kill_timeout" => (node.max_kill_timeout = duration),
    "client.gc_max_allocs" => (node.gc_max_allocs = count),
    "client.gc_disk_usage_threshold" => (node.gc_disk_percent = number(0..=100u8)),
    "client.gc_inode_usage_threshold" => (node.gc_inode_percent = number(0..=100u8)),
    "client.reserved.cpu" => (node.reserved.cpu_mhz = amount),
    "client.reserved.memory" => (node.reserved.memory_mb = amount),
    "client.reserved.disk" => (node.reserved.disk_mb = amount),
    "client.reserved.cores" => (node.reserved.cores = cores),
    "client.reserved.reserved_ports" => (node.reserved.ports = ranges),
    "client.host_volume.*.path" => (volume_path),
    "client.host_volume.*.read_only" => (volume_read_only),
    "client.host_network.*.cidr" => (network_cidr),
    "client.host_network.*.interface" => (network_interface),
    "client.host_network.*.reserved_ports" => (network_ports),
    "plugin.raw_exec.config.enabled" => (node.raw_exec = flag),
    "plugin.raw_exec.config.denied_envvars" => (also_denied_variables = texts),
    "plugin.raw_exec.config.denied_host_uids" => (user_restriction),
    "plugin.raw_exec.config.denied_host_gids" => (user_restriction),

    "vault.enabled" => (node.vault.enabled = flag),
    "vault.name" => (default_cluster),
    "vault.address" => (node.vault.address = url),
    "vault.namespace" => (node.vault.namespace = text),
    "vault.jwt_auth_backend_path" => (node.vault.auth_path = name),
    "vault.create_from_role" => (node.vault.role = text),
    "vault.ca_file" => (node.vault.tls.ca_cert = optional),
    "vault.ca_path" => (node.vault.tls.ca_path = optional),
    "vault.cert_file" => (node.vault.tls.client_cert = optional),
    "vault.key_file" => (node.vault.tls.client_key = optional),
    "vault.tls_server_name" => (node.vault.tls.server_name = optional),
    "vault.tls_skip_verify" => (node.vault.tls.skip_verify = flag),
    "vault.default_identity.aud" => (server.identities.vault_audience = texts),
    "vault.default_identity.ttl" => (server.identities.vault_lifetime = duration),
    "vault.default_identity.extra_claims" => (server.identities.vault_claims = map),
    "vault.default_identity.env" => (unless_off),
    "vault.default_identity.file" => (unless_off),

    "consul.address" => (consul_address),
    "consul.name" => (default_cluster),
    "consul.token" => (node.consul.token = text),
    "consul.auth" => (node.consul.auth = text),
    "consul.timeout" => (node.consul.timeout = period),
    "consul.ssl" => (node.consul.ssl = flag),
    "consul.verify_ssl" => (consul_verification),
    "consul.ca_file" => (node.consul.tls.ca_cert = optional),
    "consul.cert_file" => (node.consul.tls.client_cert = optional),
    "consul.key_file" => (node.consul.tls.client_key = optional),
    "consul.service_auth_method" => (node.consul.service_auth_method = name),
    "consul.task_auth_method" => (node.consul.task_auth_method = name),
    "consul.service_identity" => (server.identities.consul_service = identity),
    "consul.task_identity" => (server.identities.consul_task = identity),

    "dns.enabled" => (dns.enabled = flag),
    "dns.address" => (dns.ip = ip),
    "dns.port" => (dns.port = port),
    "dns.namespaces" => (dns.namespaces = texts),
    "dns.token" => (dns.token = text),

    "client.health_check.command" => (node.health_check.command = texts),
    "client.health_check.interval" => (node.health_check.interval = period),
    "client.health_check.timeout" => (node.health_check.timeout = period),
    "client.host_volumes_dir" => (node.host_volumes_dir = absolute_path),
    "client.host_volume_plugin_dir" => (node.host_volume_plugin_dir = absolute_path),
    "client.artifact.use_aws_credentials" => (node.lends_aws_credentials = flag),
    "client.template.disable_file_sandbox" => (node.templates_read_host = flag),
    "client.artifact.disable_filesystem_isolation" => (netrc),
    "client.disable_remote_exec" => (node.plugins.no_remote_exec = flag),
    "client.cgroup_parent" => (node.plugins.exec.cgroup_parent = cgroup_path),
    "client.chroot_env" => (chroot_env),
    "client.cni_path" => (node.plugins.network.cni_path = name),
    "client.cni_config_dir" => (node.plugins.network.cni_config_dir = absolute_path),
    "client.bridge_network_name" => (node.plugins.network.bridge_name = interface_name),
    "client.bridge_network_subnet" => (node.plugins.network.subnet = subnet(false)),
    "client.bridge_network_subnet_ipv6" => (node.plugins.network.subnet_ipv6 = subnet(true)),
    "client.bridge_network_hairpin_mode" => (node.plugins.network.hairpin = flag),
    "client.device.*.instances" => (device_instances),
    "client.device.*.attributes" => (device_attributes),
    "client.device.*.variable" => (device_variable),
    "plugin.host.config.enabled" => (node.plugins.host.enabled = flag),
    "plugin.host.config.min_uid" => (node.plugins.host.min_uid = user_id),
    "plugin.exec.config.allow_caps" => (node.plugins.exec.allowed_capabilities = capabilities),
    "plugin.exec.config.default_pid_mode" => (node.plugins.exec.host_pids = is_host_mode),
    "plugin.exec.config.default_ipc_mode" => (node.plugins.exec.host_ipc = is_host_mode),
    "plugin.exec.config.no_pivot_root" => (always_off),
    "plugin.exec.config.denied_host_uids" => (user_restriction),
    "plugin.exec.config.denied_host_gids" => (user_restriction),
    "plugin.docker.config.endpoint" => (docker_endpoint),
    "plugin.docker.config.tls" => (docker_tls),
    "plugin.docker.config.allow_privileged" => (node.plugins.docker.allow_privileged = flag),
    "plugin.docker.config.allow_caps" => (node.plugins.docker.allowed_capabilities = capabilities),
    "plugin.docker.config.allow_runtimes" => (node.plugins.docker.allowed_runtimes = texts),
    "plugin.docker.config.volumes.enabled" => (node.plugins.docker.allow_host_paths = flag),
    "plugin.docker.config.volumes.selinuxlabel" => (node.plugins.docker.selinux_label = text),
    "plugin.docker.config.auth.config" => (node.plugins.docker.auth_file = optional),
    "plugin.docker.config.auth.helper" => (node.plugins.docker.auth_helper = optional),
    "plugin.docker.config.extra_labels" => (node.plugins.docker.extra_labels = texts),
    "plugin.docker.config.logging.type" => (node.plugins.docker.log_driver = optional),
    "plugin.docker.config.logging.config" => (node.plugins.docker.log_options = map),
    "plugin.docker.config.pids_limit" => (node.plugins.docker.pids_limit = amount),
    "plugin.docker.config.image_pull_timeout" => (node.plugins.docker.pull_timeout = period),
    "plugin.docker.config.pull_activity_timeout" => (node.plugins.docker.pull_activity_timeout = period),
    "plugin.docker.config.gc.container" => (always_on),
    "plugin.docker.config.gc.image" => (node.plugins.docker.collects_images = flag),
    "plugin.docker.config.gc.image_delay" => (node.plugins.docker.image_delay = duration),
    "plugin.docker.config.disable_log_collection" => (always_off),
    "plugin.nomad-driver-podman.config.socket_path" => (podman_endpoint),
    "plugin.nomad-driver-podman.config.allow_privileged" => (node.plugins.podman.allow_privileged = flag),
    "plugin.nomad-driver-podman.config.allow_caps" => (node.plugins.podman.allowed_capabilities = capabilities),
    "plugin.nomad-driver-podman.config.volumes.enabled" => (node.plugins.podman.allow_host_paths = flag),
    "plugin.nomad-driver-podman.config.volumes.selinuxlabel" => (node.plugins.podman.selinux_label = text),
    "plugin.nomad-driver-podman.config.auth.config" => (node.plugins.podman.auth_file = optional),
    "plugin.nomad-driver-podman.config.auth.helper" => (node.plugins.podman.auth_helper = optional),
    "plugin.nomad-driver-podman.config.extra_labels" => (node.plugins.podman.extra_labels = texts),
    "plugin.nomad-driver-podman.config.gc.container" => (always_on),
    "plugin.nomad-driver-podman.config.gc.image" => (node.plugins.podman.collects_images = flag),
    "plugin.nomad-driver-podman.config.gc.image_delay" => (node.plugins.podman.image_delay = duration),
    "plugin.nomad-driver-exec2.config.unveil_paths" => (node.plugins.exec.unveiled = texts),
    "plugin.nomad-driver-exec2.config.unveil_by_task" => (node.plugins.exec.unveils_by_task = flag),
    "plugin.nomad-driver-exec2.config.unveil_defaults" => (always_on),
    "plugin.nomad-device-nvidia.config.enabled" => (node.plugins.nvidia.enabled = flag),
    "plugin.nomad-device-nvidia.config.ignored_gpu_ids" => (node.plugins.nvidia.ignored_ids = texts),
};

fn default_cluster(_: &mut Settings, field: Field<'_>) -> Outcome {
    refuse_if(
        field.text()? != "default",
        "muster talks to one Vault and one Consul, each named \"default\"",
    )
}

fn consul_address(settings: &mut Settings, field: Field<'_>) -> Outcome {
    settings.node.consul.address = match field.text()? {
        text if text.is_empty() => None,
        text if text.contains("://") => Some(field.url()?),
        text => Some(with_port(&text, 8500)?),
    };
    Ok(())
}

fn consul_verification(settings: &mut Settings, field: Field<'_>) -> Outcome {
    settings.node.consul.tls.skip_verify = !field.flag()?;
    Ok(())
}

fn unless_off(_: &mut Settings, field: Field<'_>) -> Outcome {
    if field.is_off() { Ok(()) } else { ignored() }
}

fn netrc(settings: &mut Settings, field: Field<'_>) -> Outcome {
    let in_home = || Some(std::env::home_dir()?.join(".netrc"));
    let file = std::env::var_os("NETRC").map(Into::into).or_else(in_home);
    let is_allowed = field.flag()?;
    settings.node.netrc = file.filter(|_| is_allowed);
    Ok(())
}

fn variables_keys(settings: &mut Settings, field: Field<'_>) -> Outcome {
    let path = field.name()?;
    settings.server.keyring = Keyring::read(path.as_ref()).or_else(invalid)?;
    settings.node.plugins.exec.hidden.push(path.into());
    Ok(())
}

fn all() -> impl Iterator<Item = &'static (&'static str, Rule)> {
    RULES.iter().chain(super::kubernetes::RULES)
}

pub(super) fn paths() -> impl Iterator<Item = &'static str> {
    all().map(|(path, _)| *path)
}

pub(super) fn find(path: &str) -> Option<Rule> {
    all().find(|rule| rule.0 == path).map(|rule| rule.1)
}

fn log_level(settings: &mut Settings, field: Field<'_>) -> Outcome {
    let level = field.name()?.parse();
    settings.log_level = level.or(invalid("must be trace, debug, info, warn, error or off"))?;
    Ok(())
}

fn advertise_http(settings: &mut Settings, field: Field<'_>) -> Outcome {
    let address = field.text()?;
    with_port(&address, 0)?;
    settings.http.advertised = Some(address);
    Ok(())
}

fn rpc_limit(_: &mut Settings, field: Field<'_>) -> Outcome {
    if field.count()? == 0 {
        Ok(())
    } else {
        ignored()
    }
}

fn user_restriction(_: &mut Settings, field: Field<'_>) -> Outcome {
    refuse_if(
        !field.is_off(),
        "muster restricts users by name, with the option user.denylist",
    )
}

fn join_servers(settings: &mut Settings, field: Field<'_>) -> Outcome {
    for address in field.texts()? {
        let address = with_port(&address, SERF_PORT)?;
        settings.server.servers.join.push(address);
    }
    Ok(())
}

fn introduction(_: &mut Settings, field: Field<'_>) -> Outcome {
    match field.text()?.as_str() {
        "none" => Ok(()),
        "warn" => ignored(),
        "strict" => refuse_if(
            true,
            "muster has no introduction tokens: see `muster cluster token create`",
        ),
        _ => invalid("must be none, warn or strict"),
    }
}

fn job_gc_threshold(settings: &mut Settings, field: Field<'_>) -> Outcome {
    let (collection, threshold) = (&mut settings.server.collection, field.duration()?);
    (collection.jobs, collection.failed_jobs) = (threshold, threshold);
    Ok(())
}

fn heartbeat_rate(settings: &mut Settings, field: Field<'_>) -> Outcome {
    match field.text()?.parse::<f64>() {
        Ok(rate) if rate.is_finite() && rate >= 0.01 => {
            settings.server.heartbeats.max_per_second = rate;
            Ok(())
        }
        _ => invalid("must be a number of at least 0.01"),
    }
}

fn algorithm(settings: &mut Settings, field: Field<'_>) -> Outcome {
    let Some(algorithm) = Algorithm::from_word(&field.text()?) else {
        return invalid("must be binpack or spread");
    };
    settings.server.default_scheduler_config.scheduler_algorithm = algorithm;
    Ok(())
}

fn servers(settings: &mut Settings, field: Field<'_>) -> Outcome {
    for address in field.texts()? {
        settings.node.servers.push(with_port(&address, RPC_PORT)?);
    }
    Ok(())
}

fn pool(settings: &mut Settings, field: Field<'_>) -> Outcome {
    let Some(name) = field.optional::<String>()? else {
        return Ok(());
    };
    check_pool_name(&name)?;
    settings.node.pool = name;
    Ok(())
}

pub(super) fn check_pool_name(name: &str) -> Outcome {
    let allowed = |each: char| each.is_ascii_alphanumeric() || "-_".contains(each);
    let fits = (1..=MAX_POOL_NAME).contains(&name.len());
    if name == ALL_POOLS || !fits || !name.chars().all(allowed) {
        return invalid(format!(
            "must be up to {MAX_POOL_NAME} letters, digits, `-` and `_`, and not {ALL_POOLS:?}"
        ));
    }
    Ok(())
}

fn meta(settings: &mut Settings, field: Field<'_>) -> Outcome {
    settings.node.meta.extend(field.map()?);
    Ok(())
}

fn options(settings: &mut Settings, field: Field<'_>) -> Outcome {
    let mut unused = Vec::new();
    for (key, value) in field.map()? {
        let items = || value.split(',').map(str::trim).filter(|i| !i.is_empty());
        let names = || items().map(String::from).collect();
        let (plugins, is_on) = (&mut settings.node.plugins, ["1", "true"].contains(&&*value));
        let modern = key.replace("whitelist", "allowlist");
        match modern.replace("blacklist", "denylist").as_str() {
            "driver.allowlist" => plugins.allowed_drivers = names(),
            "driver.denylist" => plugins.denied_drivers = names(),
            "driver.raw_exec.enable" => settings.node.raw_exec = is_on,
            "docker.privileged.enabled" => plugins.docker.allow_privileged = is_on,
            "docker.volumes.enabled" => plugins.docker.allow_host_paths = is_on,
            "env.denylist" => settings.node.denied_variables = items().map(Into::into).collect(),
            "user.checked_drivers" => plugins.checked_drivers = names(),
            "user.denylist" => plugins.denied_users = names(),
            // muster probes no cloud and no other service, so there is nothing to turn off.
            "fingerprint.denylist" => {}
            _ => unused.push(key),
        }
    }
    if unused.is_empty() {
        return Ok(());
    }
    let names = unused.join(", ");
    Err(Problem::Ignored(format!("muster does not act on {names}")))
}

fn address_family(settings: &mut Settings, field: Field<'_>) -> Outcome {
    settings.node.prefer_ipv6 = match field.text()?.as_str() {
        "" | "ipv4" => false,
        "ipv6" => true,
        _ => return invalid("must be ipv4 or ipv6"),
    };
    Ok(())
}

fn min_dynamic_port(settings: &mut Settings, field: Field<'_>) -> Outcome {
    let ports = &mut settings.node.dynamic_ports;
    *ports = field.number(1..=u16::MAX)?..=*ports.end();
    Ok(())
}

fn max_dynamic_port(settings: &mut Settings, field: Field<'_>) -> Outcome {
    let ports = &mut settings.node.dynamic_ports;
    *ports = *ports.start()..=field.number(1..=u16::MAX)?;
    Ok(())
}

fn volume<'a>(settings: &'a mut Settings, name: &str) -> &'a mut HostVolume {
    let volumes = &mut settings.node.host_volumes;
    volumes.entry(name.into()).or_insert(HostVolume {
        path: String::new(),
        read_only: false,
        dynamic: None,
    })
}

fn volume_path(settings: &mut Settings, field: Field<'_>) -> Outcome {
    volume(settings, field.label).path = field.text()?;
    Ok(())
}

fn volume_read_only(settings: &mut Settings, field: Field<'_>) -> Outcome {
    volume(settings, field.label).read_only = field.flag()?;
    Ok(())
}

fn network<'a>(settings: &'a mut Settings, name: &str) -> &'a mut HostNetwork {
    settings.node.host_networks.entry(name.into()).or_default()
}

fn network_cidr(settings: &mut Settings, field: Field<'_>) -> Outcome {
    let cidr = field.cidr()?;
    network(settings, field.label).cidr = Some((cidr.addr(), cidr.prefix_len()));
    Ok(())
}

fn network_interface(settings: &mut Settings, field: Field<'_>) -> Outcome {
    network(settings, field.label).interface = field.optional()?;
    Ok(())
}

fn network_ports(settings: &mut Settings, field: Field<'_>) -> Outcome {
    network(settings, field.label).reserved_ports = field.ranges()?;
    Ok(())
}
