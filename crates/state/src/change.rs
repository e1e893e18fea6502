//! What applying a command did, for those who follow the state.

use std::sync::Arc;

use muster_model::allocation::Allocation;
use muster_model::deployment::Deployment;
use muster_model::evaluation::Evaluation;
use muster_model::history::Run;
use muster_model::id::{JobKey, NodeId};
use muster_model::namespace::Namespace;
use muster_model::node::Node;
use muster_model::pool::Pool;
use muster_model::variable::Variable;

use crate::JobRecord;
use crate::elements::Remains;

#[derive(Clone, Debug)]
pub enum Change {
    /// Also sent when only the summary changed; compare the record's indexes.
    Job(Delta<JobRecord>),
    Allocation(Delta<Allocation>),
    Evaluation(Delta<Evaluation>),
    Deployment(Delta<Deployment>),
    Node(Delta<Node>),
    /// To a policy, a role or a token.
    Access,
    /// To the authorities, the revoked agents or the lifetime of certificates.
    Trust,
    Variable(Delta<Variable>),
    /// To a CSI volume or a claim.
    Volumes,
    Namespace(Delta<Namespace>),
    Pool(Delta<Pool>),
    SchedulerConfig,
    Queues,
    /// To quarantines or windows of maintenance.
    Restrictions,
    Slack(NodeId),
    /// A batch job that is being collected, and how it ended.
    Collected(JobKey, Remains),
    /// Runs that the state does not hold, for the history.
    Runs(Arc<Vec<Run>>),
}

#[derive(Debug)]
pub enum Delta<T> {
    Created(Arc<T>),
    Updated { old: Arc<T>, new: Arc<T> },
    Removed(Arc<T>),
}

impl<T> Delta<T> {
    pub(crate) fn stored(old: Option<Arc<T>>, new: Arc<T>) -> Self {
        match old {
            Some(old) => Self::Updated { old, new },
            None => Self::Created(new),
        }
    }

    pub fn before(&self) -> Option<&Arc<T>> {
        match self {
            Self::Created(_) => None,
            Self::Updated { old, .. } | Self::Removed(old) => Some(old),
        }
    }

    pub fn after(&self) -> Option<&Arc<T>> {
        match self {
            Self::Created(new) | Self::Updated { new, .. } => Some(new),
            Self::Removed(_) => None,
        }
    }

    /// The object as it is now, or as it last was.
    pub fn latest(&self) -> &Arc<T> {
        match self {
            Self::Created(latest) | Self::Updated { new: latest, .. } | Self::Removed(latest) => {
                latest
            }
        }
    }
}

impl<T> Clone for Delta<T> {
    fn clone(&self) -> Self {
        match self.after() {
            Some(new) => Self::stored(self.before().cloned(), new.clone()),
            None => Self::Removed(self.latest().clone()),
        }
    }
}
