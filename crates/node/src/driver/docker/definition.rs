//! Turns a task into what the engine creates a container from.

use std::collections::HashMap;

use bollard::models::{
    ContainerCreateBody, DeviceMapping, DeviceRequest, EndpointIpamConfig, EndpointSettings,
    HealthConfig, HostConfig, HostConfigLogConfig, NetworkingConfig, PortBinding, ResourcesUlimits,
};
use muster_model::job::{TextMap, matches_glob};

use super::Engine;
use super::image::Reference;
use super::mounts::{self, HOST_PATHS, MountError, PRIVILEGE, needs_consent};
use crate::capabilities::Capabilities;
use crate::cgroup::CPU_PERIOD_MICROS;
use crate::devices::Access;
use crate::driver::Launch;
use crate::driver::settings::{Block, ConfigError};
use crate::files::{FileError, PRIVATE};
use crate::host::MIB;
use crate::process::{Failure, Mount};
use crate::sandbox::Sandbox;
use crate::sandbox::names::Names;

/// Reads the task's `config`, and sees that the node consents to it. Nothing is changed.
pub(super) fn check(launch: &Launch<'_>) -> Result<Block, Failure> {
    let (config, mut host) = (launch.plan()?.config, HostConfig::default());
    privileges(launch, &config, &mut host)?;
    logging(launch, &config)?;
    mounts::add_configured(launch, &config, &mut host)?;
    Ok(config)
}

pub(super) fn define(engine: &Engine, launch: &Launch<'_>) -> Result<ContainerCreateBody, Failure> {
    let plan = launch.plan()?;
    let (config, sandbox) = (&plan.config, plan.sandbox.as_ref());
    let mut own_mounts = directories(launch).map_err(Failure::setup)?;
    own_mounts.extend(launch.volumes.iter().cloned());
    let names = Names::of(
        launch.config,
        launch.node,
        launch.allocation,
        sandbox,
        &plan.environment,
    );
    let mut variables = plan.environment.into_variables();
    let assemble = || -> Result<_, ConfigError> {
        let (mut body, mut host) = (process(launch, config)?, HostConfig::default());
        body.labels = Some(
            labels(launch, config)?
                .into_iter()
                .chain(engine.labels(launch.allocation.id()))
                .collect(),
        );
        privileges(launch, config, &mut host)?;
        limits(launch, config, &mut host)?;
        host.log_config = Some(logging(launch, config)?);
        mounts::add_configured(launch, config, &mut host)?;
        let log_views = mounts::close_logs(launch, &mut host);
        mounts::secure_sources(engine, launch, &mut host)?;
        own_mounts.extend(mounts::read_only_logs(engine, launch, log_views)?);
        devices(&plan.devices, &mut host);
        own_mounts.extend(network(
            launch,
            config,
            sandbox,
            names,
            (&mut body, &mut host),
        )?);
        ports(launch, config, &mut variables, (&mut body, &mut host))?;
        own_mounts
            .iter()
            .try_for_each(|mount| mounts::add(mount, &mut host))?;
        let variables = variables
            .iter()
            .map(|(name, value)| format!("{name}={value}"));
        body.env = Some(variables.collect());
        body.host_config = Some(host);
        Ok(body)
    };
    assemble().map_err(Failure::config)
}

/// An image may run as any user. The directory above keeps the host's users out.
fn directories(launch: &Launch<'_>) -> Result<Vec<Mount>, FileError> {
    let (dir, task) = (launch.dir, &launch.task.name);
    launch.share_alloc_dir()?;
    launch.set_mode(&dir.task(task), PRIVATE)?;
    launch.open_to_all(&dir.local(task))?;
    launch.open_to_all(&dir.secrets(task))?;
    let all = [
        (dir.shared(), "/alloc"),
        (dir.local(task), "/local"),
        (dir.secrets(task), "/secrets"),
    ];
    let mount = |(source, target)| Mount {
        selinux_label: launch.engine_settings().selinux_label.clone(),
        ..Mount::new(source, target, false)
    };
    Ok(all.map(mount).into())
}

/// The engine tells an empty list from none: the first clears what the image says.
fn given<T>(list: Vec<T>) -> Option<Vec<T>> {
    (!list.is_empty()).then_some(list)
}

