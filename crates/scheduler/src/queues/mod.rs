//! The trees of queues, with what each queue has, waits for and is entitled to.

mod admission;
mod amounts;
mod books;
mod laws;
mod measures;
mod periodic;

use std::sync::Arc;

use foldhash::HashMap;
use muster_model::guest::LeafTerms;
use muster_model::id::JobKey;
use muster_model::queue::{
    self as model, Membership, Ordering, Properties, QueueConfig, QueuePath, Settings,
};
use muster_model::resources::Resource;
use muster_state::Usage;

pub(crate) use self::admission::{Refusal, Rule, needs_admission};
pub(crate) use self::amounts::{Amounts, Bounds, Each};
pub(crate) use self::books::{Account, JobBook, Tally};
pub(crate) use self::laws::{Losses, Standing};
pub(crate) use self::measures::{Measure, Names};
use crate::entitlement::{Terms, entitle};

/// A queue's number. Parents come before their children.
pub(crate) type QueueId = usize;

/// Entitlements cost time in proportion to the queues, so with many they are computed only once in
/// so many turns: one turn for each this many queues.
const QUEUES_PER_TURN: usize = 8;
/// Leaves that rules created and that have no work are forgotten once there are this many.
const MAX_IDLE_CREATED: usize = 10_000;
const OWN_WORK: &str = "@own@";

pub(crate) struct Queue {
    pub(crate) path: QueuePath,
    pub(crate) partition: usize,
    pub(crate) parent: Option<QueueId>,
    /// By name.
    pub(crate) children: Vec<QueueId>,
    pub(crate) config: model::Queue,
    /// With what it inherits.
    pub(crate) properties: Properties,
    /// In no file: it exists only while it has work.
    pub(crate) created: bool,
    pub(crate) guaranteed: Bounds,
    pub(crate) max: Bounds,
    /// Those of its children that are static, or have a static queue below them.
    static_children: Vec<QueueId>,

    pub(crate) all: Tally,
    /// The part of `all` that has been told to stop.
    pub(crate) stopping: Amounts,
    pub(crate) pending: Amounts,
    /// The part of `all` that is not preemptible.
    guarded: Amounts,
    /// Two more parts of a leaf's `all`, each with a limit of its own.
    controllers: Amounts,
    revocable: Amounts,
    /// By the user or group whose limit it is held against.
    holders: HashMap<String, Tally>,

    pub(crate) entitlement: Amounts,
    /// The lesser of its guarantee and its entitlement.
    pub(crate) assured: Amounts,
    /// In seconds of the whole partition.
    pub(crate) usage: f64,
    /// At how many checks in a row it was over its entitlement.
    excess_checks: Each<u32>,
    is_touched: bool,
}

impl Queue {
    /// What it will have once its stopping runs have ended.
    pub(crate) fn kept(&self) -> Amounts {
        self.all.amounts - self.stopping
    }

    pub(crate) fn demand(&self) -> Amounts {
        self.kept() + self.pending
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.all.applications == 0 && self.pending == Amounts::default()
    }

    pub(crate) fn share(&self, resource: &Resource) -> i64 {
        let own = self.config.share.get(resource).copied();
        own.or(self.config.base_share).unwrap_or(1)
    }
}

pub(crate) struct Queues {
    pub(crate) config: Arc<QueueConfig>,
    pub(crate) names: Names,
    /// A resource has been given a measure, which the books do not yet count.
    has_new_names: bool,
    queues: Vec<Queue>,
    /// These three are by partition.
    ids: Vec<HashMap<QueuePath, QueueId>>,
    roots: Vec<QueueId>,
    capacity: Vec<Amounts>,
    jobs: HashMap<JobKey, JobBook>,
    created: usize,
    /// How many turns ago demand changed, if entitlements do not yet show it.
    outdated_for: Option<usize>,
    /// Counts the times that entitlements were computed.
    pub(crate) revision: u64,
    /// Whether any leaf was then over its entitlement.
    has_excess: bool,
    /// Whether any leaf has been for so long that any claimant may take from it.
    exposed: bool,
    stored_usage: Usage,
    /// The leaves, and the jobs of fair leaves, whose usage has changed since the order last looked.
    touched: Vec<QueueId>,
    touched_jobs: Vec<JobKey>,
    has_new_capacity: bool,
}

impl Queues {
    pub(crate) fn new(config: Arc<QueueConfig>, earlier: &Names) -> Self {
        let partitions = config.partitions.len();
        let mut queues = Self {
            config: config.clone(),
            names: Names::of(&config, earlier),
            has_new_names: false,
            queues: Vec::new(),
            ids: vec![HashMap::default(); partitions],
            roots: Vec::new(),
            capacity: vec![Amounts::default(); partitions],
            jobs: HashMap::default(),
            created: 0,
            outdated_for: Some(usize::MAX),
            revision: 0,
            has_excess: false,
            exposed: false,
            stored_usage: Usage::default(),
            touched: Vec::new(),
            touched_jobs: Vec::new(),
            has_new_capacity: false,
        };
        for partition in 0..partitions {
            let root = queues.find_or_add(partition, &QueuePath::root());
            queues.roots.push(root);
            for path in config.partitions[partition].queues.keys() {
                queues.find_or_add(partition, path);
            }
        }
        queues
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.config.settings
    }

