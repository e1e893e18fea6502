//! Taking broken nodes and devices out, trying them again, and giving back the attempts that they cost.
//!
//! Quarantines are stored. The evidence for new ones is not, so a new leader gathers it afresh.

mod back_offs;
mod holds;
mod sightings;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use muster_engine::ledger::Ledger;
use muster_engine::suspicion::{Evidence, Failure, Finding, Place, Sighting};
use muster_model::id::{JobKey, NodeId};
use muster_model::job::JobType;
use muster_model::node::Node;
use muster_model::restriction::{
    DEVICE_HEALTH_ATTRIBUTE, Ground, HEALTH_ATTRIBUTE, NodeRef, Quarantine, Suspect,
};
use muster_model::time::{Span, Timestamp};
use muster_state::{JobStatus, Order, Refund, State};

use self::back_offs::BackOffs;
use self::holds::Holds;
use crate::pods::Pods;
use crate::restrictions::{node_id, node_ref};

/// Before the first trial. It doubles with each that fails, and with each relapse.
const FIRST_PAUSE: Span = Span::minutes(1);
const MAX_PAUSE: Span = Span::hours(1);
/// A place that is taken out again within this time has relapsed.
const RELAPSE_WINDOW: Span = Span::hours(24);
/// How long a run has to last to pass a trial, beyond twice as long as the failures took.
const MIN_PROOF: Span = Span::minutes(1);
const MAX_PROOF: Span = Span::minutes(30);
/// Between two looks at the evidence.
const INTERVAL: Span = Span::millis(500);
/// Failures alone take out at most one in so many of a pool's nodes; and those of one tenant, one in so many.
const POOL_SHARE: usize = 3;
const TENANT_SHARE: usize = 10;

/// What a failure has cost whom.
struct Grievance {
    tenant: Box<str>,
    refund: Option<Refund>,
}

enum Accusation {
    Upheld(Quarantine),
    TooManyAreOut,
}

/// A run, with its failure if it had one.
type Ending = (Arc<Sighting>, Option<Arc<Failure<Grievance>>>);

#[derive(Default)]
pub(crate) struct Warden {
    evidence: Evidence<Grievance>,
    /// The nodes that have a quarantine, as of the last look.
    suspects: BTreeSet<NodeId>,
    /// What has ended on those since then.
    endings: Vec<Ending>,
    /// The nodes that report trouble themselves, or did until the last look.
    alarmed: BTreeSet<NodeId>,
    /// The last pause of each place that has been released, and when that was.
    released: BTreeMap<Suspect, (Span, Timestamp)>,
    /// The copies that have failed a trial without having done well anywhere.
    forgiven: BTreeSet<(JobKey, u32)>,
    pub(crate) holds: Holds,
    pub(crate) back_offs: BackOffs,
    next_look: Option<Timestamp>,
    /// Before this, only endings on suspects call for a look.
    rests_until: Timestamp,
}

impl Warden {
    pub(crate) fn new(state: &State) -> Self {
        let mut warden = Self::default();
        state.nodes(..).for_each(|node| warden.take_node(node));
        let batch = state
            .jobs(..)
            .filter(|record| record.job().job_type() == JobType::Batch);
        for run in batch.flat_map(|record| state.allocations().of_job(&record.key)) {
            if run.is_live()
                && run.progress().began.is_some()
                && state.partition(run.node()).is_none()
            {
                warden.note_start(run);
            }
        }
        warden.look_again();
        warden
    }

    pub(crate) fn take_node(&mut self, node: &Node) {
        if alarms(node).next().is_some() {
            self.alarmed.insert(node.id());
            self.look_again();
        }
    }

    /// Quarantines, their settings or their nodes have changed.
    pub(crate) fn look_again(&mut self) {
        self.next_look = Some(Timestamp::default());
    }

    pub(crate) fn next_deadline(&self) -> Option<Timestamp> {
        self.next_look
            .into_iter()
            .chain(self.holds.next_end())
            .chain(self.back_offs.next_end())
            .min()
    }

    fn note_success(&mut self, sighting: Sighting, now: Timestamp) {
        let sighting = Arc::new(sighting);
        self.note_ending(&sighting, None);
        self.evidence.note_success(sighting, now);
    }

