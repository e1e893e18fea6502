//! The leader's loop around a pool's jobs: it watches their pods, and takes each dispatch's next step.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use foldhash::{HashMap, HashSet};
use muster_backend::nodes::{UNLIMITED, node_id, partition_node};
use muster_backend::store::{Changes, DispatchStore, Unit};
use muster_backend::{BinderHandle, CommitError};
use muster_model::dispatch::{BatchPartition, BatchSystem, Dispatch, Phase};
use muster_model::external::MAX_WAITING_PODS;
use muster_model::id::AllocId;
use muster_model::resources::Resource;
use muster_model::time::Timestamp;
use muster_state::DispatchCommand;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::manifest::{Blueprint, peers_secret};
use super::pod::JobPod;
use super::quotas::{Concession, OVER_QUOTA, QuotaRefusal, Quotas};
use super::recovery::{self, Found};
use super::requests::{Answer, Namespace, PodRef};
use super::steps::{self, Memory, Step};
use crate::api::{Api, ApiError};
use crate::job_pods::{self, UIDS_NOTE, pod_name};
use crate::settings::Settings;
use crate::watch::{News, Source, Update, follow};

/// How many dispatches have a step under way at a time.
const MAX_STEPS: usize = 16;
/// A pass looks at every dispatch, so the pause after it grows with the time that it took.
const MIN_PAUSE: Duration = Duration::from_millis(10);
const PAUSE_PER_WORK: u32 = 5;
/// Nothing signals that a delay is over.
const MAX_PAUSE: Duration = Duration::from_secs(1);
/// Before a dispatch's requests are made again, unless one of its pods changes. It doubles while they fail.
const FIRST_RETRY: Duration = Duration::from_secs(1);
const MAX_RETRY: Duration = Duration::from_secs(15);

/// What a step needs.
struct Tools {
    pool: String,
    settings: Arc<Settings>,
    api: Api,
    store: DispatchStore,
}

/// What a step has found out.
#[derive(Default)]
struct Outcome {
    answers: Vec<Answer>,
    /// Why the pods could not be made, and whether that is for good.
    refusal: Option<(String, bool)>,
    /// Why a request failed.
    failure: Option<String>,
    has_asked: bool,
    has_failed: bool,
}

#[derive(Default)]
struct Entry {
    memory: Memory,
    is_busy: bool,
    /// One of its pods has changed since its last step began.
    has_news: bool,
    rests_until: Option<Instant>,
    failures: u32,
}

fn now() -> Timestamp {
    SystemTime::now().into()
}

/// Runs for one leadership term.
pub(crate) async fn lead(
    pool: String,
    settings: Arc<Settings>,
    api: Api,
    leader: Arc<dyn BinderHandle>,
) {
    let Ok(store) = DispatchStore::connect(leader, &pool).await else {
        return;
    };
    let selector = format!("{}={}", job_pods::INSTALLATION, store.system().installation);
    let (sender, mut news) = mpsc::channel(1024);
    let source = Source::all("v1", "pods").of_jobs(selector);
    let watch = follow(
        api.clone(),
        source,
        JobPod::read,
        std::convert::identity,
        sender,
    );
    let mut launcher = Launcher {
        tools: Arc::new(Tools {
            pool,
            settings,
            api,
            store,
        }),
        entries: HashMap::default(),
        steps: JoinSet::new(),
        is_listed: false,
        has_warned: false,
        handed_in: HashSet::default(),
        quotas: Quotas::default(),
    };
    tokio::select! {
        () = watch => {}
        _ = launcher.run(&mut news) => {}
    }
}

struct Launcher {
    tools: Arc<Tools>,
    /// By the dispatch's id.
    entries: HashMap<AllocId, Entry>,
    steps: JoinSet<(AllocId, Outcome)>,
    /// Whether the watch is current.
    is_listed: bool,
    has_warned: bool,
    /// The dispatches without a record that the state has been offered in this term.
    handed_in: HashSet<AllocId>,
    quotas: Quotas,
}