    pub(crate) fn len(&self) -> usize {
        self.queues.len()
    }

    pub(crate) fn roots(&self) -> &[QueueId] {
        &self.roots
    }

    /// What the nodes of the queue's partition that take work add up to.
    pub(crate) fn capacity(&self, queue: QueueId) -> &Amounts {
        &self.capacity[self[queue].partition]
    }

    pub(crate) fn add_capacity(&mut self, pool: &str, amounts: Amounts) {
        self.capacity[self.config.partition_of(pool)] += amounts;
        self.has_new_capacity = true;
        self.outdated_for = Some(usize::MAX);
    }

    /// The queue, then each ancestor.
    pub(crate) fn lineage(&self, queue: QueueId) -> impl Iterator<Item = QueueId> {
        std::iter::successors(Some(queue), |id| self[*id].parent)
    }

    pub(crate) fn is_within(&self, queue: QueueId, ancestor: QueueId) -> bool {
        self.lineage(queue).any(|id| id == ancestor)
    }

    /// The leaf of a job's work; `root.@recovery@` if its own has gone.
    pub(crate) fn leaf_of(&mut self, pool: &str, membership: &Membership) -> QueueId {
        let (position, path) = (self.config.partition_of(pool), &membership.queue);
        let known = self.ids[position].get(path).copied();
        if let Some(leaf) = known.filter(|id| !self[*id].config.is_parent) {
            return leaf;
        }
        let nearest = path.lineage().find_map(|name| self.ids[position].get(name));
        let has_place = nearest.is_some_and(|id| self[*id].config.is_parent);
        match nearest.copied().filter(|_| membership.created) {
            Some(_) if has_place && known.is_none() => self.find_or_add(position, path),
            // Rules let one job name a queue and another a child of it. Neither may escape the limits above.
            Some(id) if self[id].created => self.leaf_within(id),
            _ => self.find_or_add(position, &QueuePath::recovery()),
        }
    }

    /// The queue itself, or where a parent keeps the work that names it.
    fn leaf_within(&mut self, mut id: QueueId) -> QueueId {
        while self[id].config.is_parent {
            let own = self[id].path.child(OWN_WORK);
            id = self.find_or_add(
                self[id].partition,
                &own.unwrap_or_else(|_| QueuePath::recovery()),
            );
        }
        id
    }

    fn find_or_add(&mut self, position: usize, path: &QueuePath) -> QueueId {
        if let Some(id) = self.ids[position].get(path) {
            return *id;
        }
        let parent = path.parent().map(|it| self.find_or_add(position, &it));
        let (partition, id) = (&self.config.partitions[position], self.queues.len());
        let written = partition.queues.get(path);
        let config = match written {
            Some(config) => config.clone(),
            None if *path == QueuePath::recovery() => model::Queue::default(),
            None => partition.created_leaf(path),
        };
        let inherited = parent.map(|it| self[it].properties.clone());
        self.created += usize::from(written.is_none());
        self.queues.push(Queue {
            path: path.clone(),
            partition: position,
            parent,
            children: Vec::new(),
            properties: config.properties.under(&inherited.unwrap_or_default()),
            created: written.is_none(),
            guaranteed: Bounds::of(&config.guaranteed, &self.names),
            max: Bounds::of(&config.max, &self.names),
            config,
            static_children: Vec::new(),
            all: Tally::default(),
            stopping: Amounts::default(),
            pending: Amounts::default(),
            guarded: Amounts::default(),
            controllers: Amounts::default(),
            revocable: Amounts::default(),
            holders: HashMap::default(),
            entitlement: Amounts::default(),
            assured: Amounts::default(),
            usage: 0.0,
            excess_checks: Each::default(),
            is_touched: false,
        });
        self.queues[id].usage = self.stored_usage_of(&self[id]);
        self.ids[position].insert(path.clone(), id);
        self.outdated_for = Some(usize::MAX);
        if let Some(parent) = parent {
            self.adopt(parent, id);
        }
        id
    }

    /// Lays terms over what a created leaf has from its template. Says whether that changed anything.
    pub(crate) fn shape_leaf(&mut self, id: QueueId, terms: &LeafTerms) -> bool {
        let queue = &mut self.queues[id];
        if !queue.created || queue.path == QueuePath::recovery() {
            return false;
        }
        let mut config = self.config.partitions[queue.partition].created_leaf(&queue.path);
        config.max.extend(terms.max.clone());
        config.guaranteed.extend(terms.guaranteed.clone());
        config.max_applications = terms.max_applications.or(config.max_applications);
        if config == queue.config {
            return false;
        }
        self.has_new_names |= (self.names).adopt(config.max.keys().chain(config.guaranteed.keys()));
        queue.guaranteed = Bounds::of(&config.guaranteed, &self.names);
        queue.max = Bounds::of(&config.max, &self.names);
        queue.config = config;
        self.outdated_for = Some(usize::MAX);
        true
    }

