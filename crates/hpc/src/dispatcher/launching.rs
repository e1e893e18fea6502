//! The launch loop: from admitted work to a record, a directory and a job.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use muster_backend::Dispatcher;
use muster_model::dispatch::Phase;
use muster_model::id::{AllocId, JobKey};

use super::attempt::{self, Launched};
use super::pauses::{Lane, Pauses, Scope};
use super::sweeping::SearchError;
use super::{DispatchLoop, Done, SLOTS, SUBMITTING, Submission, Tracked, WORKERS};
use crate::journal::Journal;
use crate::reports::{self, Fate, News};
use crate::store::{Due, Unit};
use crate::support::{self, Placed};
use crate::system;
use crate::turns::{self, Contender};

#[derive(Default)]
pub(super) struct Launcher {
    /// First in line first.
    backlogs: Vec<Backlog>,
    underway: HashMap<AllocId, Lane>,
    pauses: Pauses,
    /// By user, how the search for work that the state has lost went. Nothing is submitted for a user
    /// until one has succeeded under this leader, as it could be work that is done already.
    searches: HashMap<String, Result<(), SearchError>>,
    /// The level of each job that waits, by pool: see [`turns::levels`].
    pub(super) levels: HashMap<(String, JobKey), u32>,
}

/// One job's units that wait to be submitted in one lane. Those that have a record come first.
struct Backlog {
    job: JobKey,
    lane: Lane,
    /// Each with its slots.
    units: VecDeque<(Unit, u64)>,
    is_explained: bool,
}

impl Launcher {
    pub(super) fn next_retry(&self, now: Instant) -> Option<Instant> {
        self.pauses.next_end(now)
    }

    /// One of the user's jobs has left the batch system, which may make room under a limit.
    pub(super) fn resume(&mut self, user: &str) {
        let lanes = self.backlogs.iter().map(|backlog| &backlog.lane);
        (self.pauses).resume(lanes.filter(|lane| lane.user == user), Instant::now());
    }

    /// A poll has told what became of a submission that went unanswered, so the cluster answers its user.
    /// If the submission made a job, there was nothing wrong with its request either.
    pub(super) fn unpause(&mut self, user: &str, accepted: Option<Lane>) {
        self.pauses.end(&Scope::User(user.into()));
        if let Some(lane) = accepted {
            self.pauses.end(&Scope::Lane(lane));
        }
    }

    pub(super) fn note_search(&mut self, user: &str, outcome: Result<(), SearchError>) {
        if !self.has_searched(user) {
            self.searches.insert(user.into(), outcome);
        }
    }

    fn has_searched(&self, user: &str) -> bool {
        self.searches.get(user).is_some_and(Result::is_ok)
    }

    /// The users whose work waits for a search.
    pub(super) fn users_held_up(&self) -> BTreeSet<String> {
        let users = self.backlogs.iter().map(|backlog| &backlog.lane.user);
        users
            .filter(|user| !self.has_searched(user))
            .cloned()
            .collect()
    }

    fn is_open(&self, lane: &Lane, now: Instant) -> bool {
        self.has_searched(&lane.user) && self.pauses.allow(lane, &self.underway.values(), now)
    }
}

