//! The settings by which a cluster looks after itself: autopilot, backups, its authority and draining on shutdown.

use std::fs;
use std::path::{Path, PathBuf};

use miette::{Result, miette};
use muster_api::transport::{Authority, Pair};
use muster_model::node::DrainSpec;
use muster_model::time::Span;

use super::settings::Settings;
use super::value::{Field, Outcome, invalid};
use crate::signals::INTERRUPT_EXIT;

#[derive(Clone, Copy, Default)]
pub(crate) struct Shutdown {
    pub(super) drain: Option<DrainSpec>,
    pub(super) leaves_on_interrupt: bool,
    pub(super) leaves_on_terminate: bool,
}

impl Shutdown {
    /// `signal` is the exit code that stands for it.
    pub(crate) fn drain_for(self, signal: u8) -> Option<DrainSpec> {
        let leaves = if signal == INTERRUPT_EXIT {
            self.leaves_on_interrupt
        } else {
            self.leaves_on_terminate
        };
        self.drain.filter(|_| leaves)
    }
}

pub(super) fn drain_on_shutdown(settings: &mut Settings, field: Field<'_>) -> Outcome {
    let (mut spec, mut is_forced) = (
        DrainSpec {
            deadline: Span::hours(1),
            ignore_system_jobs: false,
        },
        false,
    );
    for entry in field.entries()? {
        let field = Field::new(&entry.node, "");
        match entry.key.as_str() {
            "deadline" => spec.deadline = field.period()?.into(),
            "force" => is_forced = field.flag()?,
            "ignore_system_jobs" => spec.ignore_system_jobs = field.flag()?,
            other => {
                return invalid(format!(
                    "takes deadline, force and ignore_system_jobs, not {other}"
                ));
            }
        }
    }
    if is_forced {
        spec.deadline = Span::seconds(-1);
    }
    settings.shutdown.drain = Some(spec);
    Ok(())
}

/// Backups are named by the second.
pub(super) fn backup_interval(settings: &mut Settings, field: Field<'_>) -> Outcome {
    settings.server.backups.interval = field.period()?;
    if settings.server.backups.interval.as_secs() == 0 {
        return invalid("must be at least 1s");
    }
    Ok(())
}

impl Settings {
    pub(super) fn settle_upkeep(&mut self) {
        let Shutdown {
            drain,
            leaves_on_interrupt,
            leaves_on_terminate,
        } = self.shutdown;
        match (drain.is_some(), leaves_on_interrupt || leaves_on_terminate) {
            (true, false) => self.warnings.push(
                "client.drain_on_shutdown has no effect without leave_on_terminate or leave_on_interrupt".into(),
            ),
            (false, true) => self.warnings.push(
                "leave_on_terminate and leave_on_interrupt have no effect without client.drain_on_shutdown".into(),
            ),
            _ => {}
        }
        let hidden = &mut self.node.plugins.exec.hidden;
        hidden.extend(
            [&self.server.backups.directory, &self.authority_key_file]
                .into_iter()
                .flatten()
                .cloned(),
        );
        let key_file = self
            .authority_key_file
            .as_ref()
            .filter(|_| self.runs_server && self.security.tls.rpc);
        let read = |path: &PathBuf| read_authority(&self.security.tls.ca_file, path);
        // A cluster that has its authority needs no such file, so one from before a rotation must not stop a server.
        match key_file.map(read).transpose() {
            Ok(pair) => self.server.initial_authority = pair,
            Err(why) => self
                .warnings
                .push(format!("server.authority_key_file is not used: {why}")),
        }
    }
}

fn read_authority(certificates: &Path, key: &Path) -> Result<Pair> {
    let read = |path: &Path| {
        let unreadable =
            |error: &dyn std::error::Error| miette!("cannot read {}: {error}", path.display());
        let bytes = fs::read(path).map_err(|error| unreadable(&error))?;
        (muster_model::text::decode(&bytes).map(String::from)).map_err(|error| unreadable(&error))
    };
    let pair = Pair {
        certificate: read(certificates)?,
        key: read(key)?,
    };
    Authority::open(&pair)
        .map_err(|why| miette!("{}: {why} in {}", key.display(), certificates.display()))?;
    Ok(pair)
}
