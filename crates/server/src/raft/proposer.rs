//! The way into the log.

use std::sync::Arc;
use std::time::Duration;

use muster_state::{Outcome, Refusal};
use openraft::raft::ClientWriteResult;
use openraft::raft::responder::Responder;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::{Cluster, LeadershipTerm, Proposal, Types};

/// How long a request waits for its write, under a leader that is heard but cannot commit.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Debug, thiserror::Error)]
pub(crate) enum WriteError {
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The command may or may not take effect. Nomad's clients know these words.
    #[error("No cluster leader")]
    NoLeader,
}

/// Runs inside Raft, before it looks at the next proposal.
pub(super) struct Callback<T>(Box<dyn FnOnce(T) + Send + Sync>);

impl<T: Send + 'static> Responder<Types, T> for Callback<T> {
    fn on_complete(self, result: T) {
        self.0(result)
    }
}

pub(super) struct Queued {
    proposal: Proposal,
    leadership: Option<LeadershipTerm>,
    reply: oneshot::Sender<Result<Outcome, WriteError>>,
}

/// Proposals are appended in the order in which they are made. The queue is bounded by those who
/// fill it: requests are limited, and each duty has only a few proposals outstanding.
#[derive(Clone)]
pub(crate) struct Proposer {
    queue: mpsc::UnboundedSender<Queued>,
    leadership: Option<LeadershipTerm>,
}

impl Proposer {
    pub(super) fn new() -> (Self, mpsc::UnboundedReceiver<Queued>) {
        let (queue, queued) = mpsc::unbounded_channel();
        (
            Self {
                queue,
                leadership: None,
            },
            queued,
        )
    }

    /// One whose proposals go nowhere once the leadership term is over, and end it if they fail.
    pub(crate) fn during(&self, leadership: &LeadershipTerm) -> Self {
        Self {
            queue: self.queue.clone(),
            leadership: Some(leadership.clone()),
        }
    }

    /// The proposal is on its way whether or not the future is awaited.
    pub(crate) fn propose(
        &self,
        proposal: Proposal,
    ) -> impl Future<Output = Result<Outcome, WriteError>> + use<> {
        let (reply, result) = oneshot::channel();
        let queued = Queued {
            proposal,
            leadership: self.leadership.clone(),
            reply,
        };
        self.queue.send(queued).ok();
        // A duty must not go on while its write may yet commit. It waits until its term ends.
        let is_duty = self.leadership.is_some();
        async move {
            let answer = match is_duty {
                true => result.await.ok(),
                false => timeout(COMMIT_TIMEOUT, result)
                    .await
                    .ok()
                    .and_then(Result::ok),
            };
            answer.unwrap_or(Err(WriteError::NoLeader))
        }
    }
}

/// Dropping a proposal, here or in Raft, tells its writer that there is no leader.
pub(super) async fn append_in_order(
    cluster: Arc<Cluster>,
    mut queue: mpsc::UnboundedReceiver<Queued>,
) {
    while let Some(Queued {
        proposal,
        leadership,
        reply,
    }) = queue.recv().await
    {
        // A leader that is out of touch turns proposals away, and may then take the next. A plan
        // builds on those before it, so it waits to see that none of them met that fate.
        if proposal.is_plan() && !cluster.is_alone() {
            cluster.raft.with_raft_state(|_| ()).await.ok();
        }
        if leadership.as_ref().is_some_and(LeadershipTerm::is_over) {
            continue;
        }
        if let Some(reason) = cluster.objection_to(&proposal) {
            reply.send(Err(Refusal::Invalid(reason).into())).ok();
            continue;
        }
        let mut write = cluster.raft.write(proposal);
        if let Some(leadership) = &leadership {
            write = write.with_leader(leadership.leader);
        }
        let answer =
            move |result: ClientWriteResult<Types>| match result.ok().and_then(|it| it.data) {
                Some(result) => drop(reply.send(result.map_err(WriteError::from))),
                None => leadership.iter().for_each(LeadershipTerm::end),
            };
        write.responder(Callback(Box::new(answer))).await.ok();
    }
}
