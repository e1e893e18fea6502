//! What a blocked job is waiting for, and whether it is worth waking.

use std::collections::BTreeSet;
use std::sync::Arc;

use muster_model::id::JobKey;
use muster_model::time::{Span, Timestamp};

use crate::fleet::{Filter, Slot};
use crate::ledger::Ledger;
use crate::place::{Claimant, Likeness, Reach, Unit};
use crate::queues::{Amounts, Measure, QueueId, Queues, Refusal, Rule, Standing};
use crate::reservations::Reservations;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Obstacle {
    Room,
    Rule(Refusal),
    /// There is room, but it is kept for this job.
    Reserved(JobKey),
}

/// Some units of one kind that could not start.
pub(crate) struct Want {
    pub(crate) unit: Arc<Unit>,
    pub(crate) units: u32,
    /// What the next one would add to its queue, given the runs that it replaces.
    pub(crate) need: Amounts,
    /// Whether a copy would take the place of one of its job's runs, and so have that room too.
    pub(crate) replaces: bool,
    /// It has its own node or brings its own room, so that reservations are not its concern.
    pub(crate) is_exempt: bool,
    pub(crate) obstacle: Obstacle,
    /// The revision of the fleet in which it could never fit, if that is so.
    pub(crate) hopeless_in: Option<u64>,
    /// Its unit's [`Unit::peers_revision`] when no node had room for it.
    pub(crate) peers_revision: u64,
}

/// What is being offered to the blocked jobs, one after another.
#[derive(Default)]
pub(crate) struct Offer {
    /// The nodes that have gained room.
    pub(crate) slots: BTreeSet<Slot>,
    /// Any node may have room for some that were kept from it.
    pub(crate) everywhere: bool,
    /// A chance to reclaim.
    pub(crate) claims: bool,
}

pub(crate) struct Waiting {
    /// Never empty.
    pub(crate) wants: Vec<Want>,
    pub(crate) claimant: Claimant,
    pub(crate) since: Timestamp,
}

/// All that decides whether a job of one leaf takes an offer.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Kind {
    filters: Vec<Filter>,
    likeness: Likeness,
    duration: Option<Span>,
    priority: i32,
    /// Whether it evicts at all, and whether by priority.
    reach: (bool, bool),
    /// Whether it is preemptible, a controller and revocable.
    class: [bool; 3],
    user: String,
    groups: Vec<String>,
}

/// What holds a want back, without the amounts, which change all the time.
#[derive(PartialEq)]
pub(crate) struct Plight {
    is_hopeless: bool,
    rule: Option<(Rule, QueueId, Measure)>,
    holder: Option<JobKey>,
}

impl Want {
    pub(crate) fn plight(&self) -> Plight {
        let (rule, holder) = match &self.obstacle {
            Obstacle::Room => (None, None),
            Obstacle::Rule(it) => (Some((it.rule.clone(), it.queue, it.measure)), None),
            Obstacle::Reserved(job) => (None, Some(job.clone())),
        };
        Plight {
            is_hopeless: self.hopeless_in.is_some(),
            rule,
            holder,
        }
    }

    pub(crate) fn lacks_only_room(&self) -> bool {
        self.hopeless_in.is_none() && !matches!(self.obstacle, Obstacle::Rule(_))
    }

    /// Whether other queues have what it lacks.
    fn could_be_given(&self) -> bool {
        let leaf = self.unit.account.leaf;
        self.hopeless_in.is_none()
            && match &self.obstacle {
                Obstacle::Rule(refusal) => refusal.is_shared(leaf) && !refusal.is_outright(),
                _ => true,
            }
    }

    /// What it adds to its queue's demand: not what could never fit, or what the queue's own rules
    /// would hold back.
    pub(crate) fn demand(&self, queues: &Queues) -> Amounts {
        if !self.could_be_given() {
            return Amounts::default();
        }
        let allowed = queues.allowance(&self.unit.account, &self.unit.size).max(1);
        self.unit.size * allowed.min(self.units.into())
    }

    /// Its rights to reclaim, if it has any.
    pub(crate) fn standing(&self, ledger: &Ledger, since: Timestamp) -> Option<Standing> {
        let (unit, queues) = (&self.unit, &ledger.queues);
        let has_waited =
            ledger.now >= since + queues[unit.account.leaf].properties.preemption_delay();
        self.could_be_given().then_some(())?;
        queues.standing(&unit.account, &unit.size, unit.priority, has_waited)
    }

    /// May say yes wrongly, for it leaves some things to the search; never no. `offered` is `None`
    /// for all nodes.
    pub(crate) fn has_room(
        &self,
        claimant: &Claimant,
        ledger: &mut Ledger,
        offered: Option<&BTreeSet<Slot>>,
    ) -> bool {
        let (unit, is_gang) = (&self.unit, self.unit.account.is_gang);
        if !claimant.evicts() && !unit.is_within_free_room(ledger) {
            return false;
        }
        let some_copy_fits = unit.parts.iter().any(|part| {
            let feasible = ledger.fleet.feasible(&part.need.shape.filters);
            let mut fits = |slot| claimant.could_take(ledger, &part.need, slot, self.replaces);
            match offered {
                Some(slots) => (slots.iter()).any(|it| feasible.slots.contains(*it) && fits(*it)),
                None => feasible.slots.ones().any(fits),
            }
        });
        some_copy_fits && (!is_gang || claimant.could_take_all(ledger, unit))
    }

