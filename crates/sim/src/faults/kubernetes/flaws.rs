//! The planted flaws that consist in telling the planner something false.

use muster_model::external::{Change, Status};

use crate::faults::Flaw;

/// Alters a change as a binder with `flaw` would. Returns false if that binder would leave it out.
pub(super) fn distort(flaw: Flaw, change: &mut Change, is_listing: bool) -> bool {
    match (flaw, change) {
        (Flaw::ListingsOmitBoundPods, Change::Task(_, task)) => {
            return !is_listing || task.status == Status::Waiting;
        }
        (Flaw::ListingsShowBoundPodsAsWaiting, Change::Task(_, task)) if is_listing => {
            task.status = Status::Waiting;
        }
        (Flaw::BindersIgnoreGangs, Change::Task(_, task)) => task.gang = None,
        (Flaw::BindersForgetGangsOnceBound, Change::Task(_, task)) => {
            task.gang.take_if(|_| task.status != Status::Waiting);
        }
        (Flaw::BindersIgnoreNewNodes, Change::Node(_)) => return is_listing,
        (Flaw::BindersKeepDeletedPods, Change::TaskGone(_)) => return false,
        _ => {}
    }
    true
}