    fn note_failure(&mut self, failure: Failure<Grievance>) {
        let failure = Arc::new(failure);
        self.note_ending(&failure.sighting, Some(&failure));
        self.holds.note_failure(&failure.sighting);
        self.back_offs.note_failure(&failure.sighting);
        self.evidence.note_failure(failure);
        if self.evidence.is_watching() {
            self.look_by(self.rests_until);
        }
    }

    fn note_ending(&mut self, sighting: &Arc<Sighting>, failure: Option<&Arc<Failure<Grievance>>>) {
        if self.suspects.contains(&sighting.node) {
            self.endings.push((sighting.clone(), failure.cloned()));
            self.look_again();
        }
    }

    fn look_by(&mut self, time: Timestamp) {
        self.next_look = Some(self.next_look.map_or(time, |next| next.min(time)));
    }

    /// Says whether the holds have changed.
    pub(crate) fn review_holds(&mut self, state: &State, ledger: &Ledger) -> bool {
        let is_on = !state.scheduler_config().quarantine_disabled;
        let caution =
            |failed: &Sighting| self.evidence.caution(failed, ledger.now).filter(|_| is_on);
        self.back_offs.review(state, ledger, caution)
            | (self.holds).review(ledger, |failed| {
                self.evidence
                    .doubt(failed, ledger, ledger.now)
                    .filter(|_| is_on)
            })
    }

    /// What has to be committed before anything more is planned. The state must have all its earlier orders.
    pub(crate) fn look(&mut self, state: &State, ledger: &Ledger, pods: &Pods) -> Vec<Order> {
        let now = ledger.now;
        if self.next_look.take_if(|due| *due <= now).is_none() {
            return Vec::new();
        }
        let (endings, mut orders) = (std::mem::take(&mut self.endings), Vec::new());
        self.suspects.clear();
        if state.scheduler_config().quarantine_disabled {
            return (state.quarantines())
                .map(|it| release(it, "quarantine is turned off"))
                .collect();
        }
        for quarantine in state.quarantines() {
            let node = node_id(&quarantine.suspect.node, pods)
                .filter(|id| ledger.fleet.slot(*id).is_some());
            let Some(node) = node else {
                let is_gone = match &quarantine.suspect.node {
                    NodeRef::Own(_) => true,
                    NodeRef::External { pool, .. } => {
                        pods.named(pool).is_none_or(|pool| pool.is_listed())
                    }
                };
                orders.extend(is_gone.then(|| release(quarantine, "its node has gone")));
                continue;
            };
            let place = (node, quarantine.suspect.device.clone());
            self.suspects.insert(node);
            let here = || {
                endings
                    .iter()
                    .filter(|(sighting, _)| sighting.is_at(&place))
            };
            let mut verdict = None;
            for (sighting, failure) in here() {
                let is_trial = sighting.placed >= quarantine.trial_time;
                let Some(failure) = failure else {
                    verdict = verdict.or(is_trial.then_some(true));
                    continue;
                };
                // It may be at fault itself, so it speaks against no health check, and gets only one more run.
                let is_doubtful =
                    is_trial && !self.evidence.does_well_elsewhere(failure, &place, now);
                if is_doubtful && quarantine.ground == Ground::Health {
                    continue;
                }
                verdict = verdict.or(is_trial.then_some(false));
                let refund = failure.detail.refund.clone();
                let refund = refund
                    .filter(|it| !is_doubtful || self.forgiven.insert((it.job.clone(), it.copy)));
                orders.extend(refund.map(Order::Refund));
            }
            orders.extend(self.tend(quarantine, &place, verdict, state, ledger));
            self.evidence.settle(&place);
        }
        self.forgiven.retain(|(job, _)| {
            state
                .job(job)
                .is_some_and(|it| it.status != JobStatus::Dead)
        });
        let mut new = self.take_alarms(state, now);
        if now >= self.rests_until {
            self.rests_until = now + INTERVAL;
            for finding in self.evidence.findings(ledger, now) {
                match self.accuse(&finding, &new, state, ledger) {
                    Some(Accusation::Upheld(quarantine)) => new.push((finding.place, quarantine)),
                    Some(Accusation::TooManyAreOut) => {
                        orders.extend(self.keep_victims_off(&finding.place, state, now))
                    }
                    None => {}
                }
            }
        }
        if self.evidence.is_watching() {
            self.look_by(self.rests_until);
        }
        for (place, quarantine) in new {
            self.suspects.insert(place.0);
            self.back_offs.forget(place.0);
            orders.extend(refunds(self.evidence.settle(&place).iter()));
            orders.push(Order::Quarantine(Box::new(quarantine)));
        }
        orders
    }