    fn adopt(&mut self, parent: QueueId, id: QueueId) {
        let place = (self[parent].children).partition_point(|it| self[*it].path < self[id].path);
        let queue = &mut self.queues[parent];
        queue.children.insert(place, id);
        if !queue.config.is_parent {
            // A rule made it on the way to a leaf, which is what the template is for.
            queue.config = model::Queue::default();
            (queue.guaranteed, queue.max) = Default::default();
            queue.config.is_parent = true;
        }
        let mut child = Some(id).filter(|id| !self[*id].config.fixed.is_empty());
        while let Some((id, parent)) = child.and_then(|id| Some((id, self[id].parent?))) {
            let listed = &mut self.queues[parent].static_children;
            child = (!listed.contains(&id)).then(|| {
                listed.push(id);
                parent
            });
        }
    }

    /// Whether to build the trees anew: to count another resource, or to be rid of created leaves that
    /// have no work.
    pub(crate) fn needs_rebuilding(&self) -> bool {
        self.has_new_names || self.created > MAX_IDLE_CREATED + 2 * self.jobs.len()
    }

    pub(crate) fn take_touched(&mut self) -> (Vec<QueueId>, Vec<JobKey>) {
        for id in &self.touched {
            self.queues[*id].is_touched = false;
        }
        let mut jobs = std::mem::take(&mut self.touched_jobs);
        // A job's usage is a fraction of the capacity.
        let is_fair = |queue: &Queue| queue.properties.ordering == Some(Ordering::Fair);
        if std::mem::take(&mut self.has_new_capacity) && self.queues.iter().any(is_fair) {
            let waiting = self.jobs.iter().filter(|(_, book)| {
                book.counted_in
                    .as_ref()
                    .is_some_and(|it| is_fair(&self[it.leaf]))
            });
            jobs.extend(waiting.map(|(job, _)| job.clone()));
        }
        (std::mem::take(&mut self.touched), jobs)
    }

    /// Keeps entitlements close enough to order by. To be called once for each turn.
    pub(crate) fn refresh_now_and_then(&mut self) {
        if let Some(turns) = &mut self.outdated_for {
            *turns = turns.saturating_add(1);
            if *turns > self.queues.len() / QUEUES_PER_TURN && self.config.has_tree {
                self.refresh();
            }
        }
    }

    /// Makes entitlements exact.
    pub(crate) fn refresh(&mut self) {
        if self.outdated_for.take().is_none() {
            return;
        }
        let unsigned = |amount: i128| u64::try_from(amount.max(0)).unwrap_or(u64::MAX);
        for (measure, resource) in self.names.iter() {
            let mut is_bounded = false;
            let terms = self.queues.iter().map(|queue| {
                let is_gone = queue.created && queue.is_idle();
                is_bounded |= queue.guaranteed[measure].or(queue.max[measure]).is_some();
                Terms {
                    children: queue.config.is_parent.then_some(&queue.children),
                    guaranteed: queue.guaranteed[measure].filter(|_| !is_gone).map(unsigned),
                    max: if is_gone {
                        Some(0)
                    } else {
                        queue.max[measure].map(unsigned)
                    },
                    share: queue.share(resource).unsigned_abs(),
                    is_static: queue.config.fixed.contains(resource),
                    demand: unsigned(
                        queue.all.amounts[measure] - queue.stopping[measure]
                            + queue.pending[measure],
                    ),
                }
            });
            let terms: Vec<_> = terms.collect();
            if measure == Measure::Pods && !is_bounded {
                (self.queues.iter_mut()).for_each(|it| it.entitlement[measure] = i64::MAX.into());
                continue;
            }
            let capacities = self.capacity.iter().map(|it| unsigned(it[measure]));
            let roots: Vec<_> = self.roots.iter().copied().zip(capacities).collect();
            let portions = entitle(&terms, &roots);
            for (queue, portion) in self.queues.iter_mut().zip(portions) {
                queue.entitlement[measure] = portion.entitlement.into();
                queue.assured[measure] = portion.guaranteed.min(portion.entitlement).into();
            }
        }
        let mut queues = self.queues.iter();
        self.has_excess = queues.any(|it| (it.kept() - it.entitlement).positive().next().is_some());
        self.revision += 1;
    }
}

impl std::ops::Index<QueueId> for Queues {
    type Output = Queue;

    fn index(&self, id: QueueId) -> &Queue {
        &self.queues[id]
    }
}
