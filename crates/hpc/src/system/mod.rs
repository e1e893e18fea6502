//! The one interface to a batch system. It runs nothing: it words commands and reads their output.

pub(crate) mod pbs;
#[cfg(test)]
mod recordings;
pub(crate) mod slurm;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;

use muster_model::inventory::{Machine, Size};
use muster_model::time::Timestamp;

use crate::config::Kind;
use crate::shell::{Output, Query};

/// What `job.bash` exits with when another run has the claim.
const CLAIM_TAKEN: i32 = 75;

pub(crate) fn of(kind: Kind) -> &'static dyn System {
    match kind {
        Kind::Slurm => &slurm::Slurm,
        Kind::Pbs => &pbs::Pbs,
    }
}

/// Names the first of `options` that muster cannot pass on.
pub fn check_options(kind: Kind, options: &[String]) -> Result<(), OptionError> {
    of(kind).read_options(options).map(drop)
}

pub(crate) trait System: Debug + Send + Sync {
    /// Its name, in a sentence.
    fn title(&self) -> &'static str;

    /// Reads options as users write them, and refuses those that are muster's to give.
    fn read_options(&self, options: &[String]) -> Result<Vec<Setting>, OptionError>;

    /// The variables and functions that the job script needs of it.
    fn script_part(&self) -> &'static str;

    /// A command that submits the script in the request's directory.
    fn submit(&self, request: &Request) -> String;

    fn read_submission(&self, output: &Output) -> Submission;

    /// Every job that it has not yet forgotten, whoever's and wherever it is.
    fn list(&self) -> Query<Vec<Row>>;

    /// The same of one user's jobs, to be asked as that user: sites may hide one user's jobs from another.
    /// `None` if [`System::recall`] finds those.
    fn list_own(&self, user: &str) -> Option<Query<Vec<Row>>>;

    /// What it tells their owner about jobs that the listings lack.
    fn recall(&self, missing: &[Missing<'_>]) -> Query<Vec<Row>>;

    /// By job id, the machines that each of the user's queued jobs is kept off, if it has such lists.
    fn exclusions(&self, user: &str) -> Option<Query<BTreeMap<String, BTreeSet<String>>>>;

    /// A command that asks a job's script to stop its tasks in their own way and time.
    fn ring(&self, id: &str) -> String;

    /// A command that ends a job in the batch system's way.
    fn cancel(&self, id: &str) -> String;

    /// The nice value of work that has `level` kinds of more urgent work ahead of it.
    fn nice(&self, level: u32, step: u32) -> i64;

    /// A command that changes queued jobs.
    fn amend(&self, ids: &[String], change: &Amendment) -> String;

    fn can_exclude(&self) -> bool;

    /// Whether a rejection says that the machines which the job may use cannot hold it.
    fn lacks_machines(&self, _rejection: &str) -> bool {
        false
    }

    fn has_gpu_types(&self) -> bool;

    /// Its machines. This fails while its controller is down.
    fn sample(&self) -> Query<Sample>;
}

/// Each has the option as it was written.
#[derive(Debug, thiserror::Error)]
pub enum OptionError {
    #[error("option {0:?} has a control character")]
    ControlCharacter(String),
    #[error("{0:?} is not an option")]
    NotAnOption(String),
    #[error("option {0:?} needs a value")]
    NoValue(String),
    #[error("option {written:?}: sbatch has no -{letter}")]
    UnknownToSlurm { written: String, letter: char },
    #[error("option {written:?} (--{name}) is not allowed: {advice}")]
    ForbiddenInSlurm {
        written: String,
        name: String,
        advice: &'static str,
    },
    #[error("option {written:?} is not allowed: {advice}")]
    ForbiddenInPbs {
        written: String,
        advice: &'static str,
    },
    #[error(
        "option \"-l select={0}\" is not allowed: the number of chunks and their ncpus, ngpus and mem come from the job's count and resources"
    )]
    ResizesChunks(String),
}

