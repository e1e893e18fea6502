//! The state as a stream of records, and back. What is shared in memory is written once.

use std::collections::HashMap;
use std::sync::Arc;

use muster_model::Index;
use muster_model::allocation::{Allocation, Template};
use muster_model::autopilot::Autopilot;
use muster_model::deployment::Deployment;
use muster_model::dispatch::{BatchSystem, Dispatch};
use muster_model::evaluation::Evaluation;
use muster_model::external::Checkpoint;
use muster_model::id::{JobKey, NodeId};
use muster_model::job::{Job, packed};
use muster_model::namespace::Namespace;
use muster_model::node::Node;
use muster_model::pool::Pool;
use muster_model::queue::QueueConfig;
use muster_model::restriction::{Maintenance, Quarantine};
use muster_model::scheduler_config::SchedulerConfig;
use muster_model::signing_key::SigningKey;
use muster_model::trust::Trust;
use muster_model::variable::{Key, Variable};
use muster_model::volume::{CsiVolume, StickyClaim};
use serde::{Deserialize, Serialize};

use crate::access::AccessRecord;
use crate::{Clock, Epoch, JobRecord, Lineage, Revision, State, TableIndexes, Usage};

/// One piece of a snapshot, to be stored under its field names and read back in order.
#[derive(Serialize, Deserialize)]
#[serde(transparent)]
pub struct Record(Piece);

