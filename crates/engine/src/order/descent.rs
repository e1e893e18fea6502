//! Which leaf goes next: at each level the child of highest priority that is furthest below its
//! entitlement.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use muster_model::queue::QueuePath;
use muster_model::resources::Resource;

use super::turn::sortable;
use crate::ids::QueueId;
use crate::queues::Queues;

/// Lower goes first.
type Rank = ([i64; 3], QueuePath);

#[derive(Default)]
struct Level {
    /// The children that have a workload to go, each with the priority that the outside sees.
    contenders: BTreeMap<Rank, (QueueId, i32)>,
    /// Its own entry among its parent's contenders.
    rank: Option<Rank>,
    /// For a root: the count of picks when its tree last had one.
    served: u64,
}

#[derive(Default)]
pub(super) struct Descent {
    levels: Vec<Level>,
    /// The priority of the next workload of each leaf that has one.
    active: BTreeMap<QueueId, i32>,
    picks: u64,
}

impl Descent {
    pub(super) fn active_leaves(&self) -> usize {
        self.active.len()
    }

    pub(super) fn is_active(&self, leaf: QueueId) -> bool {
        self.active.contains_key(&leaf)
    }

    /// Partitions of equal priority take turns.
    pub(super) fn first_leaf(&mut self, queues: &Queues) -> Option<QueueId> {
        let roots = queues.roots().iter().filter_map(|&root| {
            let level = self.levels.get(root.index())?;
            Some((
                Reverse(self.highest_priority(root, queues)?),
                level.served,
                root,
            ))
        });
        let (.., mut id) = roots.min()?;
        self.picks += 1;
        self.levels[id].served = self.picks;
        while let Some((child, _)) = self.levels[id].contenders.values().next() {
            id = *child;
        }
        Some(id)
    }

    fn highest_priority(&self, parent: QueueId, queues: &Queues) -> Option<i32> {
        let mut priorities = self.levels[parent]
            .contenders
            .values()
            .map(|(_, priority)| *priority);
        match queues[parent].properties.sorts_by_priority() {
            true => priorities.next(),
            false => priorities.max(),
        }
    }

    /// Ranks a leaf and its ancestors anew, given the priority of its next workload, if it has one.
    pub(super) fn relist(&mut self, leaf: QueueId, mut priority: Option<i32>, queues: &Queues) {
        self.levels.resize_with(queues.len(), Level::default);
        match priority {
            Some(priority) => self.active.insert(leaf, priority),
            None => self.active.remove(&leaf),
        };
        let mut id = leaf;
        while let Some(parent) = queues[id].parent {
            if let Some(old) = self.levels[id].rank.take() {
                self.levels[parent].contenders.remove(&old);
            }
            if let Some(priority) = priority.map(|inner| queues[id].properties.outward(inner)) {
                let rank = rank(id, parent, priority, queues);
                (self.levels[parent].contenders).insert(rank.clone(), (id, priority));
                self.levels[id].rank = Some(rank);
            }
            (id, priority) = (parent, self.highest_priority(parent, queues));
        }
    }

    /// For a leaf whose usage has changed.
    pub(super) fn rerank(&mut self, leaf: QueueId, queues: &Queues) {
        if !self.active.is_empty() {
            self.relist(leaf, self.active.get(&leaf).copied(), queues);
        }
    }

    pub(super) fn rerank_all(&mut self, queues: &Queues) {
        for (leaf, priority) in self.active.clone() {
            self.relist(leaf, Some(priority), queues);
        }
    }
}

fn rank(id: QueueId, parent: QueueId, priority: i32, queues: &Queues) -> Rank {
    let queue = &queues[id];
    let ratio = sortable(queue.used.amounts.dominant_share(&queue.entitlement));
    let first = match queues[parent]
        .properties
        .half_life
        .or(queue.properties.half_life)
    {
        Some(_) => sortable(queue.decayed_usage / queue.share(&Resource::VCORE) as f64),
        None => ratio,
    };
    let priority = -i64::from(priority);
    let keys = match queues[parent].properties.sorts_by_priority() {
        true => [priority, first, ratio],
        false => [first, ratio, priority],
    };
    (keys, queue.path.clone())
}
