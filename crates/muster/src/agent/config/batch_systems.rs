//! `slurm "NAME" { … }` and `pbs "NAME" { … }`: clusters that this server dispatches jobs to.

use std::sync::{Arc, LazyLock};

use miette::{Result, ensure, miette};
use muster_hpc::{Cluster, Config, Defaults, Kind, Runtime, Ssh, check_options, is_word};
use muster_model::inventory::SlotKind;

use super::settings::Settings;
use super::value::{Field, Outcome, invalid};

const KINDS: [Kind; 2] = [Kind::Slurm, Kind::Pbs];
const OWN: &str = "job_dir env users allow_root keep_directories poll_interval inventory_interval \
    sweep_interval command_timeout file_grace nice_step compute_pool auxiliary_pool \
    ssh.host ssh.port ssh.user ssh.identity_file ssh.options ssh.sudo \
    partition.*.description partition.*.slot_kind \
    partition.*.capacity.cpus partition.*.capacity.memory partition.*.capacity.gpus \
    pool.*.description pool.*.partition";
/// These may be in the block itself, in a partition's or in a pool's.
const DEFAULTS: &str =
    "options project gpu_type request_gpus runtime runtime_options image_cache setup";

static PATHS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let within = |block| DEFAULTS.split(' ').map(move |key| format!("{block}{key}"));
    let defaults = ["", "partition.*.", "pool.*."].into_iter().flat_map(within);
    let keys = OWN.split(' ').map(String::from).chain(defaults);
    (keys.flat_map(|key| KINDS.map(|kind| format!("{}.*.{key}", kind.word())))).collect()
});

pub(super) fn paths() -> impl Iterator<Item = &'static str> {
    PATHS.iter().map(String::as_str)
}

/// Acts on a key or a block, with the labels of the blocks that it is in. `None` unless that settles it:
/// a block is only noted, so that even an empty one is judged.
pub(super) fn read(
    settings: &mut Settings,
    path: &str,
    labels: &[String],
    field: Field<'_>,
) -> Option<Outcome> {
    let (word, rest) = path.split_once(".*")?;
    let kind = KINDS.into_iter().find(|kind| kind.word() == word)?;
    let (name, inner) = (labels.first()?, labels.last()?);
    let entry = settings.batch_systems.entry(name.clone());
    let config = entry.or_insert_with(|| Config::new(kind, name));
    if config.kind != kind {
        return Some(invalid(format!(
            "a {} block has this name already",
            config.kind.word()
        )));
    }
    let key = rest.trim_start_matches('.');
    match key {
        "ssh" => _ = config.ssh.get_or_insert_default(),
        "pool.*" => _ = config.virtual_pools.entry(inner.clone()).or_default(),
        _ => {}
    }
    paths()
        .any(|known| known == path)
        .then(|| set(config, key, inner, field))
}

fn set(config: &mut Config, key: &str, label: &str, field: Field<'_>) -> Outcome {
    let kind = config.kind;
    if let Some(key) = key.strip_prefix("ssh.") {
        return set_ssh(config.ssh.get_or_insert_default(), key, field);
    }
    if let Some(key) = key.strip_prefix("partition.*.") {
        let partition = config.partitions.entry(label.into()).or_default();
        let amount = || field.number(0..=u32::MAX).map(Some);
        match key {
            "description" => partition.description = field.optional()?,
            "slot_kind" => match SlotKind::from_word(&field.text()?) {
                None => return invalid("must be cpu, cuda or rocm"),
                kind => partition.slot_kind = kind,
            },
            "capacity.cpus" => partition.capacity.cpus = amount()?,
            "capacity.memory" => partition.capacity.memory_mb = amount()?,
            "capacity.gpus" => partition.capacity.gpus = amount()?,
            _ => set_default(&mut partition.defaults, kind, key, field)?,
        }
        return Ok(());
    }
    if let Some(key) = key.strip_prefix("pool.*.") {
        let pool = config.virtual_pools.entry(label.into()).or_default();
        match key {
            "description" => pool.description = field.optional()?,
            "partition" => pool.partition = field.name()?,
            _ => set_default(&mut pool.defaults, kind, key, field)?,
        }
        return Ok(());
    }
    match key {
        "job_dir" => config.job_dir = shared_path(field)?,
        "env" => {
            for (name, value) in field.map()? {
                if !is_word(&name, "_")
                    || name.starts_with(char::is_numeric)
                    || value.contains('\0')
                {
                    return invalid(format!("{name:?} cannot be a shell's variable"));
                }
                config.env.insert(name, value);
            }
        }
        "users" => {
            for (token, user) in field.map()? {
                config.users.insert(token, unix_user(user)?);
            }
        }
        "allow_root" => config.allow_root = field.flag()?,
        "keep_directories" => config.keep_directories = field.flag()?,
        "poll_interval" => config.poll_interval = field.period()?,
        "inventory_interval" => config.inventory_interval = field.period()?,
        "sweep_interval" => config.sweep_interval = field.period()?,
        "command_timeout" => config.command_timeout = field.period()?,
        "file_grace" => config.file_grace = field.duration()?,
        "nice_step" => config.nice_step = field.number(0..=1_000_000)?,
        "compute_pool" => config.compute_pool = field.optional()?,
        "auxiliary_pool" => config.auxiliary_pool = field.optional()?,
        _ => set_default(&mut config.defaults, kind, key, field)?,
    }
    Ok(())
}

