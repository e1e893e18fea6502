//! One reconcile of one job, carried out in steps of bounded size.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashSet;
use muster_model::allocation::Template;
use muster_model::evaluation::{EvalStatus, Evaluation, Trigger};
use muster_model::id::{DeploymentId, EvalId, JobKey};
use muster_model::metrics::Metrics;
use muster_model::node::NodeStatus;
use muster_model::time::Timestamp;
use muster_state::{Starts, State, Step, Stop, Updates, Verdict};

use crate::ask::{Ask, Cohesion, Gang, Wish};
use crate::count_of;
use crate::ledger::Ledger;
use crate::place::{Dice, Placer, Tenant, Unmet};
use crate::reconcile::{InPlace, Occasion, UpdateCounts, reconcile};
use crate::shape::Shape;

/// Looking at this many nodes costs about as much as placing and committing one allocation.
const NODES_PER_UNIT: usize = 256;

pub(crate) struct Work {
    /// What is still to be committed of what needs no room.
    pending: Step,
    in_place: Vec<InPlace>,
    gang: Gang,
    /// `None` if there is nothing to place or update.
    tenant: Option<Tenant>,
    eval: Arc<Evaluation>,
    merged: Vec<EvalId>,
    failures: BTreeMap<String, Metrics>,
    /// Whether an earlier step has changed anything.
    has_acted: bool,
    /// The shapes that found no room.
    pub(crate) unmet: Vec<Unmet>,
    pub(crate) counts: BTreeMap<String, UpdateCounts>,
}

impl Work {
    /// Reconciles a job for all its evaluations that are due; `None` if it has none. No plan for the
    /// job may be in flight, because this reads what is committed.
    pub(crate) fn begin(
        state: &State,
        key: &JobKey,
        now: Timestamp,
        ledger: &mut Ledger,
        dice: &mut Dice,
    ) -> Option<Self> {
        let due: Vec<_> = state
            .evaluations()
            .open_of_job(key)
            .filter(|eval| eval.wait_until.is_none_or(|at| at <= now))
            .collect();
        let is_submission = |eval: &Evaluation| {
            matches!(
                eval.trigger,
                Trigger::JobRegister | Trigger::JobScaling | Trigger::PeriodicJob
            )
        };
        // The allocations are credited to the evaluation that a user is most likely to be watching.
        let eval = *due.iter().max_by_key(|eval| {
            (
                eval.status == EvalStatus::Pending,
                is_submission(eval),
                eval.create_index,
            )
        })?;
        let merged = due
            .iter()
            .filter(|other| other.id != eval.id && other.status == EvalStatus::Pending);
        let retry_failed = due.iter().any(|eval| {
            matches!(
                eval.trigger,
                Trigger::JobRegister | Trigger::NodeUpdate | Trigger::AllocStop
            )
        });

        let occasion = Occasion {
            state,
            key,
            now,
            retry_failed,
            new_deployment: DeploymentId::from_bits(dice.id()),
        };
        let mut reconciled = reconcile(&occasion, &mut ledger.fleet);
        let needed = !(reconciled.gang.asks.is_empty() && reconciled.in_place.is_empty());
        let tenant = state.job(key).filter(|_| needed).map(|record| {
            let mut tenant = Tenant::new(state, key, record.job());
            settle_in(&mut tenant, state, key, &reconciled.step.stops);
            tenant
        });
        // Taken from the end.
        reconciled.step.stops.reverse();
        Some(Self {
            pending: reconciled.step,
            in_place: reconciled.in_place,
            gang: reconciled.gang,
            tenant,
            eval: eval.clone(),
            merged: merged.map(|eval| eval.id).collect(),
            failures: reconciled.unmatched,
            has_acted: false,
            unmet: Vec::new(),
            counts: reconciled.counts,
        })
    }

    pub(crate) fn is_done(&self) -> bool {
        self.pending.stops.is_empty() && self.in_place.is_empty() && self.gang.asks.is_empty()
    }

    /// Does about `budget` units of work, and takes them off it. `None` if there is nothing to commit.
    pub(crate) fn advance(
        &mut self,
        state: &State,
        ledger: &mut Ledger,
        dice: &mut Dice,
        budget: &mut usize,
    ) -> Option<Step> {
        let allowance = if self.gang.cohesion == Cohesion::OnePlan {
            usize::MAX
        } else {
            *budget
        };
        let mut left = allowance;
        let rest = Step::new(self.pending.job.clone(), self.pending.fence);
        let mut step = std::mem::replace(&mut self.pending, rest);

        let stops = take_some(&mut step.stops, &mut left);
        self.pending.stops = std::mem::replace(&mut step.stops, stops);
        for allocation in step
            .stops
            .iter()
            .filter_map(|stop| state.allocations().get(stop.id))
        {
            if let Some((slot, position)) = ledger.find(allocation.node(), allocation.id()) {
                ledger.set_stopping(slot, position, true);
            }
        }
        while left > 0
            && let Some(mut update) = self.in_place.pop()
        {
            let metrics = ledger.fleet.feasible(&update.shape.filters).metrics.clone();
            let template = self.template(&update.shape, update.deployment, metrics);
            step.updates.push(Updates {
                template: by_version(&template),
                ids: take_some(&mut update.ids, &mut left),
            });
            self.in_place
                .extend(Some(update).filter(|update| !update.ids.is_empty()));
        }
        while left > 0
            && let Some(mut ask) = self.gang.asks.pop_front()
        {
            self.place(&mut ask, ledger, dice, &mut step, &mut left);
            if !ask.copies.is_empty() {
                self.gang.asks.push_front(ask);
            }
        }
        *budget = budget.saturating_sub(allowance - left);

        self.has_acted |= step.size() > 0;
        if self.is_done() && (self.has_acted || !self.repeats_itself()) {
            let (merged, failures) = (
                std::mem::take(&mut self.merged),
                std::mem::take(&mut self.failures),
            );
            step.verdict = Some(Verdict {
                eval: self.eval.id,
                merged,
                failures,
            });
        }
        (step.size() > 0 || step.verdict.is_some()).then_some(step)
    }