impl Launcher {
    async fn run(
        &mut self,
        news: &mut mpsc::Receiver<News<Option<JobPod>>>,
    ) -> Result<(), CommitError> {
        loop {
            self.announce().await?;
            let began = Instant::now();
            if self.is_listed {
                self.recover().await?;
                self.advance();
                self.open_records().await;
            }
            let pause = (began.elapsed() * PAUSE_PER_WORK).clamp(MIN_PAUSE, MAX_PAUSE);
            let earliest = Instant::now() + pause;
            tokio::select! {
                Some(first) = news.recv() => self.take(first),
                Some(done) = self.steps.join_next() => self.conclude(done),
                () = self.tools.store.changed() => {}
                () = sleep(MAX_PAUSE) => {}
            }
            loop {
                tokio::select! {
                    biased;
                    () = sleep_until(earliest) => break,
                    Some(more) = news.recv() => self.take(more),
                    Some(done) = self.steps.join_next() => self.conclude(done),
                }
            }
        }
    }

    /// Stores the cluster as one node that admits any number of allocations.
    async fn announce(&mut self) -> Result<(), CommitError> {
        let Tools { pool, store, .. } = &*self.tools;
        let (state, known) = (store.state(), store.system());
        // The pool is made with its first checkpoint, which is also how the scheduler knows its kind.
        let Some(stored) = state
            .pool(pool)
            .filter(|_| state.checkpoint(pool).is_some() && state.lineage().is_some())
        else {
            return Ok(());
        };
        let id = node_id(pool, "pods", pool);
        if known.pools.contains_key(pool)
            && state
                .partition(id)
                .is_some_and(|partition| !partition.pools.is_empty())
        {
            return Ok(());
        }
        let system = BatchSystem {
            pools: [(pool.clone(), stored.description.clone())].into(),
            receipt_key: known.receipt_key.or_else(|| Some(rand::random())),
            ..BatchSystem::clone(&known)
        };
        let partition = BatchPartition {
            system: pool.clone(),
            pools: [pool.clone()].into(),
            ..BatchPartition::default()
        };
        let node = partition_node(
            id,
            pool,
            partition,
            [(Resource::PODS, UNLIMITED)].into_iter().collect(),
        );
        if self.has_warned {
            return Ok(());
        }
        match store
            .write(DispatchCommand::Announce {
                system,
                partitions: vec![Arc::new(node)],
            })
            .await
        {
            Err(CommitError::Refused(why)) => {
                tracing::warn!(pool, "no job can run as pods: {why}");
                self.has_warned = true;
                Ok(())
            }
            other => other,
        }
    }

    fn take(&mut self, news: News<Option<JobPod>>) {
        let present = match news {
            News::Lost(_) => return self.is_listed = false,
            News::Update(Update::Changed(pod)) => vec![pod],
            News::Update(Update::Listed(mut all)) => {
                all.iter_mut()
                    .flatten()
                    .for_each(|pod| pod.was_listed = true);
                self.is_listed = true;
                self.entries
                    .values_mut()
                    .for_each(|entry| entry.memory.pods.clear());
                all
            }
            News::Update(Update::Deleted(pod)) => {
                if let Some((entry, pod)) =
                    pod.and_then(|pod| Some((self.entries.get_mut(&pod.dispatch)?, pod)))
                {
                    entry.memory.pods.remove(&pod.name);
                    entry.has_news = true;
                }
                return;
            }
        };
        for pod in present.into_iter().flatten() {
            let entry = self.entries.entry(pod.dispatch).or_default();
            entry.memory.pods.insert(pod.name.clone(), pod);
            entry.has_news = true;
        }
    }

    fn conclude(&mut self, done: Result<(AllocId, Outcome), tokio::task::JoinError>) {
        let (id, outcome) =
            done.unwrap_or_else(|failure| std::panic::resume_unwind(failure.into_panic()));
        let entry = self.entries.entry(id).or_default();
        for answer in &outcome.answers {
            match answer {
                Answer::Nothing => continue,
                Answer::Gone(uid) => entry.has_news |= entry.memory.gone.insert(uid.clone()),
                Answer::Cleared => {
                    entry.has_news |= !std::mem::replace(&mut entry.memory.is_cleared, true)
                }
            }
        }
        entry.has_news |= outcome
            .refusal
            .as_ref()
            .is_some_and(|(_, is_final)| *is_final);
        entry.failures = if outcome.has_failed {
            entry.failures + 1
        } else {
            0
        };
        let rest = MAX_RETRY.min(FIRST_RETRY * (1 << entry.failures.min(8)));
        entry.rests_until = outcome.has_asked.then(|| Instant::now() + rest);
        if let Some((why, _)) = &outcome.refusal {
            entry.memory.quota_refusal = QuotaRefusal::read(why, now());
        }
        entry.memory.failure = outcome.failure;
        (entry.is_busy, entry.memory.refusal) = (false, outcome.refusal);
    }