/// An option for the submitting command. A Slurm option has its long name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Setting {
    pub(crate) name: String,
    pub(crate) value: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Request {
    pub(crate) name: String,
    pub(crate) directory: String,
    pub(crate) partition: String,
    pub(crate) nodes: usize,
    /// On each node. No memory is asked of a cluster that does not count it.
    pub(crate) size: Size,
    pub(crate) gpu_type: Option<String>,
    pub(crate) seconds: Option<u64>,
    pub(crate) project: Option<String>,
    pub(crate) options: Vec<Setting>,
    /// Machines that exist. The options' own exclusions are among them.
    pub(crate) excluded: BTreeSet<String>,
    pub(crate) nice: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Amendment {
    Nice(i64),
    Exclude(BTreeSet<String>),
    /// In seconds.
    TimeLimit(u64),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Submission {
    Accepted(String),
    /// Not now: there are too many jobs under some limit, or submissions are switched off.
    Deferred(String),
    Rejected(String),
    /// The job may or may not exist.
    Unknown(String),
}

pub(crate) struct Missing<'a> {
    pub(crate) name: &'a str,
    pub(crate) id: Option<&'a str>,
}

/// One job, as the batch system tells of it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Row {
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) user: String,
    /// It knows a job of muster's even after someone renames it.
    pub(crate) directory: String,
    pub(crate) partition: String,
    pub(crate) stage: Stage,
    /// The state, in the batch system's words.
    pub(crate) state: String,
    /// Why it waits.
    pub(crate) reason: String,
    pub(crate) machines: Vec<String>,
    /// Over all its machines.
    pub(crate) size: Size,
    pub(crate) submitted: Timestamp,
    pub(crate) nice: i64,
    /// It has been told to make way, whether or not it has ended yet.
    pub(crate) preempted: bool,
    /// The batch system means to start it again, or has.
    pub(crate) requeued: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum Stage {
    Queued,
    Prolog,
    Running,
    Suspended,
    Stopping,
    Ended(End),
    #[default]
    Unrecognised,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum End {
    Succeeded,
    /// The script ended by itself, or could not be started. A signal counts as 128 plus its number.
    Exited(i32),
    /// The batch system ended it, for this reason.
    Killed(String),
    TimedOut,
    Cancelled,
    Preempted,
    Lost(String),
}

impl Row {
    /// Slurm may take a job whose time limit is above that of its partition or account, or gives it more minutes of
    /// some resource than one job may have, and never start it.
    pub(crate) fn asks_for_too_long(&self) -> bool {
        let limits = [
            "partitiontimelimit",
            "maxwall",
            "minutesperjob",
            "minsperjob",
        ];
        mentions(&self.reason, &limits)
    }

    pub(crate) fn has_ended(&self) -> bool {
        matches!(self.stage, Stage::Ended(_))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Sample {
    pub(crate) partitions: BTreeSet<String>,
    pub(crate) default_partition: Option<String>,
    pub(crate) machines: Vec<Machine>,
}

fn mentions(text: &str, signs: &[&str]) -> bool {
    let text = text.to_lowercase();
    signs.iter().any(|sign| text.contains(sign))
}

/// The words of a command line, from options that may each be written as in a script's header:
/// `--qos high` is two words, but `--comment=a b` is one.
fn option_words(options: &[String]) -> Result<Vec<&str>, OptionError> {
    let mut words = Vec::new();
    for option in options {
        if option.contains(char::is_control) {
            return Err(OptionError::ControlCharacter(option.clone()));
        }
        let option = option.trim();
        match option.split_once(' ') {
            Some((name, value)) if name.starts_with('-') && !name.contains('=') => {
                words.extend([name, value.trim_start()]);
            }
            _ => words.push(option),
        }
    }
    Ok(words)
}

#[cfg(test)]
pub(crate) fn answer<T>(
    query: Query<T>,
    outputs: &[Output],
) -> Result<T, crate::shell::CommandError> {
    assert_eq!(query.commands.len(), outputs.len());
    (query.read)(outputs)
}