    /// Whether a blocked evaluation was tried again in vain, which is not worth a write.
    fn repeats_itself(&self) -> bool {
        let waiting = |failures: &BTreeMap<String, Metrics>| {
            failures
                .iter()
                .map(|(group, metrics)| (group.clone(), metrics.queued(self.eval.job_type)))
                .collect::<Vec<_>>()
        };
        self.eval.status == EvalStatus::Blocked
            && waiting(&self.eval.failures) == waiting(&self.failures)
    }

    fn template(
        &self,
        shape: &Shape,
        deployment: Option<DeploymentId>,
        metrics: Arc<Metrics>,
    ) -> Template {
        Template {
            key: self.pending.job.clone(),
            job: shape.job.clone(),
            group: shape.group,
            queue: shape.job.queue(),
            demand: shape.demand.clone(),
            oversubscribed: self
                .tenant
                .as_ref()
                .is_some_and(|tenant| tenant.policy.oversubscribes),
            eval: self.eval.id,
            deployment,
            metrics,
        }
    }

    fn place(
        &mut self,
        ask: &mut Ask,
        ledger: &mut Ledger,
        dice: &mut Dice,
        step: &mut Step,
        left: &mut usize,
    ) {
        let metrics = ledger.fleet.feasible(&ask.shape.filters).metrics.clone();
        let template = Arc::new(Template {
            queue: ask.queue.clone(),
            ..self.template(&ask.shape, ask.deployment, metrics)
        });
        let search_cost = ledger.fleet.width() / NODES_PER_UNIT;
        let Some(tenant) = &mut self.tenant else {
            return ask.copies.clear();
        };
        let mut placer = Placer::new(ledger, tenant, ask.shape.clone());
        let group = ask.shape.task_group().name();
        let (mut rows, mut failed) = (Vec::with_capacity(ask.copies.len().min(*left)), false);
        let mut replaces = false;

        while *left > 0
            && let Some(wish) = ask.copies.pop_front()
        {
            *left -= 1;
            if let Some(row) = placer.place(&wish, &template, dice, &mut step.stops) {
                rows.push(row);
                continue;
            }
            if wish.node.is_some_and(|node| placer.is_ruled_out(node)) {
                continue;
            }
            failed = true;
            replaces |= wish.frees_room();
            let first = !self.failures.contains_key(group);
            let metrics = self
                .failures
                .entry(group.to_owned())
                .or_insert_with(|| Metrics::clone(&template.metrics));
            if first || wish.node.is_some() {
                placer.explain(wish.node, metrics);
            }
            metrics.coalesced_failures += u32::from(!first);
            // The rest would fail likewise, unless each has its own node or frees its own room.
            if wish.node.is_none() && !ask.copies.iter().any(Wish::frees_room) {
                metrics.coalesced_failures += count_of(std::mem::take(&mut ask.copies).len());
            }
        }
        *left = left.saturating_sub(search_cost);
        self.unmet.extend(failed.then(|| placer.unmet(replaces)));
        if !rows.is_empty() {
            step.starts.push(Starts {
                template: by_version(&template),
                canary: ask.canary,
                rows,
            });
        }
    }
}

/// Tells the tenant where the job's runs are, once `stops` are carried out.
fn settle_in(tenant: &mut Tenant, state: &State, key: &JobKey, stops: &[Stop]) {
    let stops: HashSet<_> = stops.iter().map(|stop| stop.id).collect();
    for allocation in state
        .allocations()
        .of_job(key)
        .filter(|allocation| !allocation.has_ended())
    {
        if !allocation.is_wanted() || stops.contains(&allocation.id()) {
            tenant.add_stopping(allocation.node(), allocation.id());
        } else if state
            .node(allocation.node())
            .is_some_and(|node| node.status == NodeStatus::Ready)
        {
            tenant.add_resident(allocation.group().name(), allocation.node());
        }
    }
}

fn by_version(template: &Template) -> Template<u64> {
    template.with_job(template.job.version())
}

/// Takes from the end as many as `left` allows.
fn take_some<T>(items: &mut Vec<T>, left: &mut usize) -> Vec<T> {
    let count = items.len().min(*left);
    *left -= count;
    items.drain(items.len() - count..).rev().collect()
}
