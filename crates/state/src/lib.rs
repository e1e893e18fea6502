//! The replicated state and the commands that change it.
//!
//! [`State::apply`] is deterministic: time and randomness arrive inside each [`Entry`]. A clone of
//! the state is an immutable snapshot and costs a few pointer copies.

mod access;
mod allocations;
mod apply;
mod change;
mod clock;
mod command;
mod counterparts;
mod dependencies;
mod deployments;
mod dispatch_table;
mod dispatches;
mod elements;
mod evaluations;
mod hand_over;
mod inventory;
mod job_record;
mod kinds;
mod lineage;
mod plan;
mod position;
mod queues;
mod recovery;
mod refusal;
mod restrictions;
mod retries;
mod revision;
mod snapshot;
mod state;
mod storage;
mod trust;
mod usage;
mod variables;
mod volumes;

pub use access::{Access, AccessCommand};
pub use allocations::Allocations;
pub use apply::RECONNECT_GRACE;
pub use change::{Change, Delta};
pub use clock::{Anchor, Clock, ClockSetting};
pub use command::{
    Collection, Command, DrainRequest, Entry, Finding, Inventory, NewTerm, Outcome, Overdue,
    Registration, Scaling,
};
pub use deployments::Deployments;
pub use dispatch_table::Dispatches;
pub use dispatches::{DispatchCommand, DispatchUpdate};
pub use elements::{Elements, Remains};
pub use evaluations::Evaluations;
pub use job_record::{
    ChildCounts, Counts, JobRecord, JobStatus, JobVersion, ScalingEvent, Source, Tag,
};
pub use lineage::Lineage;
pub use plan::{
    Epoch, FollowUp, Order, Plan, Refund, Rollout, Starts, Step, Stop, Updates, Verdict,
};
pub use position::Position;
pub use queues::EnrolError;
pub use recovery::Reception;
pub use refusal::{Refusal, Stale};
pub use revision::Revision;
pub use snapshot::{BrokenSnapshot, Record, Restore};
pub use state::{State, TableIndexes};
pub use trust::TrustCommand;
pub use usage::Usage;
pub use variables::LockOperation;
pub use volumes::{VolumeCommand, Volumes};
