//! Which cluster this state belongs to, and which history it has come through.

use std::collections::{BTreeSet, VecDeque};

use muster_model::Index;
use muster_model::id::{ClusterId, NodeId, TermId};
use muster_model::recovery::LogPosition;
use serde::{Deserialize, Serialize};

/// A node that was away for more leadership terms than this hands in an inventory, as after a restore.
const KEPT_TERMS: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lineage {
    pub cluster: ClusterId,
    /// The index at which the state got this identity. Nodes that were registered before then are its own.
    pub(crate) since: Index,
    /// The clusters whose state a backup of this one has replaced. Their nodes are taken over.
    pub(crate) replaced: BTreeSet<ClusterId>,
    /// Nodes of other clusters that an operator has let in, until they arrive.
    pub(crate) admitted: BTreeSet<NodeId>,
    /// `None` from a restore until the next term begins.
    term: Option<TermId>,
    /// Where each earlier term ended, oldest first.
    pub(crate) earlier_terms: VecDeque<LogPosition>,
    /// While the servers wait to hear what nodes hold: the index at which they began to.
    pub(crate) recovering_since: Option<Index>,
    /// Where the last recovery began. Job versions from before then may be the origin of what nodes hold.
    pub(crate) last_recovery: Index,
}

impl Lineage {
    pub(crate) fn new(cluster: ClusterId, since: Index) -> Self {
        Self {
            cluster,
            since,
            replaced: BTreeSet::new(),
            admitted: BTreeSet::new(),
            term: None,
            earlier_terms: VecDeque::new(),
            recovering_since: None,
            last_recovery: since,
        }
    }

    pub fn position(&self, index: Index) -> Option<LogPosition> {
        self.term.map(|term| LogPosition { term, index })
    }

    /// Whether what remembers `cluster` belongs here.
    pub fn is_of(&self, cluster: ClusterId) -> bool {
        cluster == self.cluster || self.replaced.contains(&cluster)
    }

    pub(crate) fn is_restored(&self) -> bool {
        self.term.is_none()
    }

    /// Ends the current term at the index `last`.
    pub(crate) fn change_term(&mut self, last: Index, next: Option<TermId>) {
        self.earlier_terms.extend(self.position(last));
        if self.earlier_terms.len() > KEPT_TERMS {
            self.earlier_terms.pop_front();
        }
        self.term = next;
    }
}
