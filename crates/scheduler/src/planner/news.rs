//! Taking in what the log has applied: changes to the state, and the fate of plans.

use std::sync::Arc;

use muster_model::allocation::{Allocation, StopReason};
use muster_model::evaluation::EvalStatus;
use muster_model::id::{JobKey, NodeId};
use muster_state::{Change, Delta, JobRecord, Plan, Refusal, Stale, State, Step, Stop};

use super::{PENALTY_PLANS, Planner};

impl Planner {
    /// Takes in one applied entry: its changes and, if it was a plan, the plan and any refusal.
    /// `state` includes the entry. It may include later ones too, if they are all observed before the
    /// next plan is asked for.
    pub fn observe(
        &mut self,
        state: &Arc<State>,
        changes: &[Change],
        plan: Option<(&Plan, Option<&Refusal>)>,
    ) {
        self.state = state.clone();
        self.stir_guests();
        changes.iter().for_each(|change| self.take_change(change));
        match plan.filter(|(plan, _)| plan.epoch == self.epoch) {
            Some((_, None)) => self.plan_committed(),
            Some((_, Some(refusal))) => self.plan_refused(refusal),
            None => (),
        }
    }

    fn take_change(&mut self, change: &Change) {
        match change {
            Change::Allocation(delta) => self.take_allocation(delta),
            Change::Node(Delta::Removed(node)) => {
                if let Some(slot) = self.ledger.fleet.slot(node.id()) {
                    self.reservations.release_slot(slot);
                }
                // What it ran no longer counts against any limit.
                self.room_freed(node.id());
                self.ledger.remove_node(node.id());
            }
            Change::Slack(node) => {
                if let Some(slot) = self.ledger.fleet.slot(*node) {
                    self.ledger.set_slack(slot, self.state.slack(*node));
                    self.chores.slack_changed(slot);
                    self.order.widen(|offer| offer.slots.extend([slot]));
                }
            }
            Change::Node(delta) => {
                let slot = self.ledger.put_node(delta.latest(), &self.state);
                self.room_freed(delta.latest().id());
                // Its runs may now count towards another value of a distinct property.
                let jobs = self.ledger.runs(slot).iter().map(|run| &run.template.key);
                let limited: Vec<_> = jobs
                    .filter(|job| self.waits_on_itself(job))
                    .cloned()
                    .collect();
                limited.iter().for_each(|job| self.want(job));
            }
            Change::Evaluation(Delta::Created(eval)) if eval.status == EvalStatus::Pending => {
                self.schedule(eval)
            }
            Change::Job(delta)
                if delta.before().map(|old| old.fence) != delta.after().map(|new| new.fence) =>
            {
                self.take_new_fence(delta)
            }
            Change::SchedulerConfig | Change::Pool(_) => {
                self.order.jobs().iter().for_each(|job| self.want(job))
            }
            Change::Queues => self.rebuild_queues(),
            Change::Job(_)
            | Change::Evaluation(_)
            | Change::Deployment(_)
            | Change::Access
            | Change::Variable(_)
            | Change::Namespace(_) => (),
        }
    }

    fn take_allocation(&mut self, delta: &Delta<Allocation>) {
        let allocation = delta.latest();
        // Room is as good as freed for a job that may now wait for the run, or evict it.
        let yields = delta.before().is_some_and(|old| {
            (old.is_wanted() && !allocation.is_wanted())
                || old.template.priority() > allocation.template.priority()
                || old.job().is_preemptible() != allocation.job().is_preemptible()
        });
        if self.ledger.observe(allocation) || yields {
            self.room_freed(allocation.node());
            if self.waits_on_itself(allocation.key()) {
                self.want(allocation.key());
            }
        }
        if delta.before().is_none()
            && let Some(slot) = self.ledger.fleet.slot(allocation.node())
        {
            self.ledger.learn(slot, &allocation.template);
        }
    }

    /// Whatever moved the fence has also made an evaluation.
    fn take_new_fence(&mut self, delta: &Delta<JobRecord>) {
        let record = delta.latest();
        self.order.unblock(&record.key);
        self.reservations.release(&record.key);
        if record.moved_to.is_some() || record.set_priority.is_some() {
            // An operator's order outranks who came first.
            self.reservations.release_pool(record.job().pool());
        }
        if let Some(track) = self.tracks.get_mut(&record.key) {
            track.wanted |= track.work.take().is_some();
        }
    }

    fn room_freed(&mut self, node: NodeId) {
        let slot = self.ledger.fleet.slot(node);
        self.order.widen(|offer| offer.slots.extend(slot));
        self.chores.room_freed();
    }

    /// Whether the end of one of a job's runs may let it start another on some other node.
    fn waits_on_itself(&self, job: &JobKey) -> bool {
        let waiting = self.order.waiting(job);
        waiting.is_some_and(|(_, waiting)| waiting.is_limited_by_zone())
    }

    fn plan_committed(&mut self) {
        let Some(plan) = self.in_flight.pop_front() else {
            return;
        };
        for Step { job, .. } in &plan.steps {
            if let Some(track) = self.tracks.get_mut(job) {
                track.plans_in_flight -= 1;
            }
            self.line_up(job);
        }
    }

    /// The plans behind a refused one will be refused too, so all are undone at once.
    fn plan_refused(&mut self, refusal: &Refusal) {
        self.epoch = self.epoch.next();
        if let Refusal::Stale(Stale::Job(job)) = refusal {
            // If it keeps changing, the work that it has just spoiled must get ahead of it.
            self.tracks.entry(job.clone()).or_default().penalty = PENALTY_PLANS;
            self.penalized.push(job.clone());
        }
        for plan in std::mem::take(&mut self.in_flight) {
            for step in &plan.steps {
                self.undo(step);
                let track = self.tracks.entry(step.job.clone()).or_default();
                (track.work, track.plans_in_flight) = (None, 0);
                self.want(&step.job);
            }
        }
    }

    fn undo(&mut self, step: &Step) {
        // No waiting job would ask for these again.
        let is_chore = |it: &Stop| matches!(it.reason, StopReason::OverQuota | StopReason::Revoked);
        if step.stops.iter().any(is_chore) {
            self.chores.start_over();
        }
        for row in step.starts.iter().flat_map(|starts| &starts.rows) {
            self.ledger.release(row.node, row.id);
            self.room_freed(row.node);
        }
        for allocation in step
            .stops
            .iter()
            .filter_map(|stop| self.state.allocations().get(stop.id))
        {
            if let Some((slot, position)) = self.ledger.find(allocation.node(), allocation.id()) {
                self.ledger
                    .set_stopping(slot, position, !allocation.is_wanted());
            }
        }
    }
}