    /// Brings its obstacle up to date, and says whether it could now start.
    fn is_clear(
        &mut self,
        claimant: &Claimant,
        ledger: &mut Ledger,
        reservations: &mut Reservations,
        offer: &Offer,
    ) -> bool {
        if let Some(refusal) = ledger.queues.refusal(&self.unit.account, &self.need) {
            self.obstacle = Obstacle::Rule(refusal);
            return false;
        }
        if !self.is_exempt
            && let Some(head) = reservations.head_of_line(&self.unit, &ledger.queues)
        {
            if !matches!(&self.obstacle, Obstacle::Reserved(job) if job == head) {
                self.obstacle = Obstacle::Reserved(head.clone());
            }
            return false;
        }
        // It has passed over whatever was offered while a rule held it.
        let was_held = matches!(self.obstacle, Obstacle::Rule(_));
        let peers_revision = self.unit.peers_revision(ledger);
        let peers_moved = peers_revision != self.peers_revision;
        let offered = Some(&offer.slots).filter(|_| !offer.everywhere && !was_held && !peers_moved);
        if was_held {
            self.obstacle = Obstacle::Room;
        }
        if self
            .hopeless_in
            .is_some_and(|it| it != ledger.fleet_revision || peers_moved)
        {
            self.hopeless_in = (!self.unit.could_ever_fit(ledger)).then_some(ledger.fleet_revision);
        }
        if !self.has_room(claimant, ledger, offered) {
            self.peers_revision = peers_revision;
            return false;
        }
        let Some(holds) = (!self.is_exempt)
            .then(|| reservations.impose(&self.unit, ledger))
            .flatten()
        else {
            return true;
        };
        let has_room = self.has_room(claimant, ledger, offered);
        self.obstacle = Obstacle::Reserved(holds.lift(ledger));
        has_room
    }
}

impl Waiting {
    pub(crate) fn leaf(&self) -> QueueId {
        self.wants[0].unit.account.leaf
    }

    pub(crate) fn demand(&self, queues: &Queues) -> Amounts {
        let each = self.wants.iter().map(|want| want.demand(queues));
        each.fold(Amounts::default(), |sum, amounts| sum + amounts)
    }

    /// Whether one of its job's runs may keep it off other nodes than the run's own.
    pub(crate) fn is_limited_by_zone(&self) -> bool {
        let parts = self.wants.iter().flat_map(|want| &want.unit.parts);
        let mut rules = parts.flat_map(|part| &part.need.shape.distinct);
        rules.any(|rule| rule.property.is_some())
    }

    /// `None` for a job that is like no other, as is one that has runs of its own to reckon with.
    pub(crate) fn kind(&self, queues: &Queues) -> Option<Kind> {
        let ([want], claimant) = (&self.wants[..], &self.claimant) else {
            return None;
        };
        let (unit, account) = (&want.unit, &want.unit.account);
        let has_runs = queues.has_runs(&claimant.job);
        (!(has_runs || account.is_gang || want.replaces || want.is_exempt)).then_some(())?;
        let (shape, job) = (&unit.parts.first()?.need.shape, &account.job);
        let by_priority = matches!(
            claimant.reach,
            Reach::Leaf {
                by_priority: true,
                ..
            }
        );
        Some(Kind {
            likeness: Likeness::of(shape).filter(|_| want.need == unit.size)?,
            filters: shape.filters.clone(),
            duration: unit.duration(),
            priority: claimant.priority,
            reach: (claimant.evicts(), by_priority),
            class: [job.is_preemptible(), job.controller, job.revocable],
            user: account.membership.submitter.user.clone(),
            groups: account.membership.submitter.groups.clone(),
        })
    }

    /// Whether it would have a right to reclaim once it had waited long enough.
    pub(crate) fn could_claim_in_time(&self, ledger: &Ledger) -> bool {
        let long_ago = Timestamp::default();
        (self.wants.iter()).any(|it| it.standing(ledger, long_ago).is_some())
    }

    /// Whether the job should have a turn. If not, it may get a reservation instead.
    pub(crate) fn takes(
        &mut self,
        offer: &Offer,
        ledger: &mut Ledger,
        reservations: &mut Reservations,
    ) -> bool {
        let (claimant, mut has_changed) = (&self.claimant, false);
        let is_clear = self.wants.iter_mut().any(|want| {
            let before = (want.could_be_given(), want.lacks_only_room());
            let is_clear = want.is_clear(claimant, ledger, reservations, offer);
            has_changed |= before != (want.could_be_given(), want.lacks_only_room());
            is_clear
        });
        if has_changed {
            let pending = (self.leaf(), self.demand(&ledger.queues));
            ledger.queues.set_pending(&claimant.job, Some(pending));
        }
        let mut wants = self.wants.iter();
        if is_clear || (offer.claims && wants.any(|it| it.standing(ledger, self.since).is_some())) {
            return true;
        }
        reservations.consider(self, ledger);
        false
    }
}
