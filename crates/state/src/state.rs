//! The state, and how to read it.

use std::ops::RangeBounds;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use muster_model::Index;
use muster_model::autopilot::Autopilot;
use muster_model::deployment::GroupRollout;
use muster_model::external::Checkpoint;
use muster_model::id::{JobKey, NodeId};
use muster_model::namespace::{DEFAULT_NAMESPACE, Namespace};
use muster_model::node::Node;
use muster_model::pool::{ALL_POOLS, DEFAULT_POOL, Pool};
use muster_model::queue::QueueConfig;
use muster_model::restriction::{Maintenance, Quarantine, Suspect};
use muster_model::scheduler_config::SchedulerConfig;
use muster_model::signing_key::SigningKey;
use muster_model::time::Span;
use muster_model::trust::Trust;
use muster_model::variable::{Key, Variable};
use serde::{Deserialize, Serialize};

use crate::{
    Access, Allocations, Clock, Deployments, Dispatches, Epoch, Evaluations, JobRecord, Lineage,
    Revision, Usage, Volumes,
};

/// The index of the last change to each table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct TableIndexes {
    /// Counts changes to summaries too.
    pub jobs: Index,
    pub allocations: Index,
    pub evaluations: Index,
    pub deployments: Index,
    pub nodes: Index,
    pub namespaces: Index,
    pub pools: Index,
    pub services: Index,
    pub variables: Index,
    pub volumes: Index,
}

#[derive(Clone)]
pub struct State {
    pub(crate) index: Index,
    pub(crate) indexes: TableIndexes,
    /// Plans of earlier epochs are refused.
    pub(crate) epoch: Epoch,
    pub(crate) lineage: Option<Arc<Lineage>>,
    pub(crate) clock: Clock,
    pub(crate) revision: Revision,
    /// The last that a job or an element has been given.
    pub(crate) last_number: u64,
    pub(crate) config: SchedulerConfig,
    pub(crate) access: Arc<Access>,
    pub(crate) trust: Arc<Trust>,
    pub(crate) autopilot: Autopilot,
    pub(crate) namespaces: OrdMap<String, Arc<Namespace>>,
    pub(crate) pools: OrdMap<String, Arc<Pool>>,
    pub(crate) nodes: OrdMap<NodeId, Arc<Node>>,
    /// The nodes that each represent a batch system's partition.
    pub(crate) partitions: OrdSet<NodeId>,
    pub(crate) dispatches: Dispatches,
    pub(crate) quarantines: OrdMap<Suspect, Arc<Quarantine>>,
    /// By name.
    pub(crate) maintenance: OrdMap<String, Arc<Maintenance>>,
    pub(crate) jobs: OrdMap<JobKey, Arc<JobRecord>>,
    /// The jobs that are evaluated when a node joins or changes.
    pub(crate) node_followers: OrdSet<JobKey>,
    /// Each job that is named in an `after`, with a job that waits for it or may have to again.
    pub(crate) dependents: OrdSet<(JobKey, JobKey)>,
    /// A parent, an idempotency token, and a child that was dispatched with it.
    pub(crate) tokens: OrdSet<(JobKey, String, JobKey)>,
    pub(crate) queues: Arc<QueueConfig>,
    pub(crate) usage: Arc<Usage>,
    pub(crate) slack: OrdMap<NodeId, i64>,
    /// By pool.
    pub(crate) checkpoints: OrdMap<String, Arc<Checkpoint>>,
    pub(crate) allocations: Allocations,
    pub(crate) evaluations: Evaluations,
    pub(crate) deployments: Deployments,
    /// By namespace and path.
    pub(crate) variables: OrdMap<(String, String), Arc<Variable>>,
    pub(crate) variables_key: Option<Key>,
    pub(crate) volumes: Volumes,
    /// In the order in which they were added.
    pub(crate) signing_keys: Arc<Vec<SigningKey>>,
}

impl Default for State {
    fn default() -> Self {
        Self::new()
    }
}

impl State {
    /// The state of a new cluster: the built-in namespace and pools, and nothing else.
    pub fn new() -> Self {
        let mut state = Self {
            index: 0,
            indexes: TableIndexes::default(),
            epoch: Epoch::default(),
            lineage: None,
            clock: Clock::default(),
            revision: Revision::default(),
            last_number: 0,
            config: SchedulerConfig::initial(),
            access: Arc::default(),
            trust: Arc::default(),
            autopilot: Autopilot::default(),
            namespaces: OrdMap::new(),
            pools: OrdMap::new(),
            nodes: OrdMap::new(),
            partitions: OrdSet::new(),
            dispatches: Dispatches::default(),
            quarantines: OrdMap::new(),
            maintenance: OrdMap::new(),
            jobs: OrdMap::new(),
            node_followers: OrdSet::new(),
            dependents: OrdSet::new(),
            tokens: OrdSet::new(),
            queues: Arc::default(),
            usage: Arc::default(),
            slack: OrdMap::new(),
            checkpoints: OrdMap::new(),
            allocations: Allocations::default(),
            evaluations: Evaluations::default(),
            deployments: Deployments::default(),
            variables: OrdMap::new(),
            variables_key: None,
            volumes: Volumes::default(),
            signing_keys: Arc::default(),
        };
        let namespace = Namespace {
            name: DEFAULT_NAMESPACE.into(),
            description: "Default shared namespace".into(),
            create_index: 1,
            modify_index: 1,
            ..Namespace::default()
        };
        state
            .namespaces
            .insert(namespace.name.clone(), Arc::new(namespace));
        for (name, description) in [
            (ALL_POOLS, "Node pool with all nodes in the cluster."),
            (DEFAULT_POOL, "Default node pool."),
        ] {
            let (name, description) = (name.to_owned(), description.to_owned());
            let pool = Pool {
                name,
                description,
                create_index: 1,
                modify_index: 1,
                ..Pool::default()
            };
            state.pools.insert(pool.name.clone(), Arc::new(pool));
        }
        state
    }

