//! One try at submitting a unit: its record first, then its directory and its job.

use std::collections::BTreeSet;

use muster_backend::Dispatcher;
use muster_backend::PoolKind;
use muster_model::dispatch::Dispatch;
use muster_model::job::{Task, TaskGroup};

use super::link::Link;
use super::{BARE_SECONDS, DispatchLoop, HEIR_OF, exclusions};
use crate::directory::{self, Claim};
use crate::script::{Blueprint, ScriptError};
use crate::shell::NoAnswer;
use crate::store::{Changes, Store, Unit};
use crate::support::{Placed, UnknownPool};
use crate::system::{self, OptionError, Request};

/// Between the end of `max_run_duration` and the tasks' signal, muster has to notice and to call.
const SECONDS_TO_NOTICE: u64 = 30;

/// Why a unit cannot be turned into a batch job.
#[derive(Debug, thiserror::Error)]
pub(super) enum AttemptError {
    #[error(transparent)]
    Pool(#[from] UnknownPool),
    /// The first finding of the check that a submitted job gets.
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Options(#[from] OptionError),
    #[error(transparent)]
    Script(#[from] ScriptError),
    #[error(transparent)]
    Panicked(tokio::task::JoinError),
}

pub(super) enum Launched {
    /// It was stopped before it had a record.
    Withdrawn,
    /// It cannot be turned into a job. It has a record only if it had one before.
    Unfit(AttemptError),
    /// The cluster could not be reached, so nothing was done there.
    Unreached(NoAnswer),
    /// A rejection comes with the claim taken.
    Tried(system::Submission),
}

impl DispatchLoop {
    pub(super) fn attempt(
        &self,
        unit: &Unit,
        mut record: Dispatch,
        is_open: bool,
    ) -> Result<Attempt, AttemptError> {
        let (cluster, system, first) =
            (&self.link.cluster, self.link.system(), &unit.allocations[0]);
        let inventory = cluster.inventory().unwrap_or_default();
        let mhz_per_core = cluster.known().mhz_per_core;
        let placed = Placed::new(
            &cluster.config,
            &inventory,
            &unit.pool,
            first.job(),
            mhz_per_core,
        )?;
        // The configuration and the cluster may have changed since the job was accepted.
        if let Some(error) = placed.check(&record.user).errors.into_iter().next() {
            return Err(AttemptError::Refused(error));
        }
        let mut givers = BTreeSet::new();
        let ranks = unit.allocations.iter().map(|heir| {
            let inheritance = self.store.inheritance(heir).and_then(|(giver, from)| {
                givers.insert(from.id.to_string());
                Some(directory::work_dir(&from.directory, from.rank_of(giver)?))
            });
            (heir.clone(), inheritance)
        });
        let ranks = ranks.collect();
        if !givers.is_empty() {
            record
                .notes
                .insert(HEIR_OF.into(), Vec::from_iter(givers).join(" "));
        }
        let mut request = request(&placed, unit)?;
        let to_stop = unit
            .allocations
            .iter()
            .map(|member| time_to_stop(member.group()));
        let to_stop = to_stop.max().unwrap_or(0);
        let sets_time = (request.options.iter()).any(|option| option.name.starts_with("tim"));
        let bare_seconds = request.seconds.filter(|_| to_stop > 0 && !sets_time);
        (record.notes).extend(bare_seconds.map(|bare| (BARE_SECONDS.into(), bare.to_string())));
        let level = self
            .launcher
            .levels
            .get(&(unit.pool.clone(), record.job.clone()));
        request.name = directory::name_of(&record.directory).into();
        request.directory.clone_from(&record.directory);
        request.seconds = bare_seconds.map(|bare| bare + to_stop).or(request.seconds);
        request.nice = system.nice(level.copied().unwrap_or(0), cluster.config.nice_step);
        let mut ineligible = BTreeSet::new();
        if system.can_exclude() {
            let by_options = placed.excluded(&BTreeSet::new());
            request.excluded = placed.excluded(&self.store.system().excluded);
            ineligible = &request.excluded - &by_options;
            exclusions::note_submitted(&mut record, &ineligible);
            ineligible.retain(|name| placed.machines().any(|machine| machine.name == *name));
        }
        Ok(Attempt {
            request,
            blueprint: Blueprint {
                system,
                directory: record.directory.clone(),
                user: record.user.clone(),
                region: self.store.region().into(),
                node: unit.node.clone(),
                slot_kind: placed.pool.slot_kind,
                has_overflowed_from_nodes: !matches!(
                    PoolKind::of(&self.store.state(), first.job().pool()),
                    Some(PoolKind::Dispatcher(_))
                ),
                defaults: placed.defaults,
                ranks,
            },
            record,
            is_open,
            bare_seconds,
            ineligible,
        })
    }
}

/// What a unit asks for, whichever it is and whenever it is submitted.
pub(super) fn request(placed: &Placed<'_>, unit: &Unit) -> Result<Request, OptionError> {
    let group = unit.allocations[0].group();
    let limits = (unit.allocations.iter()).map(|member| member.group().max_run_duration);
    let limit = limits
        .collect::<Option<Vec<_>>>()
        .and_then(|all| all.into_iter().max());
    Ok(Request {
        partition: placed.pool.partition.clone(),
        nodes: unit.allocations.len(),
        size: placed.requested(placed.size(group)),
        gpu_type: placed.gpu_type(group),
        seconds: limit.map(|limit| limit.0.unsigned_abs().div_ceil(1_000_000_000)),
        project: placed.defaults.project.clone(),
        options: placed.options()?,
        ..Request::default()
    })
}

/// In seconds. At its own time limit a batch system waits only briefly before it kills, so for tasks
/// that ask for longer that limit lies behind the one at which muster stops them.
fn time_to_stop(group: &TaskGroup) -> u64 {
    let timeouts = || group.tasks.iter().map(Task::kill_timeout);
    if timeouts().all(|timeout| timeout <= Task::default().kill_timeout()) {
        return 0;
    }
    SECONDS_TO_NOTICE
        + timeouts()
            .map(|timeout| timeout.to_duration().as_secs())
            .sum::<u64>()
}

pub(super) struct Attempt {
    pub(super) record: Dispatch,
    is_open: bool,
    request: Request,
    /// The time limit without the time to stop in, if the request has that.
    bare_seconds: Option<u64>,
    /// The machines that the request excludes only for as long as they are ineligible.
    ineligible: BTreeSet<String>,
    blueprint: Blueprint,
}

impl Attempt {
    pub(super) async fn make(self, link: &Link, store: &Store) -> Launched {
        use system::Submission::{Deferred, Rejected, Unknown};
        let (user, directory) = (self.record.user.clone(), self.record.directory.clone());
        let (blueprint, mut submit) = (self.blueprint, link.system().submit(&self.request));
        if let seconds @ Some(_) = self.bare_seconds {
            // A queue's own limit may leave no time to stop in. If both make a job, the claim lets one run.
            let bare = link.system().submit(&Request {
                seconds,
                ..self.request
            });
            submit = format!("{{ {submit} || {bare}; }}");
        }
        // A large gang's scripts take a while.
        let (signer, record) = (store.clone(), self.record.clone());
        let command = tokio::task::spawn_blocking(move || {
            let mut contents = blueprint.contents()?;
            let members: Vec<_> = blueprint
                .ranks
                .iter()
                .map(|(member, _)| member.clone())
                .collect();
            let receipt = signer.receipt(&record, &members);
            contents
                .files
                .extend(receipt.map(|line| (directory::RECEIPT.into(), line.into())));
            Ok(directory::create_and(
                &blueprint.directory,
                &contents,
                &submit,
            ))
        });
        let command = match command
            .await
            .unwrap_or_else(|error| Err(AttemptError::Panicked(error)))
        {
            Ok(command) => command,
            Err(why) => return Launched::Unfit(why),
        };
        // Either commit shows that this server still leads.
        let committed = match self.is_open {
            true => store.commit(Changes::default()).await,
            false => store.open(self.record).await,
        };
        if committed.is_err() {
            return Launched::Withdrawn;
        }
        let submission = match link.run("submit", &user, &[command]).await {
            Ok(outputs) => link.system().read_submission(&outputs[0]),
            Err(no_answer) if no_answer.may_have_run => Unknown(no_answer.to_string()),
            Err(no_answer) => return Launched::Unreached(no_answer),
        };
        let Rejected(why) = submission else {
            return Launched::Tried(submission);
        };
        if let Some(first) = self.ineligible.first()
            && link.system().lacks_machines(&why)
        {
            let names = match self.ineligible.len() - 1 {
                0 => format!("{first} is"),
                more => format!("{first} and {more} more are"),
            };
            return Launched::Tried(Deferred(format!(
                "it does not fit while {names} ineligible ({why})"
            )));
        }
        // An earlier attempt may have made a job, or a site's wrapper failed after this one had.
        let sealed = link
            .run("cancel", &user, &[directory::seal(&directory)])
            .await;
        Launched::Tried(
            match sealed.map(|outputs| Claim::read(&outputs[0].text())) {
                Ok(Claim::Sealed) => Rejected(why),
                _ => Unknown(why),
            },
        )
    }
}
