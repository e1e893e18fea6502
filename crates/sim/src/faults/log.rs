//! The committed state, and a follower that has to arrive at the same one by the stored forms.

use std::sync::Arc;

use muster_scheduler::check;
use muster_state::{Change, Command, Entry, Plan, Refusal, Restore, State};

use super::violation::{Checked, Violation, ensure};

pub(super) struct Applied {
    pub(super) changes: Vec<Change>,
    pub(super) plan: Option<Arc<Plan>>,
    pub(super) refusal: Option<Refusal>,
}

pub(super) struct Log {
    pub(super) state: Arc<State>,
    follower: Option<State>,
}

impl Log {
    pub(super) fn new(has_follower: bool) -> Self {
        Self {
            state: Arc::default(),
            follower: has_follower.then(State::new),
        }
    }

    pub(super) fn apply(&mut self, term: u64, entry: Entry) -> Result<Applied, Violation> {
        let (index, mut changes) = (self.state.index() + 1, Vec::new());
        if let Some(follower) = &mut self.follower {
            drop(follower.apply(index, term, stored(&entry)?, &mut Vec::new()));
        }
        let plan = match &entry.command {
            Command::Plan(plan) => Some(plan.clone()),
            _ => None,
        };
        let result = Arc::make_mut(&mut self.state).apply(index, term, entry, &mut changes);
        ensure!(
            ConsistentState,
            result.is_ok() || changes.is_empty(),
            "a refused command changed something"
        );
        if !changes.is_empty() {
            let violations = check::violations(&self.state);
            ensure!(
                ConsistentState,
                violations.is_empty(),
                "{}",
                violations.join("; ")
            );
        }
        Ok(Applied {
            changes,
            plan,
            refusal: result.err(),
        })
    }

    pub(super) fn replace(&mut self, state: Arc<State>) -> Checked {
        if self.follower.is_some() {
            self.follower = Some(through_snapshot(&state)?);
        }
        self.state = state;
        Ok(())
    }

    /// The follower takes over, and the old leader comes back from a snapshot.
    pub(super) fn change_places(&mut self) -> Checked {
        let Some(follower) = self.follower.take() else {
            return Ok(());
        };
        let restored = through_snapshot(&self.state)?;
        ensure!(
            ConsistentState,
            are_alike(&follower, &self.state),
            "a follower's state differs from the leader's"
        );
        ensure!(
            ConsistentState,
            are_alike(&restored, &self.state),
            "the state differs after a snapshot"
        );
        (self.state, self.follower) = (Arc::new(follower), Some(restored));
        Ok(())
    }
}

fn through_snapshot(state: &State) -> Result<State, Violation> {
    let mut restore = Restore::default();
    for record in state.records() {
        restore.push(stored(&record)?)?;
    }
    Ok(restore.finish())
}

fn stored<T: serde::Serialize + serde::de::DeserializeOwned>(value: &T) -> Result<T, Violation> {
    let bytes = rmp_serde::to_vec_named(value)?;
    Ok(rmp_serde::from_slice(&bytes)?)
}

fn jobs(state: &State) -> impl Iterator<Item = Option<Vec<u8>>> {
    state.jobs(..).map(|record| rmp_serde::to_vec(record).ok())
}

fn are_alike(one: &State, other: &State) -> bool {
    (one.indexes(), one.epoch()) == (other.indexes(), other.epoch())
        && (one.lineage(), one.clock()) == (other.lineage(), other.clock())
        && one
            .allocations()
            .range(..)
            .eq(other.allocations().range(..))
        && one
            .evaluations()
            .by_age(..)
            .eq(other.evaluations().by_age(..))
        && one
            .deployments()
            .range(..)
            .eq(other.deployments().range(..))
        && one.nodes(..).eq(other.nodes(..))
        && jobs(one).eq(jobs(other))
}