    /// The index of the last entry that was applied.
    pub fn index(&self) -> Index {
        self.index
    }

    pub fn indexes(&self) -> &TableIndexes {
        &self.indexes
    }

    /// The earliest epoch whose plans can still commit.
    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    pub fn revision(&self) -> Revision {
        self.revision
    }

    pub fn last_number(&self) -> u64 {
        self.last_number
    }

    pub fn scheduler_config(&self) -> &SchedulerConfig {
        &self.config
    }

    pub fn autopilot(&self) -> &Autopilot {
        &self.autopilot
    }

    pub fn access(&self) -> &Access {
        &self.access
    }

    pub fn namespace(&self, name: &str) -> Option<&Arc<Namespace>> {
        self.namespaces.get(name)
    }

    pub fn namespaces(&self) -> impl DoubleEndedIterator<Item = &Arc<Namespace>> {
        self.namespaces.values()
    }

    pub fn pool(&self, name: &str) -> Option<&Arc<Pool>> {
        self.pools.get(name)
    }

    pub fn pools(&self) -> impl DoubleEndedIterator<Item = &Arc<Pool>> {
        self.pools.values()
    }

    pub fn node(&self, id: NodeId) -> Option<&Arc<Node>> {
        self.nodes.get(&id)
    }

    /// The MHz that revocable work may use on a node.
    pub fn slack(&self, id: NodeId) -> i64 {
        self.slack.get(&id).copied().unwrap_or(0)
    }

    pub fn nodes(
        &self,
        ids: impl RangeBounds<NodeId>,
    ) -> impl DoubleEndedIterator<Item = &Arc<Node>> {
        self.nodes.range(ids).map(|(_, node)| node)
    }

    pub fn job(&self, key: &JobKey) -> Option<&Arc<JobRecord>> {
        self.jobs.get(key)
    }

    /// By namespace, then id.
    pub fn jobs(
        &self,
        keys: impl RangeBounds<JobKey>,
    ) -> impl DoubleEndedIterator<Item = &Arc<JobRecord>> {
        self.jobs.range(keys).map(|(_, record)| record)
    }

    /// The jobs of one namespace whose ids start with `prefix`.
    pub fn jobs_with_prefix(
        &self,
        namespace: &str,
        prefix: &str,
    ) -> impl Iterator<Item = &Arc<JobRecord>> + use<'_> {
        let first = JobKey::new(namespace, prefix);
        self.jobs(first.clone()..).take_while(move |record| {
            record.key.namespace() == first.namespace() && record.key.id().starts_with(first.id())
        })
    }

    /// The jobs that were launched or dispatched from a job.
    pub fn children_of<'a>(
        &'a self,
        parent: &'a JobKey,
    ) -> impl Iterator<Item = &'a Arc<JobRecord>> {
        self.jobs_with_prefix(parent.namespace(), &format!("{}/", parent.id()))
            .filter(|child| child.parent().as_ref() == Some(parent))
    }

    pub fn child_with_token(&self, parent: &JobKey, token: &str) -> Option<&Arc<JobRecord>> {
        let first = (parent.clone(), token.to_owned(), JobKey::new("", ""));
        let (own_parent, own_token, child) = self.tokens.range(first..).next()?;
        self.job(child)
            .filter(|_| own_parent == parent && own_token == token)
    }

    /// Enters a job in the indexes of dependents and of tokens, or takes it out.
    pub(crate) fn index_job(&mut self, record: &JobRecord, listed: bool) {
        self.list_dependent(record, listed);
        let token = record.job().idempotency_token();
        if !token.is_empty()
            && let Some(parent) = record.parent()
        {
            let entry = (parent, token.to_owned(), record.key.clone());
            match listed {
                true => self.tokens.insert(entry),
                false => self.tokens.remove(&entry),
            };
        }
    }

    /// How many of a group's canaries are live and healthy.
    pub fn healthy_canaries(&self, group: &GroupRollout) -> usize {
        let canaries = group
            .placed_canaries
            .iter()
            .filter_map(|id| self.allocations.get(*id));
        canaries
            .filter(|canary| canary.is_live() && canary.is_healthy() == Some(true))
            .count()
    }

    /// Whether a node holds allocations that outlast its being disconnected.
    pub fn awaits_node(&self, id: NodeId) -> bool {
        self.allocations.on_node(id).any(|allocation| {
            allocation.is_live() && allocation.group().disconnect().lost_after() > Span::ZERO
        })
    }

    pub fn allocations(&self) -> &Allocations {
        &self.allocations
    }

    pub fn evaluations(&self) -> &Evaluations {
        &self.evaluations
    }

    pub fn deployments(&self) -> &Deployments {
        &self.deployments
    }
}
