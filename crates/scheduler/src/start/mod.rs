//! Starting a job's asks: past the rules of its queue and the reservations of others, onto nodes,
//! and if need be by reclaiming.

mod copies;
mod eviction;
mod gang_ports;
mod overflow;
mod whole;

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_model::allocation::{StopReason, Template};
use muster_model::id::{DeploymentId, EvalId, JobKey};
use muster_model::metrics::Metrics;
use muster_model::queue::{Membership, Quota};
use muster_model::time::Timestamp;

pub(crate) use self::overflow::overflow_time;
use crate::ask::{Ask, Wish};
use crate::count_of;
use crate::ledger::Ledger;
use crate::place::{Dice, Need, Part, Placer, Tenant, Unit};
use crate::queues::{Account, Amounts, QueueId, Queues, Refusal, Standing, needs_admission};
use crate::reservations::Reservations;
use crate::shape::Shape;
use crate::waiting::{Obstacle, Want};

/// What one turn works with.
pub(crate) struct Round<'a> {
    pub(crate) ledger: &'a mut Ledger,
    pub(crate) dice: &'a mut Dice,
    pub(crate) reservations: &'a mut Reservations,
    /// Since when the job has waited; now, if it has not.
    pub(crate) since: Timestamp,
    /// How many other leaves, or jobs of a fair leaf, want a turn.
    pub(crate) rivals: usize,
}

pub(crate) struct Starter {
    pub(crate) tenant: Tenant,
    membership: Arc<Membership>,
    eval: EvalId,
    pub(crate) leaf: QueueId,
    /// What could not start.
    pub(crate) wants: Vec<Want>,
    /// The same by group, for the job's evaluation.
    pub(crate) failures: BTreeMap<String, Metrics>,
}

impl Starter {
    pub(crate) fn new(
        tenant: Tenant,
        leaf: QueueId,
        membership: Arc<Membership>,
        eval: EvalId,
    ) -> Self {
        Self {
            leaf,
            tenant,
            membership,
            eval,
            wants: Vec::new(),
            failures: BTreeMap::new(),
        }
    }

    pub(crate) fn template(
        &self,
        shape: &Shape,
        deployment: Option<DeploymentId>,
        ledger: &mut Ledger,
    ) -> Template {
        Template {
            key: self.tenant.claimant.job.clone(),
            job: shape.job.clone(),
            group: shape.group,
            membership: self.membership.clone(),
            // A copy holds the priority that it claims with, even if it is of an earlier version.
            // Otherwise its victim could evict it in turn, for ever.
            priority: Some(self.tenant.claimant.priority).filter(|it| *it != shape.job.priority()),
            roster: None,
            claimed_at: Quota::new(),
            demand: shape.demand.clone(),
            profile: shape.profile.clone(),
            oversubscribed: self.tenant.policy.oversubscribes,
            eval: self.eval,
            deployment,
            orphan: false,
            outlined_work: None,
            metrics: ledger.fleet.feasible(&shape.filters).metrics.clone(),
            guest: shape.guest.clone(),
        }
    }

    /// What could not start adds this to its queue's demand.
    pub(crate) fn demand(&self, queues: &Queues) -> Amounts {
        let each = self.wants.iter().map(|want| want.demand(queues));
        each.fold(Amounts::default(), |sum, amounts| sum + amounts)
    }