impl DispatchLoop {
    /// Gathers what waits to be submitted. That takes a sample, which says what each pool is.
    pub(super) fn line_up(&mut self) {
        let cluster = self.link.cluster.clone();
        let Some(inventory) = cluster.inventory() else {
            return;
        };
        let owed = self
            .tracked
            .iter()
            .filter(|it| it.1.submission == Submission::Owed);
        let owed = owed.filter_map(|(id, _)| self.record(*id));
        let owed = owed.filter(|record| self.store.due(record) == Due::Follow);
        let mut units: Vec<_> = owed
            .filter_map(|it| Some((self.store.unit(&it)?, Ok(it.user))))
            .collect();
        units.sort_by_key(|(unit, _)| unit.allocations[0].index());
        for unit in self.store.admitted() {
            if !self.tracked.contains_key(&unit.id()) {
                let user = cluster.unix_user(&unit.allocations[0].template.membership.submitter);
                units.push((unit, user));
            }
        }
        let mhz_per_core = cluster.known().mhz_per_core;
        let (mut backlogs, mut requests) = (BTreeMap::new(), HashMap::new());
        for (unit, user) in units {
            let first = unit.allocations[0].clone();
            let user = match user {
                Ok(user) => user,
                Err(why) => {
                    self.refuse(unit.id(), &unit, &why.to_string());
                    continue;
                }
            };
            let shape = (
                first.key().clone(),
                first.job().version(),
                first.template.group,
                unit.pool.clone(),
            );
            let (size, request) = requests.entry(shape).or_insert_with(|| {
                let placed = Placed::new(
                    &cluster.config,
                    &inventory,
                    &unit.pool,
                    first.job(),
                    mhz_per_core,
                );
                // What cannot be requested fails as soon as it is tried.
                let asked = placed.ok().and_then(|placed| {
                    let request = attempt::request(&placed, &unit).ok()?;
                    let command: Arc<str> = cluster.system().submit(&request).into();
                    Some((placed.size(first.group()), command))
                });
                asked.unwrap_or_default()
            });
            let lane = Lane {
                user,
                pool: unit.pool.clone(),
                request: request.clone(),
            };
            let job = first.key().clone();
            let key = (unit.precedence.clone(), job.clone(), lane.clone());
            let backlog = backlogs.entry(key).or_insert_with(|| Backlog {
                job,
                lane,
                units: VecDeque::new(),
                is_explained: false,
            });
            let slots = support::slots(*size, unit.allocations.len());
            backlog.units.push_back((unit, slots));
        }
        self.launcher.backlogs = backlogs.into_values().collect();
        self.launcher.pauses.forget_unused(Instant::now());
        self.rank_waiting_jobs();
    }

    /// Orders the jobs that have work in line here, or queued in the batch system.
    fn rank_waiting_jobs(&mut self) {
        let state = self.store.state();
        let records = self
            .tracked
            .keys()
            .filter_map(|id| state.dispatches().of(*id));
        let queued = records
            .filter(|it| it.phase <= Phase::Queued)
            .map(|it| (&it.pool, &it.job));
        let lined = self
            .launcher
            .backlogs
            .iter()
            .map(|backlog| (&backlog.lane.pool, &backlog.job));
        let waiting: BTreeSet<_> = queued.chain(lined).collect();
        let inventory = self.link.cluster.inventory().unwrap_or_default();
        let mut partitions = BTreeMap::<_, Vec<_>>::new();
        for (pool, job) in waiting {
            if let (Some(precedence), Some(record)) = (self.store.precedence(job), state.job(job)) {
                let partition = inventory.pool(pool).map(|it| &it.partition);
                let turn = record.job().job_modify_index();
                partitions
                    .entry(partition)
                    .or_default()
                    .push((precedence, turn, pool, job));
            }
        }
        let mut levels = HashMap::new();
        for mut jobs in partitions.into_values() {
            jobs.sort();
            let turns: Vec<_> = jobs.iter().map(|it| (it.0.priority(), it.1)).collect();
            let keys = jobs.iter().map(|it| (it.2.clone(), it.3.clone()));
            levels.extend(keys.zip(turns::levels(&turns)));
        }
        self.launcher.levels = levels;
    }

