//! What the scheduler can say about queues, waiting work and nodes. Asking changes nothing.

mod apps;
mod elsewhere;
mod load;
mod nodes;
mod queues;
mod why;

use muster_engine::Engine;
use muster_engine::explain::View;
use muster_model::allocation::{Allocation, StopReason};
use muster_model::queue::report::RunReport;
use muster_model::time::Timestamp;
use muster_state::State;

pub use muster_engine::explain::LongestWait;

pub use self::load::{PodNodeLoad, PoolLoad};
pub use self::nodes::{cheapest_to_vacate, misfit};
use crate::pods::Pods;
use crate::vocabulary::UsersWords;

const RESUME_COMMAND: &str = "muster operator scheduler set-config -pause-eval-broker=false";

/// Answers from the accounts that the planner decides by.
pub struct Explainer<'a> {
    state: &'a State,
    engine: &'a Engine,
    pods: &'a Pods,
}

impl<'a> Explainer<'a> {
    pub(crate) fn new(state: &'a State, engine: &'a Engine, pods: &'a Pods) -> Self {
        Self {
            state,
            engine,
            pods,
        }
    }

    fn view(&self, now: Timestamp) -> View<'a> {
        self.engine.view(now, &UsersWords)
    }

    /// At the time of the planner's last turn.
    fn present_view(&self) -> View<'a> {
        self.view(self.engine.ledger.now)
    }
}

pub fn run_report(allocation: &Allocation) -> RunReport {
    let stop = allocation.progress().stop;
    RunReport {
        id: allocation.id(),
        name: allocation.name(),
        namespace: allocation.key().namespace().to_owned(),
        job: allocation.key().id().to_owned(),
        queue: allocation.template.membership.queue.clone(),
        node: allocation.node(),
        state: allocation.run_state(),
        description: stop.map(StopReason::description).unwrap_or_default(),
        create_time: allocation.create_time,
    }
}
