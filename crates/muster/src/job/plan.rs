//! `muster job plan`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;
use console::Style;
use miette::{Result, WrapErr};
use muster_api::client::Client;
use muster_api::view::{AllocationStub, DesiredUpdates, PlanRequest, PlanResponse};

use super::diff;
use crate::failures;
use crate::flags::optional_bool;
use crate::job_file::Reading;
use crate::output::units::Detail;
use crate::output::{Table, heading, row, say, say_in, warn};

/// 1 is taken: it means that allocations would be created or destroyed.
pub(crate) const PLAN_FAILED: u8 = 255;
/// Beyond this many, and without `-verbose`, victims are counted by job.
const MAX_LISTED_VICTIMS: usize = 10;

#[derive(Args)]
#[command(
    mut_arg("diff", optional_bool),
    after_help = "Exits 0 if no allocation would be created or destroyed, 1 if some would, and 255 on an error."
)]
pub(crate) struct Plan {
    /// The job file, or - for standard input
    file: PathBuf,
    /// With =false, leave out the differences
    #[arg(long)]
    diff: Option<bool>,
    #[command(flatten)]
    reading: Reading,
    #[command(flatten)]
    detail: Detail,
}

impl Plan {
    pub(super) async fn run(self, client: &Client) -> Result<ExitCode> {
        let file = self.reading.read(&self.file)?;
        let request = PlanRequest {
            job: Some(file.job.clone()),
            diff: self.diff.unwrap_or(true),
        };
        let plan = file.client(client).plan(file.job.id(), &request).await;
        let plan = plan.wrap_err_with(|| format!("cannot plan {}", file.name))?;
        if let Some(changes) = &plan.diff {
            diff::print(changes, self.detail.verbose);
        }
        print_dry_run(&plan, self.detail);
        warn(&plan.warnings);
        heading(&format!("Job Modify Index: {}", plan.job_modify_index));
        say!(
            "To submit it only if nobody has changed the job since, add your variables and namespace to:\n"
        );
        say!(
            "muster job run -check-index {} {}",
            plan.job_modify_index,
            self.file.display()
        );
        Ok(u8::from(plan.annotations.updates.values().any(disrupts)).into())
    }
}

fn disrupts(updates: &DesiredUpdates) -> bool {
    [
        updates.place,
        updates.stop,
        updates.migrate,
        updates.destructive_update,
        updates.canary,
    ] != [0; 5]
}

fn print_dry_run(plan: &PlanResponse, detail: Detail) {
    heading("Scheduler dry-run:");
    if plan.failed_groups.is_empty() {
        say_in(&Style::new().green(), "- All tasks successfully allocated.");
    } else {
        say_in(
            &Style::new().yellow(),
            "- WARNING: Failed to place all allocations.",
        );
        failures::print(&plan.failed_groups, "  ");
    }
    if let Some(time) = plan.next_periodic_launch.0 {
        say!(
            "- If submitted now, next periodic launch would be at {}.",
            crate::output::units::when(time)
        );
    }
    let victims = &plan.annotations.preempted_allocs;
    if !victims.is_empty() {
        heading("Preemptions:");
        victims_table(victims, detail).print();
    }
}

fn victims_table(victims: &[AllocationStub], detail: Detail) -> Table {
    if detail.verbose || victims.len() <= MAX_LISTED_VICTIMS {
        let rows = victims
            .iter()
            .map(|victim| row![victim.id, victim.job_id, victim.task_group]);
        return Table::new("Alloc ID|Job ID|Task Group", rows);
    }
    let mut counts = BTreeMap::new();
    for victim in victims {
        *counts
            .entry((&victim.job_id, &victim.namespace, &victim.job_type))
            .or_insert(0) += 1;
    }
    let rows = counts
        .iter()
        .map(|((job, namespace, kind), count)| row![job, namespace, kind, count]);
    Table::new("Job ID|Namespace|Job Type|Preemptions", rows)
}
