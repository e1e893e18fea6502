//! What a node and a server tell each other.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use muster_model::Index;
use muster_model::allocation::{Allocation, ClientStatus, Report, Template};
use muster_model::id::{AllocId, ClusterId};
use muster_model::job::packed::Packed;
use muster_model::node::{DrainSpec, Fingerprint};
use muster_model::recovery::{Affiliation, Holding, LogPosition};
use muster_model::time::Span;
use serde::{Deserialize, Serialize};

use super::{Answer, Asker, Message, Query, StrayVerdict, Succession};

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToServer {
    /// The first message, and again whenever the fingerprint changes. Answered by `Welcome` once
    /// the node is committed as ready, or by `Refused`.
    Register(Registration),
    /// Answers `TakeInventory`, in as many messages as it takes.
    Holding(Holding),
    /// Ends the inventory, with the allocations whose records the node cannot read. Answered by `Welcome`.
    InventoryDone { unreadable: Vec<AllocId> },
    /// Answered by `Alive`.
    Heartbeat,
    /// Answered by `Committed`. Reports that were not are sent again after a reconnect.
    Reports { sequence: u64, reports: Vec<Report> },
    /// All that each of these tasks asks from now on. Answered by `Answers`, again and again.
    Lookups(Vec<(Asker, Vec<Query>)>),
    /// Allocations whose tasks run on the node's machine, but of which it has no record. Answered by `Strays`.
    Strays(Vec<AllocId>),
    /// The node wants to be drained before it shuts down. Answered by `Leaving`, and repeated until that is done.
    Leave(DrainSpec),
    /// The node was eligible when it drained itself, and has been started again. Answered by `Returned`.
    Return,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToNode {
    /// The first on a connection is followed by complete `Assignments`, even if there are none.
    Welcome {
        heartbeat: Span,
        region: String,
        /// `None` until the cluster has an identity.
        #[serde(default)]
        identity: Option<(ClusterId, LogPosition)>,
    },
    /// Comes before the first `Welcome` if the node may know more than the servers do.
    TakeInventory,
    /// The server then closes the connection.
    Refused {
        reason: String,
    },
    /// Shows a node that it is not cut off, and says when its next heartbeat is due.
    Alive {
        heartbeat: Span,
    },
    /// The reports up to this one are durable.
    Committed {
        sequence: u64,
        /// An index that the log had reached with them.
        #[serde(default)]
        index: Index,
    },
    Assignments(Assignments),
    Answers(Asker, Vec<(Query, Answer)>),
    Strays(Vec<(AllocId, StrayVerdict)>),
    Leaving {
        /// It is this drain that has made the node ineligible.
        was_eligible: bool,
        is_done: bool,
    },
    Returned,
}

impl Message for ToServer {
    const MAX_BYTES: usize = 256 << 20;
}

/// A node has to hold the jobs of all that it runs anyway, so a list of them may be as long as a frame can be.
impl Message for ToNode {
    const MAX_BYTES: usize = u32::MAX as usize;
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Registration {
    pub fingerprint: Arc<Fingerprint>,
    pub secret: Secret,
    /// Set by a node of an earlier release without an `acl` block, which serves its tasks' files to anyone.
    #[serde(default)]
    pub open_api: bool,
    /// `None` for a node that cannot list what it holds, such as a simulated one.
    #[serde(default)]
    pub affiliation: Option<Affiliation>,
}

/// Proves that a node's id is its own. Servers keep only its hash.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: String) -> Self {
        Self(text)
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// What a node should be running, as of `index`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Assignments {
    pub index: Index,
    /// Whether `allocations` and `finished` are every one on the node, so that any other is removed.
    pub complete: bool,
    /// Unless `complete`, those whose `order_index` has moved.
    #[serde(with = "shared")]
    pub allocations: Vec<Allocation>,
    /// Those whose end the node has reported, and of which it needs to know nothing more. They are only
    /// named, because their jobs together have no bound.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub finished: Vec<(AllocId, ClientStatus)>,
    pub removed: Vec<AllocId>,
    /// Allocations that the node's own wait for (`previous` and `waits_for` of their origin) and
    /// that have ended, are `unknown` or no longer exist. Each is named at least once on a connection.
    pub ended: Vec<AllocId>,
    /// Those that have changed. Each starts as the default on a new connection.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub successions: Vec<(AllocId, Succession)>,
}

/// Sends each job version and template once, however many allocations point at it.
mod shared {
    use serde::{Deserializer, Serializer, de};

    use super::*;

    #[derive(Serialize, Deserialize)]
    struct Tables {
        jobs: Vec<Packed>,
        templates: Vec<Template<usize>>,
        rows: Vec<Allocation<usize>>,
    }

    /// Distinct values, told apart by address.
    struct Numbered<T> {
        values: Vec<Arc<T>>,
        numbers: HashMap<*const T, usize>,
    }

    impl<T> Numbered<T> {
        fn new() -> Self {
            Self {
                values: Vec::new(),
                numbers: HashMap::new(),
            }
        }

        fn number(&mut self, value: &Arc<T>) -> usize {
            *self.numbers.entry(Arc::as_ptr(value)).or_insert_with(|| {
                self.values.push(value.clone());
                self.values.len() - 1
            })
        }
    }

    pub(super) fn serialize<S: Serializer>(all: &[Allocation], to: S) -> Result<S::Ok, S::Error> {
        let (mut jobs, mut templates) = (Numbered::new(), Numbered::new());
        let rows = all
            .iter()
            .map(|each| each.with_template(templates.number(&each.template)))
            .collect();
        let templates = templates.values.iter();
        let templates = templates
            .map(|each| each.with_job(jobs.number(&each.job)))
            .collect();
        let jobs = jobs.values.into_iter().map(Packed).collect();
        Tables {
            jobs,
            templates,
            rows,
        }
        .serialize(to)
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(
        from: D,
    ) -> Result<Vec<Allocation>, D::Error> {
        resolve(&Tables::deserialize(from)?)
            .ok_or_else(|| de::Error::custom("an allocation names a job that was not sent"))
    }

    fn resolve(tables: &Tables) -> Option<Vec<Allocation>> {
        let mut templates = Vec::new();
        for template in &tables.templates {
            let job = tables.jobs.get(template.job)?.0.clone();
            templates.push(Arc::new(template.with_job(job)));
        }
        let rows = tables.rows.iter();
        rows.map(|row| Some(row.with_template(templates.get(row.template)?.clone())))
            .collect()
    }
}