fn process(launch: &Launch<'_>, config: &Block) -> Result<ContainerCreateBody, ConfigError> {
    let command = config
        .text("command")?
        .into_iter()
        .chain(config.texts("args")?);
    let no_health_checks = config.block("healthchecks", "disable")?.flag("disable")?;
    Ok(ContainerCreateBody {
        image: Some(Reference::of(launch, config)?.name),
        entrypoint: given(config.texts("entrypoint")?),
        cmd: given(command.collect()),
        user: Some(launch.task.user.clone()),
        working_dir: config.text("work_dir")?,
        open_stdin: Some(config.flag("interactive")?),
        tty: Some(config.flag("tty")?),
        healthcheck: no_health_checks.then(|| HealthConfig {
            test: Some(vec!["NONE".into()]),
            ..Default::default()
        }),
        ..Default::default()
    })
}

/// Nomad removes containers that have its `alloc_id` label, so its labels come only on request.
fn labels(launch: &Launch<'_>, config: &Block) -> Result<TextMap, ConfigError> {
    let (allocation, patterns) = (launch.allocation, &launch.engine_settings().extra_labels);
    let (job, id, node_id) = (
        allocation.job(),
        allocation.id().to_string(),
        launch.node.id.to_string(),
    );
    let facts = [
        ("alloc_id", id.as_str()),
        ("job_id", job.id()),
        ("job_name", job.name()),
        ("namespace", job.namespace()),
        ("node_id", &node_id),
        ("node_name", &launch.node.name),
        ("parent_job_id", job.parent_id()),
        ("task_group_name", allocation.group().name()),
        ("task_name", &launch.task.name),
    ];
    let mut labels = config.map("labels")?;
    for (name, value) in facts.into_iter().filter(|(_, value)| !value.is_empty()) {
        labels.insert(format!("muster.{name}"), value.into());
        if patterns
            .iter()
            .any(|pattern| name == "alloc_id" || matches_glob(pattern, name))
        {
            labels.insert(format!("com.hashicorp.nomad.{name}"), value.into());
        }
    }
    Ok(labels)
}

fn privileges(
    launch: &Launch<'_>,
    config: &Block,
    host: &mut HostConfig,
) -> Result<(), ConfigError> {
    let settings = launch.engine_settings();
    let consent = |key, what: &str| match settings.allow_privileged {
        true => Ok(()),
        false => Err(needs_consent(config, key, what, PRIVILEGE)),
    };
    if config.flag("privileged")? {
        consent("privileged", "a privileged container")?;
        host.privileged = Some(true);
    } else {
        let kept = config.capabilities(Capabilities::usual(), settings.allowed_capabilities)?;
        (host.cap_drop, host.cap_add) = (Some(vec!["ALL".into()]), given(kept.names()));
    }
    for (key, mode) in [
        ("ipc_mode", &mut host.ipc_mode),
        ("pid_mode", &mut host.pid_mode),
        ("userns_mode", &mut host.userns_mode),
        ("uts_mode", &mut host.uts_mode),
    ] {
        *mode = config.text(key)?;
        match mode.as_deref() {
            None | Some("none" | "private" | "shareable") => {}
            Some(shared) => consent(key, &format!("{shared:?}"))?,
        }
    }
    if config
        .text("network_mode")?
        .is_some_and(|mode| mode.starts_with("ns:"))
    {
        consent("network_mode", "a namespace of the host's")?;
    }
    // Another job's container may serve on its loopback what it shows to nobody else.
    if let Some(mode) = config.text("network_mode")?
        && mode.starts_with("container:")
        && !mode.contains(&launch.allocation.id().to_string())
    {
        consent(
            "network_mode",
            "the network of another allocation's container",
        )?;
    }
    let options = config.texts("security_opt")?;
    if let Some(option) = options
        .iter()
        .find(|option| !option.starts_with("no-new-privileges"))
    {
        consent("security_opt", &format!("{option:?}"))?;
    }
    let mut mounts = launch.task.volume_mounts.iter();
    let mounts_for_others = launch
        .task
        .csi_plugin
        .as_ref()
        .is_some_and(|plugin| plugin.is_node());
    if !settings.allow_privileged
        && (mounts_for_others || mounts.any(|mount| mount.propagation_mode() == "bidirectional"))
    {
        return Err(MountError::Bidirectional.into());
    }
    host.runtime = config.text("runtime")?;
    if let Some(runtime) = host
        .runtime
        .as_ref()
        .filter(|runtime| !settings.allowed_runtimes.contains(runtime))
    {
        let why = format!("this node's allow_runtimes does not include {runtime:?}");
        return Err(config.fault("runtime", why));
    }
    host.security_opt = given(options);
    host.group_add = given(config.texts("group_add")?);
    host.sysctls = Some(config.map("sysctl")?.into_iter().collect());
    host.readonly_rootfs = Some(config.flag("readonly_rootfs")?);
    host.init = config.flag("init")?.then_some(true);
    Ok(())
}