    /// Moves one quarantine on. `verdict` says whether a run has succeeded that was placed for its trial.
    fn tend(
        &mut self,
        quarantine: &Quarantine,
        place: &Place,
        verdict: Option<bool>,
        state: &State,
        ledger: &Ledger,
    ) -> Option<Order> {
        let now = ledger.now;
        let alarm = (state.node(place.0))
            .and_then(|node| alarms(node).find(|(device, _)| *device == place.1));
        let changed = |change: &dyn Fn(&mut Quarantine)| {
            let mut changed = quarantine.clone();
            change(&mut changed);
            Some(Order::Quarantine(Box::new(changed)))
        };
        if !quarantine.is_on_trial {
            return match alarm {
                Some(_) => None,
                None if quarantine.trial_time <= now => {
                    changed(&|it| (it.is_on_trial, it.trial_time) = (true, now))
                }
                None => {
                    self.look_by(quarantine.trial_time);
                    None
                }
            };
        }
        if let Some((device, node)) = place.1.as_ref().zip(state.node(place.0))
            && !(node.fingerprint.devices.iter())
                .any(|group| group.instances.iter().any(|each| each.id == *device))
        {
            return Some(release(quarantine, "the device has gone"));
        }
        if alarm.is_some() || verdict == Some(false) {
            let pause = doubled(quarantine.pause);
            return changed(&|it| {
                (it.is_on_trial, it.pause, it.trial_time) = (false, pause, now + pause)
            });
        }
        let runs = ledger
            .runs(ledger.fleet.slot(place.0)?)
            .iter()
            .filter(|run| {
                run.is_trial(quarantine.trial_time)
                    && run.status().has_begun
                    && place.1.as_ref().is_none_or(|id| run.has_device(id))
            });
        let proven = runs.map(|run| run.status().since + quarantine.proof).min();
        if verdict.is_none() && proven.is_none_or(|proven| proven > now) {
            self.look_by(proven.unwrap_or(now + quarantine.proof));
            return None;
        }
        self.released
            .retain(|_, (_, time)| *time + RELAPSE_WINDOW > now);
        self.released
            .insert(quarantine.suspect.clone(), (quarantine.pause, now));
        Some(release(quarantine, "it has passed its trial"))
    }

    fn take_alarms(&mut self, state: &State, now: Timestamp) -> Vec<(Place, Quarantine)> {
        self.alarmed.retain(|id| {
            state
                .node(*id)
                .is_some_and(|node| alarms(node).next().is_some())
        });
        let nodes = self.alarmed.iter().filter_map(|id| state.node(*id));
        let all =
            nodes.flat_map(|node| alarms(node).map(|(device, reason)| (node.id(), device, reason)));
        let new = all.filter_map(|(id, device, reason)| {
            let suspect = Suspect {
                node: NodeRef::Own(id),
                device: device.clone(),
            };
            state.quarantine(&suspect).is_none().then(|| {
                (
                    (id, device),
                    self.open(suspect, (Ground::Health, reason), MIN_PROOF, now),
                )
            })
        });
        let new = new.collect();
        // An alarm ends without a word.
        if !self.alarmed.is_empty() {
            self.look_by(now + MIN_PROOF);
        }
        new
    }

    /// For a place that is guilty, but has to stay in: the jobs that it has failed avoid its node, and get their attempts back.
    fn keep_victims_off(&mut self, place: &Place, state: &State, now: Timestamp) -> Vec<Order> {
        // Only jobs can be kept off. The streak of other pods stays, until the node can be taken out.
        let mut kinds = BTreeSet::new();
        for failure in self
            .evidence
            .streak(place)
            .filter(|failure| failure.detail.refund.is_some())
        {
            if !kinds.contains(&failure.sighting.kind)
                && self.evidence.does_well_elsewhere(failure, place, now)
            {
                kinds.insert(failure.sighting.kind);
            }
        }
        if kinds.is_empty() {
            return Vec::new();
        }
        kinds
            .iter()
            .for_each(|kind| self.back_offs.ban((place.0, *kind), state, now));
        let streak = self.evidence.settle(place);
        refunds(
            streak
                .iter()
                .filter(|failure| kinds.contains(&failure.sighting.kind)),
        )
        .collect()
    }