fn set_ssh(ssh: &mut Ssh, key: &str, field: Field<'_>) -> Outcome {
    match key {
        "host" => match field.text()? {
            host if is_word(&host, ".-_:") => ssh.host = host,
            _ => {
                return invalid(
                    "must be a host's name or address; the login and the port have keys of their own",
                );
            }
        },
        "port" => ssh.port = Some(field.number(1..=u16::MAX)?),
        "user" => ssh.user = Some(unix_user(field.text()?)?),
        "identity_file" => ssh.identity_file = Some(field.name()?),
        "options" => ssh.options = lines(field)?,
        _ => ssh.sudo = field.flag()?,
    }
    Ok(())
}

fn set_default(defaults: &mut Defaults, kind: Kind, key: &str, field: Field<'_>) -> Outcome {
    match key {
        "options" => {
            defaults.options = field.texts()?;
            check_options(kind, &defaults.options).or_else(invalid)?;
        }
        "project" => defaults.project = Some(field.name()?),
        "gpu_type" => match field.text()? {
            _ if kind == Kind::Pbs => {
                return invalid("PBS has none; name the site's resource in `options`");
            }
            name if is_word(&name, "._-") => defaults.gpu_type = Some(name),
            _ => return invalid("must be letters, digits and any of `._-`"),
        },
        "request_gpus" => defaults.request_gpus = Some(field.flag()?),
        "runtime" => {
            defaults.runtime = Some(match field.text()?.as_str() {
                "apptainer" => Runtime::Apptainer,
                "podman" => Runtime::Podman,
                "enroot" => Runtime::Enroot,
                _ => return invalid("must be apptainer, podman or enroot"),
            });
        }
        "runtime_options" => defaults.runtime_options = lines(field)?,
        "image_cache" => defaults.image_cache = Some(shared_path(field)?),
        _ => defaults.setup = field.texts()?,
    }
    Ok(())
}

fn lines(field: Field<'_>) -> Outcome<Vec<String>> {
    match field.texts()? {
        texts if texts.iter().any(|it| it.contains(char::is_control)) => {
            invalid("must have no control character")
        }
        texts => Ok(texts),
    }
}

fn unix_user(name: String) -> Outcome<String> {
    match is_word(&name, "._-@") {
        true => Ok(name),
        false => invalid(format!("{name:?} is not a Unix user's name")),
    }
}

/// Batch systems read `%` and `\` in an output's path, and container runtimes `:` and `,` in a mount's.
fn shared_path(field: Field<'_>) -> Outcome<String> {
    field.absolute_path()?;
    match field.text()? {
        path if path.contains(|it: char| it.is_control() || "%\\:,".contains(it)) => {
            invalid("must not contain `%`, `\\`, `:`, `,` or a control character")
        }
        path => Ok(path),
    }
}

impl Settings {
    pub(super) fn settle_batch_systems(&mut self) -> Result<()> {
        for (name, config) in std::mem::take(&mut self.batch_systems) {
            let block = format!("{} {name:?}", config.kind.word());
            ensure!(
                self.runs_server,
                "{block}: only a server dispatches jobs, and server.enabled is not set"
            );
            let is_taken = self.server.backends.all().any(|other| other.name() == name);
            ensure!(!is_taken, "{block}: another block has this name");
            let cluster = Cluster::new(config, self.server.cluster_has_acls.subscribe());
            let cluster = cluster.map_err(|why| miette!("{block}: {why}"))?;
            self.server.backends.dispatchers.push(Arc::new(cluster));
        }
        Ok(())
    }
}
