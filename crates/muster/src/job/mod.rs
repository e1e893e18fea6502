//! `muster job`.

mod action;
mod batch;
mod change;
mod diff;
mod history;
mod init;
mod launch;
mod line;
mod plan;
mod restart;
mod run;
mod status;

use std::process::ExitCode;

use clap::Subcommand;
use miette::Result;

use crate::connection::Connection;

pub(crate) use plan::PLAN_FAILED;
pub(crate) use status::Status;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Start or update a job, and wait for the result
    Run(run::Run),
    /// Show what running a job file would change, and change nothing
    Plan(plan::Plan),
    /// Check a job file
    Validate(run::Validate),
    /// Write an example job file
    Init(init::Init),
    /// List the jobs, or show one
    Status(Status),
    /// Say why a job is waiting, and what would let it start
    Why(line::Why),
    /// Wait for batch jobs to end
    Wait(batch::Wait),
    /// Print the output of all of a job's copies, each line marked
    Logs(batch::Logs),
    /// Run the failed part of a batch job again
    Retry(batch::Retry),
    /// Lengthen a job's time limit
    Extend(batch::Extend),
    /// Cancel some elements of an array
    Cancel(batch::Cancel),
    /// Move a waiting job ahead in its queue
    Move(line::Move),
    /// Change a waiting job's priority, without making a new version
    Priority(line::Priority),
    /// Print a job as the cluster stores it
    Inspect(history::Inspect),
    /// List a job's allocations
    Allocs(status::Allocs),
    /// List a job's deployments
    Deployments(status::Deployments),
    /// List a job's versions
    History(history::History),
    /// List the changes made to a job's counts
    ScalingEvents(history::ScalingEvents),
    /// Name a version, which also keeps it from being forgotten
    #[command(subcommand)]
    Tag(history::Tag),
    /// Stop jobs
    Stop(change::Stop),
    /// Start a stopped job again
    Start(change::Start),
    /// Restart or replace a job's allocations, a few at a time
    Restart(restart::Restart),
    /// Run one of a task's `action` blocks inside it
    Action(action::Action),
    /// Set a group's count
    Scale(change::Scale),
    /// Go back to an earlier version
    Revert(change::Revert),
    /// Accept the canaries of the latest deployment
    Promote(change::Promote),
    /// Have the scheduler look at a job again
    Eval(change::Eval),
    /// Start one instance of a parameterized job
    Dispatch(launch::Dispatch),
    /// Act on a periodic job
    #[command(subcommand)]
    Periodic(launch::Periodic),
}

impl Command {
    pub(crate) fn run(self, connection: &Connection) -> Result<ExitCode> {
        match self {
            Self::Run(run) => run.run(connection),
            Self::Plan(plan) => connection.session(async |client| plan.run(client).await),
            Self::Validate(validate) => {
                connection.session(async |client| validate.run(client).await)
            }
            Self::Init(init) => init.run().map(|()| ExitCode::SUCCESS),
            Self::Status(status) => connection.session(async |client| status.run(client).await),
            Self::Why(why) => connection.session(async |client| why.run(client).await),
            Self::Wait(wait) => connection.session(async |client| wait.run(client).await),
            Self::Logs(logs) => connection.session(async |client| logs.run(client).await),
            Self::Retry(retry) => connection.session(async |client| retry.run(client).await),
            Self::Extend(extend) => connection.session(async |client| extend.run(client).await),
            Self::Cancel(cancel) => connection.session(async |client| cancel.run(client).await),
            Self::Move(change) => connection.session(async |client| change.run(client).await),
            Self::Priority(change) => connection.session(async |client| change.run(client).await),
            Self::Inspect(inspect) => connection.session(async |client| inspect.run(client).await),
            Self::Allocs(allocs) => connection.session(async |client| allocs.run(client).await),
            Self::Deployments(list) => connection.session(async |client| list.run(client).await),
            Self::History(history) => connection.session(async |client| history.run(client).await),
            Self::ScalingEvents(events) => {
                connection.session(async |client| events.run(client).await)
            }
            Self::Tag(tag) => connection.session(async |client| tag.run(client).await),
            Self::Stop(stop) => connection.session(async |client| stop.run(client).await),
            Self::Start(start) => connection.session(async |client| start.run(client).await),
            Self::Restart(restart) => {
                connection.session_to_end(async |client| restart.run(client).await)
            }
            Self::Action(action) => connection.session(async |client| action.run(client).await),
            Self::Scale(scale) => connection.session(async |client| scale.run(client).await),
            Self::Revert(revert) => connection.session(async |client| revert.run(client).await),
            Self::Promote(promote) => connection.session(async |client| promote.run(client).await),
            Self::Eval(eval) => connection.session(async |client| eval.run(client).await),
            Self::Dispatch(dispatch) => {
                connection.session(async |client| dispatch.run(client).await)
            }
            Self::Periodic(periodic) => {
                connection.session(async |client| periodic.run(client).await)
            }
        }
    }
}