#[derive(Serialize, Deserialize)]
enum Piece {
    Header {
        index: Index,
        indexes: TableIndexes,
        epoch: Epoch,
        config: SchedulerConfig,
        #[serde(default)]
        clock: Clock,
        #[serde(default)]
        revision: Revision,
        #[serde(default)]
        last_number: u64,
    },
    Lineage(Arc<Lineage>),
    Access(AccessRecord),
    Trust(Arc<Trust>),
    Autopilot(Autopilot),
    Namespace(Arc<Namespace>),
    Pool(Arc<Pool>),
    Node(Arc<Node>),
    Quarantine(Arc<Quarantine>),
    Maintenance(Arc<Maintenance>),
    Queues(Arc<QueueConfig>),
    Usage(Arc<Usage>),
    Slack(NodeId, i64),
    #[serde(rename = "Guests")]
    Checkpoint(String, Arc<Checkpoint>),
    Job(Arc<JobRecord>),
    Evaluation(Arc<Evaluation>),
    Deployment(Arc<Deployment>),
    Variable(Arc<Variable>),
    VariablesKey(Key),
    SigningKey(Box<SigningKey>),
    Volume(Arc<CsiVolume>),
    StickyClaim(Arc<StickyClaim>),
    BatchSystem(Arc<BatchSystem>),
    Dispatch(Arc<Dispatch>),
    /// A version that its job no longer keeps, but an allocation still runs.
    DroppedVersion(#[serde(with = "packed")] Arc<Job>),
    /// Names its job by `JobModifyIndex`, which unlike the version is unique across purges.
    Template(Template<Index>),
    /// The job of some orphans. It comes from another history, in which indexes meant other things.
    OrphanJob(#[serde(with = "packed")] Arc<Job>),
    /// Names its job by its position among the orphans' jobs.
    OrphanTemplate(Template<usize>),
    /// Names its template by its position among the templates.
    #[serde(rename = "A")]
    Allocation(Allocation<usize>),
}

impl State {
    pub fn records(&self) -> impl Iterator<Item = Record> {
        let Self {
            index,
            indexes,
            epoch,
            config,
            ..
        } = *self;
        std::iter::once(Piece::Header {
            index,
            indexes,
            epoch,
            config,
            clock: self.clock.clone(),
            revision: self.revision,
            last_number: self.last_number,
        })
        .chain(self.lineage.clone().map(Piece::Lineage))
        .chain(self.access.records().map(Piece::Access))
        // Left out while unused, since a server of an earlier release may be sent this snapshot.
        .chain((*self.trust != Trust::default()).then(|| Piece::Trust(self.trust.clone())))
        .chain((self.autopilot != Autopilot::default()).then_some(Piece::Autopilot(self.autopilot)))
        .chain(self.namespaces().cloned().map(Piece::Namespace))
        .chain(self.pools().cloned().map(Piece::Pool))
        .chain(self.nodes(..).cloned().map(Piece::Node))
        .chain(self.quarantines().cloned().map(Piece::Quarantine))
        .chain(self.maintenance().cloned().map(Piece::Maintenance))
        .chain([
            Piece::Queues(self.queues.clone()),
            Piece::Usage(self.usage.clone()),
        ])
        .chain(self.slack.iter().map(|(id, mhz)| Piece::Slack(*id, *mhz)))
        .chain(
            (self.checkpoints.iter()).map(|(pool, it)| Piece::Checkpoint(pool.clone(), it.clone())),
        )
        .chain(self.jobs(..).cloned().map(Piece::Job))
        .chain(self.evaluations.by_age(..).cloned().map(Piece::Evaluation))
        .chain(self.deployments.range(..).cloned().map(Piece::Deployment))
        .chain(self.variables(..).cloned().map(Piece::Variable))
        .chain(self.variables_key.map(Piece::VariablesKey))
        .chain((self.signing_keys.iter()).map(|key| Piece::SigningKey(key.clone().into())))
        .chain(self.volumes.all().cloned().map(Piece::Volume))
        .chain(
            self.volumes
                .sticky_claims()
                .cloned()
                .map(Piece::StickyClaim),
        )
        .chain(self.dispatches.systems().cloned().map(Piece::BatchSystem))
        .chain(self.dispatches.all().cloned().map(Piece::Dispatch))
        .chain(self.allocation_pieces())
        .map(Record)
    }

    fn allocation_pieces(&self) -> impl Iterator<Item = Piece> {
        // Keyed by address, as a number so that the iterator can move between threads.
        let mut templates = HashMap::<usize, usize>::new();
        let mut dropped = std::collections::HashSet::new();
        let mut orphan_jobs = HashMap::<usize, usize>::new();
        self.allocations.job_by_job().flat_map(move |allocation| {
            let (mut version, mut template) = (None, None);
            let count = templates.len();
            let number = *templates
                .entry(Arc::as_ptr(&allocation.template).addr())
                .or_insert(count);
            if number == count && allocation.is_orphan() {
                let (job, known) = (allocation.job(), orphan_jobs.len());
                let position = *orphan_jobs.entry(Arc::as_ptr(job).addr()).or_insert(known);
                version = (position == known).then(|| Piece::OrphanJob(job.clone()));
                template = Some(Piece::OrphanTemplate(
                    allocation.template.with_job(position),
                ));
            } else if number == count {
                let (job, index) = (allocation.job(), allocation.job().job_modify_index());
                if self
                    .kept_version(&allocation.template.with_job(index))
                    .is_none()
                    && dropped.insert((allocation.key().clone(), index))
                {
                    version = Some(Piece::DroppedVersion(job.clone()));
                }
                template = Some(Piece::Template(allocation.template.with_job(index)));
            }
            version
                .into_iter()
                .chain(template)
                .chain([Piece::Allocation(allocation.with_template(number))])
        })
    }

    fn kept_version(&self, template: &Template<Index>) -> Option<&Arc<Job>> {
        let mut jobs = self
            .job(&template.key)?
            .versions()
            .iter()
            .map(|version| &version.job);
        jobs.find(|job| job.job_modify_index() == template.job)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the snapshot names {0} that it does not hold")]
pub struct BrokenSnapshot(&'static str);

/// Rebuilds a state from its records.
#[derive(Default)]
pub struct Restore {
    state: State,
    dropped: HashMap<(JobKey, Index), Arc<Job>>,
    orphan_jobs: Vec<Arc<Job>>,
    templates: Vec<Arc<Template>>,
}

impl Restore {
    pub fn push(&mut self, Record(piece): Record) -> Result<(), BrokenSnapshot> {
        let state = &mut self.state;
        match piece {
            Piece::Header {
                index,
                indexes,
                epoch,
                config,
                clock,
                revision,
                last_number,
            } => {
                (state.clock, state.revision, state.last_number) = (clock, revision, last_number);
                (state.index, state.indexes, state.epoch, state.config) =
                    (index, indexes, epoch, config);
            }
            Piece::Lineage(lineage) => state.lineage = Some(lineage),
            Piece::Access(record) => Arc::make_mut(&mut state.access).restore(record),
            Piece::Trust(trust) => state.trust = trust,
            Piece::Autopilot(autopilot) => state.autopilot = autopilot,
            Piece::Namespace(namespace) => {
                drop(state.namespaces.insert(namespace.name.clone(), namespace))
            }
            Piece::Pool(pool) => drop(state.pools.insert(pool.name.clone(), pool)),
            Piece::Node(node) => {
                if node.fingerprint.partition.is_some() {
                    state.partitions.insert(node.id());
                }
                state.nodes.insert(node.id(), node);
            }
            Piece::Quarantine(it) => drop(state.quarantines.insert(it.suspect.clone(), it)),
            Piece::Maintenance(it) => drop(state.maintenance.insert(it.name.clone(), it)),
            Piece::BatchSystem(system) => {
                drop(state.dispatches.systems.insert(system.name.clone(), system))
            }
            Piece::Dispatch(record) => state.dispatches.put(record),
            Piece::Queues(config) if config.partitions.is_empty() => {
                return Err(BrokenSnapshot("a partition"));
            }
            Piece::Queues(config) => state.queues = config,
            Piece::Usage(usage) => state.usage = usage,
            Piece::Slack(node, mhz) => drop(state.slack.insert(node, mhz)),
            Piece::Checkpoint(pool, checkpoint) => drop(state.checkpoints.insert(pool, checkpoint)),
            Piece::Job(record) => {
                if record.versions().is_empty() {
                    return Err(BrokenSnapshot("a job"));
                }
                if record.follows_nodes() {
                    state.node_followers.insert(record.key.clone());
                }
                state.index_job(&record, true);
                state.jobs.insert(record.key.clone(), record);
            }
            Piece::Evaluation(eval) => drop(state.evaluations.put(eval)),
            Piece::Deployment(deployment) => drop(state.deployments.put(deployment)),
            Piece::Variable(variable) => {
                let key = (variable.namespace.clone(), variable.path.clone());
                state.variables.insert(key, variable);
            }
            Piece::Volume(volume) => drop(state.volumes.csi.insert(volume.key(), volume)),
            Piece::StickyClaim(claim) => state.volumes.put_sticky(claim),
            Piece::VariablesKey(key) => state.variables_key = Some(key),
            Piece::SigningKey(key) => Arc::make_mut(&mut state.signing_keys).push(*key),
            Piece::DroppedVersion(job) => drop(
                self.dropped
                    .insert((job.key(), job.job_modify_index()), job),
            ),
            Piece::Template(stored) => {
                let job = state
                    .kept_version(&stored)
                    .or_else(|| self.dropped.get(&(stored.key.clone(), stored.job)));
                let mut template =
                    stored.with_job(job.ok_or(BrokenSnapshot("a job version"))?.clone());
                if let Some(record) = state.job(&template.key) {
                    template.key = record.key.clone();
                }
                self.templates.push(Arc::new(template));
            }
            Piece::OrphanJob(job) => self.orphan_jobs.push(job),
            Piece::OrphanTemplate(stored) => {
                let job = self.orphan_jobs.get(stored.job);
                let job = job.ok_or(BrokenSnapshot("an orphan's job"))?;
                self.templates.push(Arc::new(stored.with_job(job.clone())));
            }
            Piece::Allocation(stored) => {
                let template = self
                    .templates
                    .get(stored.template)
                    .ok_or(BrokenSnapshot("a template"))?;
                state
                    .allocations
                    .put(Arc::new(stored.with_template(template.clone())));
            }
        }
        Ok(())
    }

    pub fn finish(self) -> State {
        self.state
    }
}
