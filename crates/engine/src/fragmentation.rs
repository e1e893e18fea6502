//! How much of a node's idle GPUs the work that has been seen so far could not use.
//!
//! The idea is that of Weng et al., "Beware of Fragmentation" (USENIX ATC 2023), with three changes.
//! The mix of shapes is learnt, not given. Half of what a shape could use counts only as far as the
//! node's CPU and memory would feed it, so that stranding is seen before the last copy. And small
//! shapes weigh more, because it takes more of them to fill a GPU.

use std::cell::RefCell;
use std::collections::BTreeMap;

use foldhash::HashMap;
use muster_model::job::WHOLE_DEVICE;
use muster_model::resources::Resource;
use smallvec::SmallVec;

use crate::workload::{GpuUse, RunTemplate};

/// The commonest shapes stand for all.
const MAX_SHAPES: usize = 128;
/// At this many placements every count is halved, so that old work fades.
const MEMORY: u32 = 1 << 16;
/// The weights are worked out anew when one in this many placements is newer than they are.
const NEWS: u32 = 32;
/// As many placements of one whole GPU are taken to have been seen from the start.
const ASSUMED_WHOLE: u32 = 8;
const MAX_REMEMBERED: usize = 1 << 16;

/// What one copy of some GPU work takes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct GpuShape {
    /// In thousandths of each of its GPUs.
    pub share: u16,
    pub gpus: u32,
    pub cpu: i64,
    pub memory: i64,
}

/// What is free on one node.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct FreeRoom {
    pub(crate) cpu: i64,
    pub(crate) memory: i64,
    /// In thousandths.
    pub(crate) gpus: SmallVec<[u16; 8]>,
}

#[derive(Default)]
pub struct GpuMix {
    counts: BTreeMap<GpuShape, u32>,
    total: u32,
    unweighed: u32,
    /// In order of share. The weights sum to one.
    pub weights: Vec<(GpuShape, f64)>,
    remembered: RefCell<HashMap<FreeRoom, f32>>,
}

/// A copy starts without the remembered answers, which may be many.
impl Clone for GpuMix {
    fn clone(&self) -> Self {
        Self {
            counts: self.counts.clone(),
            weights: self.weights.clone(),
            remembered: RefCell::default(),
            ..*self
        }
    }
}

impl GpuMix {
    pub(crate) fn learn(&mut self, template: &RunTemplate) {
        let Some(GpuUse { count: gpus, share }) = template.gpus else {
            return;
        };
        let [cpu, memory] =
            [Resource::CPU, Resource::MEMORY].map(|name| template.demand.get(&name));
        *self
            .counts
            .entry(GpuShape {
                share,
                gpus,
                cpu,
                memory,
            })
            .or_default() += 1;
        (self.total, self.unweighed) = (self.total + 1, self.unweighed + 1);
        if self.total >= MEMORY {
            self.counts.values_mut().for_each(|count| *count /= 2);
            self.counts.retain(|_, count| *count > 0);
            self.total = self.counts.values().sum();
        }
        if self.unweighed * NEWS > self.total {
            self.weigh();
        }
    }

    fn weigh(&mut self) {
        let mut shapes: Vec<_> = self
            .counts
            .iter()
            .map(|(shape, count)| (*shape, *count))
            .collect();
        shapes.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        shapes.truncate(MAX_SHAPES);
        // So that the first few fractions do not break up every GPU.
        let whole = GpuShape {
            share: WHOLE_DEVICE,
            gpus: 1,
            cpu: 0,
            memory: 0,
        };
        shapes.push((whole, ASSUMED_WHOLE));
        shapes.sort_unstable();
        let weight = |(shape, count): &(GpuShape, u32)| {
            f64::from(*count) / (f64::from(shape.share) * f64::from(shape.gpus.max(1)))
        };
        let total: f64 = shapes.iter().map(weight).sum();
        self.weights = shapes
            .iter()
            .map(|counted| (counted.0, weight(counted) / total))
            .collect();
        self.unweighed = 0;
        self.remembered.get_mut().clear();
    }

    /// In GPUs.
    pub(crate) fn waste(&self, mut room: FreeRoom) -> f32 {
        room.gpus.sort_unstable();
        let mut remembered = self.remembered.borrow_mut();
        if remembered.len() >= MAX_REMEMBERED {
            remembered.clear();
        }
        *remembered
            .entry(room)
            .or_insert_with_key(|room| self.work_out(room))
    }

    #[expect(
        clippy::cast_possible_truncation,
        reason = "scores are in single precision"
    )]
    fn work_out(&self, room: &FreeRoom) -> f32 {
        let idle: f64 = room.gpus.iter().copied().map(f64::from).sum();
        let mut usable = 0.0;
        for alike in self.weights.chunk_by(|a, b| a.0.share == b.0.share) {
            let share = alike[0].0.share;
            let large_enough = room.gpus.iter().filter(|free| **free >= share);
            let (offered, places) = large_enough.fold((0.0, 0), |(offered, places), free| {
                (offered + f64::from(*free), places + i64::from(free / share))
            });
            for (shape, weight) in alike {
                let by_gpus = places / i64::from(shape.gpus.max(1));
                let feeds = |free: i64, each: i64| free.checked_div(each).unwrap_or(i64::MAX);
                let copies = by_gpus
                    .min(feeds(room.cpu, shape.cpu))
                    .min(feeds(room.memory, shape.memory));
                if copies > 0 {
                    usable += weight * offered * (1.0 + copies as f64 / by_gpus as f64) / 2.0;
                }
            }
        }
        ((idle - usable) / f64::from(WHOLE_DEVICE)) as f32
    }
}