    /// Starts as many submissions as there are free workers, and says why the rest wait.
    pub(super) fn launch(&mut self, now: Instant) {
        self.launcher
            .backlogs
            .retain(|backlog| !backlog.units.is_empty());
        if self.launcher.backlogs.is_empty() {
            return;
        }
        let mut held = HashMap::<_, u64>::new();
        for tracked in self
            .tracked
            .values()
            .filter(|it| it.submission != Submission::Owed)
        {
            *held.entry(tracked.job.clone()).or_default() += tracked.slots;
        }
        let contender = |backlog: &Backlog, held: &HashMap<JobKey, u64>| {
            let (unit, wanted) = backlog.units.front()?;
            let job = unit.allocations[0].job();
            Some(Contender {
                priority: unit.precedence.priority(),
                weight: job.hpc_weight(),
                held: held.get(&backlog.job).copied().unwrap_or(0),
                wanted: *wanted,
                max_slots: job.hpc_max_slots(),
            })
        };
        while self.launcher.underway.len() < WORKERS {
            let backlogs = self.launcher.backlogs.iter().enumerate();
            let open = backlogs.filter(|(_, backlog)| self.launcher.is_open(&backlog.lane, now));
            let chosen = turns::next(
                open.filter_map(|(at, backlog)| Some((at, contender(backlog, &held)?))),
            );
            let Some(backlog) = chosen.map(|at| &mut self.launcher.backlogs[at]) else {
                break;
            };
            let (Some((unit, slots)), lane) = (backlog.units.pop_front(), backlog.lane.clone())
            else {
                break;
            };
            *held.entry(backlog.job.clone()).or_default() += slots;
            self.start(&unit, slots, lane);
        }
        let state = self.store.state();
        for backlog in self
            .launcher
            .backlogs
            .iter_mut()
            .filter(|it| !it.is_explained)
        {
            let cap = contender(backlog, &held)
                .filter(Contender::is_capped)
                .and_then(|it| it.max_slots);
            let why = match (cap, self.launcher.pauses.why(&backlog.lane)) {
                (Some(most), _) => format!("the job has its hpc.max_slots of {most} in use"),
                (None, Some(why)) => why.into(),
                (None, None) => match self.launcher.searches.get(&backlog.lane.user) {
                    Some(Err(why)) => format!("cannot search job_dir for earlier work: {why}"),
                    _ => continue,
                },
            };
            let unopened = backlog
                .units
                .iter()
                .filter(|it| !self.tracked.contains_key(&it.0.id()));
            let members = unopened.flat_map(|(unit, _)| &unit.allocations);
            let members = members.filter_map(|it| state.allocations().get(it.id()));
            self.changes
                .reports
                .extend(members.filter_map(|it| reports::waiting(it, &why)));
            backlog.is_explained = true;
        }
    }

    fn start(&mut self, unit: &Unit, slots: u64, lane: Lane) {
        let (id, job) = (unit.id(), unit.allocations[0].key().clone());
        let stored = self.record(id);
        // It may have been stopped, and have ended, since it was lined up.
        if stored
            .as_ref()
            .is_some_and(|it| self.store.due(it) != Due::Follow)
        {
            return;
        }
        let is_open = stored.is_some();
        let record = stored.unwrap_or_else(|| {
            let parent = self.link.config().job_dir_of(&lane.user);
            let mut record =
                unit.record(lane.user.clone(), format!("{parent}/{}{id}", self.prefix));
            record.status = format!("being submitted to {}", self.link.system().title());
            record.notes.insert(SLOTS.into(), slots.to_string());
            record
        });
        let attempt = self.attempt(unit, record, is_open);
        if let Ok(attempt) = &attempt
            && is_open
            && self.record(id).as_ref() != Some(&attempt.record)
        {
            self.edited.insert(id, attempt.record.clone());
        }
        let tracked = (self.tracked.entry(id))
            .or_insert_with(|| Tracked::new(job, slots, Submission::Underway));
        tracked.submission = Submission::Underway;
        tracked.lane = Some(lane.clone());
        tracked
            .exclusions
            .note_agreement(&self.store.system().excluded);
        self.launcher.underway.insert(id, lane);
        let (link, store) = (self.link.clone(), self.store.clone());
        self.tasks.spawn(async move {
            let launched = match attempt {
                Ok(attempt) => attempt.make(&link, &store).await,
                Err(why) => Launched::Unfit(why),
            };
            Done::Launched(id, launched)
        });
    }

