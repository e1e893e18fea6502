//! The nodes that fit, best first, kept in order as placements change them.
//!
//! A score is the mean of a node's own terms and of its zone's spread term. So among nodes with the
//! same zone and number of terms, a *cell*, the order does not depend on the spread. Each cell is a
//! heap; a choice compares only their tops, and a placement re-scores only its own node.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use foldhash::HashMap;

use crate::fit::{Topology, Zone};
use crate::ids::Slot;

/// A node's cost and score, apart from its zone.
#[derive(Clone, Copy)]
pub(crate) struct NodeRank {
    /// Outranks any score: zero unless runs have to be evicted.
    pub(crate) cost: u32,
    pub(crate) sum: f32,
    pub(crate) terms: u8,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    /// The cost and the sum, as one number that is larger for better nodes.
    rank: u64,
    /// Ties go to the lowest slot.
    slot: Reverse<Slot>,
    /// An entry is out of date once its node has a newer stamp.
    stamp: u32,
}

/// Sums lie far above its negative, and adding it makes their bits order as they do.
const BIAS: f32 = 8.0;

impl Entry {
    fn new(slot: Slot, node_rank: NodeRank, stamp: u32) -> Self {
        let rank = (u64::from(!node_rank.cost) << 32) | u64::from((node_rank.sum + BIAS).to_bits());
        Self {
            rank,
            slot: Reverse(slot),
            stamp,
        }
    }

    fn slot(self) -> Slot {
        self.slot.0
    }

    #[expect(clippy::cast_possible_truncation, reason = "takes the halves apart")]
    fn unpack(self) -> (u32, f32) {
        (
            (self.rank >> 32) as u32,
            f32::from_bits(self.rank as u32) - BIAS,
        )
    }
}

struct Cell {
    terms: u8,
    heap: BinaryHeap<Entry>,
}

pub(crate) struct Ranking {
    cells: Vec<Cell>,
    cell_numbers: HashMap<(Zone, u8), usize>,
    stamps: Vec<u32>,
}

impl Ranking {
    pub(crate) fn new(
        width: usize,
        topology: &Topology,
        nodes: impl Iterator<Item = (Slot, NodeRank)>,
    ) -> Self {
        let mut ranking = Self {
            cells: Vec::new(),
            cell_numbers: HashMap::default(),
            stamps: vec![0; width],
        };
        let mut entries: Vec<Vec<Entry>> = Vec::new();
        let (zoned, mut last) = (topology.has_zones(), (0, 0));
        for (slot, node_rank) in nodes {
            if zoned || last.0 != node_rank.terms {
                last = (
                    node_rank.terms,
                    ranking.cell(topology.zone(slot), node_rank.terms),
                );
                entries.resize_with(ranking.cells.len(), Vec::new);
            }
            entries[last.1].push(Entry::new(slot, node_rank, 0));
        }
        for (cell, entries) in ranking.cells.iter_mut().zip(entries) {
            cell.heap = entries.into();
        }
        ranking
    }

    fn cell(&mut self, zone: Zone, terms: u8) -> usize {
        *self.cell_numbers.entry((zone, terms)).or_insert_with(|| {
            self.cells.push(Cell {
                terms,
                heap: BinaryHeap::new(),
            });
            self.cells.len() - 1
        })
    }

    /// Whether so many of its entries are out of date that it had better be made anew.
    pub(crate) fn is_cluttered(&self) -> bool {
        let entries: usize = self.cells.iter().map(|cell| cell.heap.len()).sum();
        entries > 2 * self.stamps.len()
    }

    /// Gives a node a new rank, or with `None` takes it out.
    pub(crate) fn update(&mut self, slot: Slot, node_rank: Option<NodeRank>, topology: &Topology) {
        self.stamps[slot] += 1;
        if let Some(node_rank) = node_rank {
            let cell = self.cell(topology.zone(slot), node_rank.terms);
            self.cells[cell]
                .heap
                .push(Entry::new(slot, node_rank, self.stamps[slot]));
        }
    }

    /// The best `count` nodes, best first.
    pub(crate) fn best(&mut self, count: usize, topology: &Topology) -> Vec<Slot> {
        let mut tops: Vec<_> = (0..self.cells.len())
            .map(|cell| self.top(cell, topology))
            .collect();
        let mut taken = Vec::with_capacity(count);
        while taken.len() < count {
            let open = tops
                .iter()
                .enumerate()
                .filter_map(|(cell, top)| Some((cell, (*top)?)));
            let Some((cell, _)) = open.max_by(|(_, a), (_, b)| {
                a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)).then(a.2.cmp(&b.2))
            }) else {
                break;
            };
            taken.extend(self.cells[cell].heap.pop().map(|entry| (cell, entry)));
            tops[cell] = self.top(cell, topology);
        }
        let put_back = |(cell, entry): (usize, Entry)| {
            self.cells[cell].heap.push(entry);
            entry.slot()
        };
        taken.into_iter().map(put_back).collect()
    }

    /// The cheapness, score and slot of a cell's best node, unless its zone is full.
    fn top(&mut self, cell: usize, topology: &Topology) -> Option<(u32, f32, Reverse<Slot>)> {
        let Cell { terms, heap } = &mut self.cells[cell];
        while heap
            .peek()
            .is_some_and(|entry| entry.stamp != self.stamps[entry.slot()])
        {
            heap.pop();
        }
        let entry = heap
            .peek()
            .filter(|entry| topology.zone_is_open(entry.slot()))?;
        let ((cheapness, sum), terms) = (entry.unpack(), f32::from(*terms));
        let score = topology
            .spread(entry.slot())
            .map_or(sum / terms, |spread| (sum + spread) / (terms + 1.0));
        Some((cheapness, score, entry.slot))
    }
}