    /// `None` if its node is out already.
    fn accuse(
        &self,
        finding: &Finding,
        new: &[(Place, Quarantine)],
        state: &State,
        ledger: &Ledger,
    ) -> Option<Accusation> {
        let (place, node) = (&finding.place, node_ref(finding.place.0, ledger)?);
        // Its failures may just have been settled with its node's.
        self.evidence.streak(place).next()?;
        let mut tenants = self
            .evidence
            .streak(place)
            .map(|failure| &*failure.detail.tenant);
        let tenant = tenants
            .next()
            .filter(|first| tenants.all(|other| other == *first));
        let ground = Ground::Failures(tenant.map(str::to_owned));
        let all = || {
            state
                .quarantines()
                .map(|it| &**it)
                .chain(new.iter().map(|(_, it)| it))
        };
        if all().any(|it| {
            it.suspect.node == node && (it.suspect.device.is_none() || it.suspect.device == place.1)
        }) {
            return None;
        }

        let pool = &ledger
            .fleet
            .node(ledger.fleet.slot(place.0)?)
            .fingerprint
            .pool;
        let nodes = ledger
            .fleet
            .occupied()
            .filter(|(_, node)| node.takes_work() && node.pools.contains(pool));
        let nodes = nodes.count();
        let is_in_pool = |other: &NodeRef| match other {
            NodeRef::Own(id) => state
                .node(*id)
                .is_some_and(|node| node.fingerprint.pool == *pool),
            NodeRef::External { pool: own, .. } => own == pool,
        };
        let others = |is_counted: &dyn Fn(&Ground) -> bool| {
            let counted = all().filter(|it| {
                is_counted(&it.ground) && it.suspect.node != node && is_in_pool(&it.suspect.node)
            });
            counted
                .map(|it| &it.suspect.node)
                .collect::<BTreeSet<_>>()
                .len()
        };
        let is_too_many = (place.1.is_none() && others(&|_| true) + 1 >= nodes)
            || others(&|other| *other != Ground::Health) >= (nodes / POOL_SHARE).max(1)
            || (tenant.is_some()
                && others(&|other| *other == ground) >= (nodes / TENANT_SHARE).max(1));
        let count = self.evidence.streak(place).count();
        let reason =
            format!("{count} runs in a row failed there, of work that does well elsewhere");
        let (suspect, proof) = (
            Suspect {
                node,
                device: place.1.clone(),
            },
            finding.longest + finding.longest + MIN_PROOF,
        );
        Some(match is_too_many {
            true => Accusation::TooManyAreOut,
            false => Accusation::Upheld(self.open(
                suspect,
                (ground, reason),
                proof.min(MAX_PROOF),
                ledger.now,
            )),
        })
    }

    fn open(
        &self,
        suspect: Suspect,
        (ground, reason): (Ground, String),
        proof: Span,
        now: Timestamp,
    ) -> Quarantine {
        let last = self
            .released
            .get(&suspect)
            .filter(|(_, time)| *time + RELAPSE_WINDOW > now);
        let pause = last.map_or(FIRST_PAUSE, |(pause, _)| doubled(*pause));
        Quarantine {
            suspect,
            reason,
            since: now,
            ground,
            pause,
            trial_time: now + pause,
            is_on_trial: false,
            proof,
        }
    }
}

fn doubled(pause: Span) -> Span {
    MAX_PAUSE.min(pause + pause)
}

fn release(quarantine: &Quarantine, why: &str) -> Order {
    Order::Release {
        suspect: quarantine.suspect.clone(),
        why: why.into(),
    }
}

fn refunds<'a>(
    failures: impl Iterator<Item = &'a Arc<Failure<Grievance>>>,
) -> impl Iterator<Item = Order> {
    failures
        .filter_map(|failure| failure.detail.refund.clone())
        .map(Order::Refund)
}

/// What a node says is wrong with itself, or with a device.
fn alarms(node: &Node) -> impl Iterator<Item = (Option<String>, String)> {
    node.fingerprint
        .attributes
        .iter()
        .filter_map(
            |(name, said)| match name.strip_prefix(DEVICE_HEALTH_ATTRIBUTE) {
                Some(device) => Some((Some(device.to_owned()), format!("it reported {said}"))),
                None => (name == HEALTH_ATTRIBUTE)
                    .then(|| (None, format!("its health check failed: {said}"))),
            },
        )
}