fn limits(launch: &Launch<'_>, config: &Block, host: &mut HostConfig) -> Result<(), ConfigError> {
    let resource_limits = launch.resource_limits();
    let hard = config.number("memory_hard_limit", 0..=i64::from(u32::MAX))?;
    let hard = hard.map(|mb| mb * MIB.cast_signed());
    host.memory = resource_limits
        .memory_limit
        .map(|limit| limit.max(hard.unwrap_or(0)));
    // The same figure for memory and swap together leaves no swap.
    host.memory_swap = host.memory;
    host.memory_reservation =
        Some(resource_limits.memory_reserved).filter(|bytes| Some(*bytes) != host.memory);
    // These three are Podman's.
    host.memory_swap = host
        .memory_swap
        .max(host.memory.and(config.size("memory_swap")?));
    host.memory_reservation = config
        .size("memory_reservation")?
        .or(host.memory_reservation);
    host.memory_swappiness = config.number("memory_swappiness", 0..=100)?;
    host.cpu_shares = Some(resource_limits.shares());
    host.cpuset_cpus = resource_limits.core_list().or(config.text("cpuset_cpus")?);
    if config.flag("cpu_hard_limit")? {
        let period = config.number("cpu_cfs_period", 1000..=1_000_000)?;
        let period = period.unwrap_or(CPU_PERIOD_MICROS);
        (host.cpu_period, host.cpu_quota) = (Some(period), Some(resource_limits.quota(period)));
    }
    let most = Some(launch.engine_settings().pids_limit).filter(|limit| *limit > 0);
    host.pids_limit = config
        .number("pids_limit", 0..=most.unwrap_or(i64::MAX))?
        .or(most);
    host.oom_score_adj = config.number("oom_score_adj", 0..=1000)?;
    host.shm_size = config.number("shm_size", 0..=i64::MAX)?;
    host.storage_opt = Some(config.map("storage_opt")?.into_iter().collect());
    for (name, value) in config.map("ulimit")? {
        let (soft, hard) = value.split_once(':').unwrap_or((&value, &value));
        let malformed = |_| config.fault("ulimit", format!("{name} must be LIMIT or SOFT:HARD"));
        host.ulimits.get_or_insert_default().push(ResourcesUlimits {
            soft: Some(soft.parse().map_err(malformed)?),
            hard: Some(hard.parse().map_err(malformed)?),
            name: Some(name),
        });
    }
    Ok(())
}

/// The engine's own copy of the output is what an agent that was away catches up from.
fn logging(launch: &Launch<'_>, config: &Block) -> Result<HostConfigLogConfig, ConfigError> {
    let settings = launch.engine_settings();
    let block = config.block("logging", "config driver type")?;
    let (driver, mut options) = match block.text("type")?.or(block.text("driver")?) {
        Some(driver) => (Some(driver), TextMap::new()),
        None => (settings.log_driver.clone(), settings.log_options.clone()),
    };
    let own = block.map("config")?;
    // Podman would write the output there, as root. It joins a key and its value with `=`, and splits them again.
    let names_a_file = |key: &String| key.contains('=') || key.trim().eq_ignore_ascii_case("path");
    if own.keys().any(names_a_file) && !settings.allow_host_paths {
        return Err(needs_consent(
            config,
            "logging",
            "a file of the host's",
            HOST_PATHS,
        ));
    }
    options.extend(own);
    let driver = driver.unwrap_or("json-file".into());
    if driver == "json-file" && !launch.task.logs().keep_all {
        let size = format!("{}m", launch.task.logs().max_file_size_mb().max(1));
        options.entry("max-size".into()).or_insert(size);
        let files = launch.task.logs().max_files().max(2).to_string();
        options.entry("max-file".into()).or_insert(files);
    }
    Ok(HostConfigLogConfig {
        typ: Some(driver),
        config: Some(options.into_iter().collect()),
    })
}

fn devices(access: &Access, host: &mut HostConfig) {
    for file in &access.files {
        let path = Some(file.to_string_lossy().into_owned());
        host.devices.get_or_insert_default().push(DeviceMapping {
            path_on_host: path.clone(),
            path_in_container: path,
            cgroup_permissions: Some("rw".into()),
        });
    }
    host.device_requests = given(access.gpu_ids.clone()).map(|ids| {
        vec![DeviceRequest {
            driver: Some("nvidia".into()),
            device_ids: Some(ids),
            capabilities: Some(vec![vec!["gpu".into()]]),
            ..Default::default()
        }]
    });
}

type Parts<'a> = (&'a mut ContainerCreateBody, &'a mut HostConfig);