    /// `parts` pairs each ask's template with its shape and its number of copies in the unit.
    fn unit<'a>(
        &self,
        parts: impl Iterator<Item = (&'a Arc<Template>, &'a Arc<Shape>, usize)>,
        ledger: &mut Ledger,
    ) -> Option<Arc<Unit>> {
        let (mut account, mut size) = (None, Amounts::default());
        let parts = parts.map(|(template, shape, copies)| {
            let (own, copies) = (ledger.queues.account(template), count_of(copies));
            size += own.size * copies.into();
            account.get_or_insert(own);
            let need = Need::new(shape.clone(), ledger);
            Part { need, copies }
        });
        let parts: Vec<_> = parts.collect();
        let is_distinct = parts
            .iter()
            .any(|part| !part.need.shape.distinct.is_empty());
        Some(Arc::new(Unit {
            parts,
            account: account?,
            size,
            priority: self.tenant.claimant.priority,
            residents: match is_distinct {
                true => self.tenant.residents.clone(),
                false => Default::default(),
            },
        }))
    }

    /// Finds out what keeps some units from starting. `holder` has room reserved that was off limits.
    fn want(
        &self,
        unit: Arc<Unit>,
        next: &[&Wish],
        units: usize,
        holder: Option<JobKey>,
        round: &mut Round<'_>,
    ) -> Want {
        let ledger = &mut *round.ledger;
        let is_pinned = next.iter().any(|wish| wish.node.is_some());
        let mut want = Want {
            need: less_credit(unit.size, next.iter().copied(), &unit.account, ledger),
            units: count_of(units),
            replaces: next.iter().any(|wish| wish.frees_room()) || !self.tenant.stopping.is_empty(),
            is_exempt: next.iter().any(|wish| is_exempt(wish)),
            obstacle: Obstacle::Room,
            hopeless_in: (!is_pinned && !unit.could_ever_fit(ledger))
                .then_some(ledger.fleet_revision),
            peers_revision: unit.peers_revision(ledger),
            unit,
        };
        if let Some(refusal) = ledger.queues.refusal(&want.unit.account, &want.need) {
            want.obstacle = Obstacle::Rule(refusal);
        } else if let Some(holder) =
            holder.filter(|_| want.has_room(&self.tenant.claimant, ledger, None))
        {
            want.obstacle = Obstacle::Reserved(holder);
        }
        want
    }

    /// Takes an ask's copies from it if its queues lack room for `total`, which stands for more work
    /// than theirs, and a claim could not help. Says whether it has.
    pub(crate) fn hold_back(
        &mut self,
        ask: &mut Ask,
        total: Amounts,
        round: &mut Round<'_>,
    ) -> bool {
        let template = Arc::new(self.template(&ask.shape, None, round.ledger));
        let Some(unit) = self.unit([(&template, &ask.shape, 1)].into_iter(), round.ledger) else {
            return false;
        };
        let queues = &round.ledger.queues;
        let may_claim = |it: &Refusal| it.is_shared(self.leaf) && queues.is_guaranteed(self.leaf);
        let Some(refusal) = (queues.refusal(&unit.account, &total)).filter(|it| !may_claim(it))
        else {
            return false;
        };
        let want = self.want(
            unit,
            &[],
            std::mem::take(&mut ask.copies).len(),
            None,
            round,
        );
        self.wants.push(Want {
            need: total,
            obstacle: Obstacle::Rule(refusal),
            ..want
        });
        true
    }

    /// A want's rights to reclaim, by entitlements that count it as demand.
    fn standing(&self, want: &Want, round: &mut Round<'_>) -> Option<Standing> {
        let (now, queues) = (round.ledger.now, &mut round.ledger.queues);
        let has_waited = now >= round.since + queues[self.leaf].properties.preemption_delay();
        ((has_waited && queues.is_guaranteed(self.leaf)) || queues.has_exposed_leaf())
            .then_some(())?;
        let demand = self.demand(queues) + want.demand(queues);
        queues.set_pending(&self.tenant.claimant.job, Some((self.leaf, demand)));
        queues.refresh();
        want.standing(round.ledger, round.since)
    }

    /// The template of work that starts by a claim.
    fn claiming(&self, template: &Template, queues: &Queues) -> Arc<Template> {
        let entitlement = queues[self.leaf].entitlement;
        Arc::new(Template {
            claimed_at: queues.names.quota(entitlement.positive()),
            ..template.clone()
        })
    }

    /// Notes for the evaluation that an ask's copies could not start.
    fn record_failure(
        &mut self,
        ask: &Ask,
        template: &Template,
        obstacle: &Obstacle,
        ledger: &mut Ledger,
    ) -> &mut Metrics {
        let group = ask.shape.task_group().name();
        let is_first = !self.failures.contains_key(group);
        let metrics = self.failures.entry(group.to_owned());
        let metrics = metrics.or_insert_with(|| Metrics::clone(&template.metrics));
        metrics.coalesced_failures += count_of(ask.copies.len()) - u32::from(is_first);
        match obstacle {
            Obstacle::Rule(refusal) => metrics.held = Some(refusal.describe(&ledger.queues)),
            Obstacle::Reserved(job) => {
                let holder = match job.namespace() == template.job.namespace() {
                    true => &format!("job {:?}", job.id()),
                    false => Metrics::UNNAMED_HOLDER,
                };
                metrics.held = Some([Metrics::RESERVED, holder].concat());
            }
            // A guest has no evaluation.
            Obstacle::Room if template.guest.is_some() => (),
            Obstacle::Room => {
                let placer = Placer::new(ledger, &mut self.tenant, ask.shape.clone());
                for (position, wish) in ask.copies.iter().enumerate() {
                    if (is_first && position == 0) || wish.node.is_some() {
                        placer.explain(wish.node, metrics);
                    }
                }
            }
        }
        metrics
    }
}

/// It has its own node or brings its own room.
fn is_exempt(wish: &Wish) -> bool {
    wish.node.is_some() || wish.frees_room()
}

/// What some wishes add to their queue. Each starts only after its predecessor has ended, and so may
/// count on that one's share, unless that went to others when it was evicted or given up as lost.
fn less_credit<'a>(
    size: Amounts,
    wishes: impl Iterator<Item = &'a Wish>,
    account: &Account,
    ledger: &Ledger,
) -> Amounts {
    let predecessors = wishes.filter_map(|wish| Some(&wish.succeeds.as_ref()?.previous));
    let runs = predecessors
        .filter(|it| {
            !(it.progress().stop).is_some_and(|why| why.is_eviction() || why == StopReason::Lost)
        })
        .filter_map(|it| ledger.find(it.node(), it.id()))
        .map(|(slot, position)| &ledger.runs(slot)[position].account);
    runs.filter(|it| it.leaf == account.leaf && !needs_admission(&it.job, &account.job))
        .fold(size, |need, it| need - it.size)
}

pub(crate) fn by_version(template: &Template) -> Template<u64> {
    template.with_job(template.job.version())
}