    pub(super) fn take_launch(&mut self, id: AllocId, launched: Launched) {
        use system::Submission::{Accepted, Deferred, Rejected, Unknown};
        let title = self.link.system().title();
        let (lane, record) = (self.launcher.underway.remove(&id), self.record(id));
        let (Some(lane), Some(tracked)) = (lane, self.tracked.get_mut(&id)) else {
            return;
        };
        let Some(mut record) = record else {
            self.tracked.remove(&id);
            let units = matches!(launched, Launched::Unfit(_)).then(|| self.store.admitted());
            let unit = units.into_iter().flatten().find(|unit| unit.id() == id);
            if let (Launched::Unfit(why), Some(unit)) = (&launched, unit) {
                self.refuse(id, &unit, &why.to_string());
            }
            return;
        };
        let doing = format!("{SUBMITTING}{}", lane.user);
        // Whether the user's submissions pause, and the lane's; `None` where this one does not tell.
        let pauses = match &launched {
            Launched::Tried(Accepted(_) | Rejected(_)) => [Some(false), Some(false)],
            Launched::Tried(Deferred(_)) => [Some(false), Some(true)],
            Launched::Tried(Unknown(_)) => [Some(true), Some(true)],
            Launched::Unreached(_) => [Some(true), None],
            Launched::Withdrawn => [None, Some(true)],
            Launched::Unfit(_) => [None, None],
        };
        let scopes = [Scope::User(lane.user.clone()), Scope::Lane(lane)];
        let mut to_pause = Vec::new();
        for (scope, pauses) in scopes.into_iter().zip(pauses) {
            match pauses {
                Some(true) => to_pause.push(scope),
                Some(false) => self.launcher.pauses.end(&scope),
                None => {}
            }
        }
        let (submission, status, trouble) = match launched {
            Launched::Tried(Accepted(job_id)) => {
                let status = format!("submitted to {title} as job {job_id}");
                (record.job_id, record.phase) = (Some(job_id), Phase::Queued);
                (Submission::Made, status, None)
            }
            Launched::Tried(Rejected(why)) => {
                self.link.cluster.note_success(&doing);
                return self.end_unrun(record, &format!("rejected by {title}: {why}"));
            }
            Launched::Unfit(why) if !tracked.may_exist => {
                return self.end_unrun(record, &why.to_string());
            }
            // The next poll finds the claim taken, or the job that an earlier attempt made.
            Launched::Unfit(why) => {
                tracked.submission = Submission::Made;
                record.cancel = Some(crate::now());
                self.tell(record, why.to_string());
                return self.scan_soon();
            }
            Launched::Tried(Deferred(why)) => (
                Submission::Owed,
                format!("{title} does not take it for now: {why}"),
                None,
            ),
            Launched::Tried(Unknown(why)) => (
                Submission::Made,
                format!("no answer from {title}: {why}"),
                Some(why),
            ),
            Launched::Unreached(why) => (
                Submission::Owed,
                format!("cannot reach {title}: {why}"),
                Some(why.to_string()),
            ),
            Launched::Withdrawn => (Submission::Owed, record.status.clone(), None),
        };
        tracked.may_exist |= submission == Submission::Made;
        tracked.submission = submission;
        self.link.cluster.note(&doing, trouble.map_or(Ok(()), Err));
        for scope in to_pause {
            let least = self.link.config().poll_interval;
            (self.launcher.pauses).begin(scope, &status, least, Instant::now());
            self.scan_soon();
        }
        self.tell(record, status);
    }

    /// Fails a unit that has no record.
    fn refuse(&mut self, id: AllocId, unit: &Unit, why: &str) {
        tracing::info!(
            "{}: allocation {id} cannot be submitted: {why}",
            self.link.config().name
        );
        let news = News {
            status: Some(&format!("not submitted: {why}")),
            job_id: None,
            fate: Some(&Fate::failed()),
            now: crate::now(),
        };
        let reports = unit.allocations.iter();
        let reports = reports.filter_map(|it| reports::report(it, &Journal::default(), &news));
        self.changes.reports.extend(reports);
    }
}