/// Returns the files that take the place of what the engine does for a network of its own.
fn network(
    launch: &Launch<'_>,
    config: &Block,
    sandbox: Option<&Sandbox>,
    mut names: Names,
    (body, host): Parts<'_>,
) -> Result<Vec<Mount>, ConfigError> {
    for (key, list) in [
        ("dns_servers", &mut names.dns.servers),
        ("dns_search_domains", &mut names.dns.searches),
        ("dns_options", &mut names.dns.options),
    ] {
        *list = given(config.texts(key)?).unwrap_or(list.clone());
    }
    let extra_hosts = config.texts("extra_hosts")?;
    host.network_mode = config.text("network_mode")?;
    let joining = |sandbox: &Sandbox| match launch.task.driver == "podman" {
        true => Some(format!("ns:{}", sandbox.namespace.display())),
        false => sandbox
            .holder
            .as_ref()
            .map(|holder| format!("container:{holder}")),
    };
    if let Some(mode) = sandbox
        .and_then(joining)
        .filter(|_| host.network_mode.is_none())
    {
        for key in ["hostname", "mac_address", "ipv4_address", "ipv6_address"] {
            if config.text(key)?.is_some() {
                return Err(config.fault(
                    key,
                    "cannot be set for one task of a group that has its own network",
                ));
            }
        }
        for entry in &extra_hosts {
            let malformed =
                || config.fault("extra_hosts", format!("{entry:?} is not NAME:ADDRESS"));
            let (name, address) = entry.split_once(':').ok_or_else(malformed)?;
            names.hosts.push((address.into(), name.into()));
        }
        host.network_mode = Some(mode);
        return names
            .mounts(launch.config, launch.allocation.id(), &launch.task.name)
            .map_err(ConfigError::refused);
    }
    body.hostname = config.text("hostname")?;
    host.extra_hosts = given(extra_hosts);
    host.dns = given(names.dns.servers);
    host.dns_search = given(names.dns.searches);
    host.dns_options = given(names.dns.options);
    let addresses = EndpointIpamConfig {
        ipv4_address: config.text("ipv4_address")?,
        ipv6_address: config.text("ipv6_address")?,
        link_local_ips: None,
    };
    let endpoint = EndpointSettings {
        ipam_config: Some(addresses).filter(|addresses| *addresses != Default::default()),
        aliases: given(config.texts("network_aliases")?),
        mac_address: config.text("mac_address")?,
        ..Default::default()
    };
    if endpoint != EndpointSettings::default() {
        let name = host.network_mode.clone().unwrap_or("bridge".into());
        body.networking_config = Some(NetworkingConfig {
            endpoints_config: Some(HashMap::from([(name, endpoint)])),
        });
    }
    Ok(Vec::new())
}

/// Publishes the ports that `ports` or `port_map` names, and those of the task's own `network` block.
fn ports(
    launch: &Launch<'_>,
    config: &Block,
    variables: &mut TextMap,
    (body, host): Parts<'_>,
) -> Result<(), ConfigError> {
    let (named, mapped) = (config.texts("ports")?, config.map("port_map")?);
    let all = launch.allocation.grant().ports.iter();
    let grants: Vec<_> = all
        .filter(|grant| {
            grant
                .task
                .as_ref()
                .is_none_or(|task| *task == launch.task.name)
        })
        .collect();
    if let Some(label) = named
        .iter()
        .find(|label| grants.iter().all(|grant| grant.label != **label))
    {
        return Err(config.fault(
            "ports",
            format!("the group's network has no port {label:?}"),
        ));
    }
    let mode = host.network_mode.as_deref().unwrap_or_default();
    if matches!(mode, "host" | "none") || mode.starts_with("container:") || mode.starts_with("ns:")
    {
        return Ok(());
    }
    for grant in grants {
        let inner = match mapped.get(&grant.label) {
            Some(text) => {
                let malformed = |_| config.fault("port_map", format!("{text:?} is not a port"));
                let port: u16 = text.parse().map_err(malformed)?;
                let name = format!("NOMAD_PORT_{}", grant.label.replace('-', "_"));
                variables.insert(name, port.to_string());
                port
            }
            None if grant.task.is_some() || named.contains(&grant.label) => grant.inner(),
            None => continue,
        };
        for key in ["tcp", "udp"].map(|protocol| format!("{inner}/{protocol}")) {
            let bindings = host.port_bindings.get_or_insert_default().entry(key);
            bindings
                .or_default()
                .get_or_insert_default()
                .push(PortBinding {
                    host_ip: Some(grant.address.to_string()),
                    host_port: Some(grant.port.to_string()),
                });
        }
    }
    body.exposed_ports =
        (host.port_bindings.as_ref()).map(|bindings| bindings.keys().cloned().collect());
    Ok(())
}
