//! `kubernetes "NAME" { … }`: a cluster whose pods this server schedules.

use std::sync::Arc;

use miette::{Result, ensure, miette};
use muster_kubernetes::{Kubernetes, Settings as Cluster, check_credentials};
use muster_model::pool::DEFAULT_POOL;

use super::rules::{Rule, check_pool_name};
use super::settings::Settings;
use super::value::{Field, Outcome, invalid};

/// The path of the block itself, which may be empty.
pub(super) const BLOCK: &str = "kubernetes.*";

macro_rules! keys {
    ($($key:ident = $read:expr,)+) => {
        &[$((concat!("kubernetes.*.", stringify!($key)), |settings, field| {
            let read: fn(Field<'_>) -> Outcome<_> = $read;
            declare(settings, field.label)?.$key = read(field)?;
            Ok(())
        })),+]
    };
}

pub(super) const RULES: &[(&str, Rule)] = keys! {
    kubeconfig = |it| it.optional(),
    context = |it| it.optional(),
    namespace = |it| object_name(it, "-", 63).map(Some),
    scheduler_name = |it| object_name(it, "-.", 253),
    gate = |it| object_name(it, "-._/", 253),
    queues_from_configmap = |it| it.flag().map(Some),
    placeholder_image = |it| it.name(),
    recovery_timeout = |it| it.period(),
    bind_concurrency = |it| it.number(1..=512),
};

pub(super) fn declare<'a>(settings: &'a mut Settings, name: &str) -> Outcome<&'a mut Cluster> {
    check_pool_name(name)?;
    if name == DEFAULT_POOL {
        return invalid("that is the pool of muster's own nodes");
    }
    Ok(settings.kubernetes.entry(name.into()).or_default())
}

fn object_name(field: Field<'_>, marks: &str, longest: usize) -> Outcome<String> {
    let name = field.text()?;
    let is_allowed = |each: char| each.is_ascii_alphanumeric() || marks.contains(each);
    if (1..=longest).contains(&name.len()) && name.chars().all(is_allowed) {
        return Ok(name);
    }
    invalid(format!(
        "must be 1 to {longest} letters, digits or any of `{marks}`"
    ))
}

impl Settings {
    pub(super) fn settle_kubernetes(&mut self) -> Result<()> {
        let count = self.kubernetes.len();
        for (name, cluster) in &mut self.kubernetes {
            ensure!(
                self.runs_server,
                "kubernetes {name:?}: only a server schedules pods, and server.enabled is not set"
            );
            if count > 1 {
                cluster.queues_from_configmap.get_or_insert(false);
            }
            let system = Kubernetes::new(name.clone(), cluster.clone());
            self.server.backends.binders.push(Arc::new(system));
        }
        Ok(())
    }

    /// Apart from `check`, because a file may be validated where its credentials are not.
    pub(crate) fn check_credentials(&self) -> Result<()> {
        self.kubernetes.iter().try_for_each(|(name, cluster)| {
            check_credentials(cluster).map_err(|why| miette!("kubernetes {name:?}: {why}"))
        })
    }
}