    /// Offers the state the pods that it has no record of.
    async fn recover(&mut self) -> Result<(), CommitError> {
        let (store, mut found) = (&self.tools.store, Found::default());
        let state = store.state();
        self.entries.retain(|id, entry| {
            entry.is_busy || !entry.memory.pods.is_empty() || state.dispatches().of(*id).is_some()
        });
        for (id, entry) in self
            .entries
            .iter()
            .filter(|(id, _)| state.dispatches().of(**id).is_none())
        {
            let pods = entry.memory.pods.values();
            if pods.clone().any(|pod| !pod.is_gated) && self.handed_in.insert(*id) {
                found.add(store, pods, now());
            }
        }
        match found.is_empty() && !store.is_awaited() {
            true => Ok(()),
            false => match found.hand_in(store).await {
                Err(CommitError::Refused(why)) => {
                    tracing::warn!(
                        pool = self.tools.pool,
                        "cannot take back the pods of jobs: {why}"
                    );
                    Ok(())
                }
                other => other,
            },
        }
    }

    fn advance(&mut self) {
        let (store, instant, time) = (&self.tools.store, Instant::now(), now());
        let state = store.state();
        let mut records: BTreeMap<_, _> = self.entries.keys().map(|id| (*id, None)).collect();
        records.extend(
            store
                .records()
                .into_iter()
                .map(|record| (record.id, Some(record))),
        );
        let mut records: Vec<_> = records.into_iter().collect();
        records.sort_by_key(|(_, record)| record.as_ref().map(|record| record.created));
        for (id, _) in &records {
            self.entries.entry(*id).or_default();
        }
        let known = (records.iter())
            .filter_map(|(id, record)| Some((record.as_deref()?, &self.entries.get(id)?.memory)));
        let known: Vec<_> = known.collect();
        let concessions = (known.iter().zip(self.quotas.concessions(&known, time)))
            .filter_map(|((record, _), concession)| Some((record.id, concession?)));
        let concessions: HashMap<_, _> = concessions.collect();
        for (id, record) in records {
            let entry = self.entries.entry(id).or_default();
            let is_resting = !entry.has_news
                && concessions.get(&id) != Some(&Concession::DropEndedPods)
                && entry.rests_until.is_some_and(|until| until > instant);
            if entry.is_busy || is_resting || self.steps.len() >= MAX_STEPS {
                continue;
            }
            let step = match &record {
                Some(record) => {
                    let duties = (store.due(record), concessions.get(&id).copied());
                    steps::next(record, duties, &mut entry.memory, &state, time)
                }
                None => steps::without_record(&entry.memory),
            };
            entry.has_news = false;
            if !step.is_empty() {
                entry.is_busy = true;
                let tools = self.tools.clone();
                self.steps
                    .spawn(async move { (id, tools.take_step(record, step).await) });
            }
        }
    }

    /// For as many of each job's units as may wait at a time.
    async fn open_records(&mut self) {
        let units = self.tools.store.admitted();
        let Ok(namespace) = self.tools.api.job_namespace().await else {
            return;
        };
        let mut waiting = HashMap::<_, usize>::default();
        for record in self
            .tools
            .store
            .records()
            .iter()
            .filter(|record| !units.is_empty() && record.phase <= Phase::Queued)
        {
            *waiting.entry(record.job.clone()).or_default() += 1;
        }
        for unit in units {
            let count = waiting
                .entry(unit.allocations[0].key().clone())
                .or_default();
            let entry = self.entries.entry(unit.id()).or_default();
            *count += 1;
            if *count <= MAX_WAITING_PODS && !entry.is_busy && self.steps.len() < MAX_STEPS {
                entry.is_busy = true;
                let (tools, record) = (
                    self.tools.clone(),
                    unit.record(String::new(), namespace.clone()),
                );
                self.steps.spawn(async move {
                    let id = record.id;
                    // It is refused if the unit has been stopped meanwhile.
                    tools.store.open(record).await.ok();
                    (id, Outcome::default())
                });
            }
        }
    }
}

impl Tools {
    async fn take_step(&self, record: Option<Arc<Dispatch>>, step: Step) -> Outcome {
        let mut outcome = Outcome {
            has_asked: !step.requests.is_empty(),
            ..Outcome::default()
        };
        let has_changes = step.has_changes();
        let Step {
            changes,
            requests,
            creates,
        } = step;
        let record = changes.records.first().cloned().map(Arc::new).or(record);
        if has_changes && self.store.commit(changes).await.is_err() {
            return Outcome {
                has_asked: true,
                has_failed: true,
                ..outcome
            };
        }
        let name = match &record {
            Some(record) => record.directory.clone(),
            None => self.api.job_namespace().await.unwrap_or_default(),
        };
        let namespace = Namespace::new(&self.api, &name);
        for request in requests {
            match namespace.carry_out(request, record.as_deref()).await {
                Ok(answer) => outcome.answers.push(answer),
                Err(error) => {
                    tracing::warn!(
                        pool = self.pool,
                        "cannot change or delete the pods of a job: {error}"
                    );
                    (outcome.has_failed, outcome.failure) = (true, Some(error.to_string()));
                    break;
                }
            }
        }
        if let Some(record) = record.filter(|_| creates) {
            outcome.refusal = match self.store.unit(&record) {
                Some(unit) => self.create(&namespace, &record, &unit).await.err(),
                None => Some(("its job is no longer known".into(), true)),
            };
            outcome.has_failed |= outcome.refusal.is_some();
            outcome.has_asked |= outcome.has_failed;
        }
        outcome
    }

    /// Makes the pods, and commits their uids. The error says why not, and whether that is for good.
    async fn create(
        &self,
        namespace: &Namespace<'_>,
        record: &Dispatch,
        unit: &Unit,
    ) -> Result<(), (String, bool)> {
        let system = self.store.system();
        let blueprint = Blueprint {
            record,
            node: &unit.node,
            region: self.store.region(),
            installation: &system.installation,
            scheduler_name: self.settings.scheduler_name(),
            priority: unit.precedence.priority(),
            mhz_per_core: self.store.state().queues().settings.mhz_per_core,
        };
        let mut uids = Vec::new();
        for member in &unit.allocations {
            let manifest =
                blueprint.manifest(member, recovery::receipt(&self.store, record, member));
            let manifest = manifest.map_err(|why| (why.to_string(), true))?;
            uids.push(
                namespace
                    .create(manifest)
                    .await
                    .map_err(|error| (error.to_string(), is_final(&error)))?,
            );
        }
        if let Some(first) = unit
            .allocations
            .first()
            .filter(|first| first.template.roster.is_some())
        {
            let owner = PodRef {
                name: pod_name(&record.job, first.id(), 0),
                uid: uids[0].clone(),
            };
            let reserved = namespace
                .put_secret(peers_secret(record, &[]), &owner)
                .await;
            reserved.map_err(|error| (error.to_string(), is_final(&error)))?;
        }
        let mut made = record.clone();
        made.notes.insert(UIDS_NOTE.into(), uids.join(" "));
        (made.phase, made.job_id) = (Phase::Queued, Some(pod_name(&record.job, record.id, 0)));
        let changes = Changes {
            records: vec![made],
            ..Changes::default()
        };
        self.store
            .commit(changes)
            .await
            .map_err(|error| (error.to_string(), false))
    }
}

/// A ResourceQuota has room again once other pods have ended, and a new one refuses all until its use has been counted.
fn is_final(error: &ApiError) -> bool {
    !(error.is_passing()
        || error.code() == Some(409)
        || [OVER_QUOTA, "status unknown for quota"]
            .iter()
            .any(|words| error.to_string().contains(words)))
}
