//! Keeps a server whose disk has gone back in time from helping to lose acknowledged writes.
//!
//! Raft trusts a server to remember the entries that it acknowledged and the votes that it gave.
//! A server cannot tell from its own disk that it has forgotten some, so it also goes by what the
//! others know:
//!
//! - From its start until it has caught up with a leader, it keeps asking the other voters how far
//!   they are. It supports no candidate, itself included, whose log is behind one of theirs, and
//!   follows no leader that one of them knows to have been replaced.
//! - It never supports a candidate that lacks an entry which a leader has called committed.
//!
//! The voter with the longest log passes both tests, unless committed entries really are missing.

use std::io;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use futures::future::join_all;
use openraft::async_runtime::WatchReceiver;
use openraft::raft::{AppendEntriesRequest, VoteRequest, VoteResponse};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::directory::{Directory, Identity};
use super::wire::{Message, Request, Response};
use super::{Cluster, ClusterServer, LogId, Types, Vote};

const SURVEY_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct RollbackGuard {
    directory: Weak<Directory>,
    known: watch::Sender<Known>,
    /// Why this server has stopped, if the cluster has lost writes that it holds.
    pub(super) divergence: OnceLock<String>,
}

#[derive(Clone, Copy)]
struct Known {
    /// The last entry that a leader has called committed.
    committed: Option<LogId>,
    /// The first commit that the present leader has told of. It covers all that this server may
    /// have acknowledged before its start.
    goal: Option<LogId>,
    survey: Survey,
    has_warned: bool,
}

/// What the other voters have said since this server started.
#[derive(Clone, Copy, PartialEq)]
enum Survey {
    Pending,
    Answered {
        longest_log: Option<LogId>,
        latest_leader: Option<Vote>,
    },
    /// This server has caught up with a leader, so its own log and vote can be trusted again.
    CaughtUp,
}

impl RollbackGuard {
    pub(super) fn new(directory: &Arc<Directory>) -> Self {
        Self {
            directory: Arc::downgrade(directory),
            divergence: OnceLock::new(),
            known: watch::Sender::new(Known {
                committed: directory.identity().must_reach,
                goal: None,
                survey: Survey::Pending,
                has_warned: false,
            }),
        }
    }

    /// Whether this server may vote for the candidate, which may be itself.
    pub(super) fn supports(&self, candidate: &VoteRequest<Types>) -> bool {
        let known = *self.known.borrow();
        if candidate.last_log_id < known.committed {
            return false;
        }
        match known.survey {
            Survey::Pending => false,
            Survey::Answered {
                longest_log,
                latest_leader,
            } => {
                candidate.last_log_id >= longest_log && !is_replaced(&candidate.vote, latest_leader)
            }
            Survey::CaughtUp => true,
        }
    }

    /// Says once why this server, whose log ends at `last`, does not stand for election.
    pub(super) fn explain_abstention(&self, last: Option<LogId>) {
        let known = *self.known.borrow();
        if let Some(committed) = known.committed.filter(|committed| last < Some(*committed))
            && known.survey != Survey::CaughtUp
            && !known.has_warned
        {
            self.known.send_modify(|known| known.has_warned = true);
            tracing::warn!(
                "this server lacks acknowledged writes, up to index {}, and waits for a server that has them. \
                That is usual after a restart; only if those servers are lost for good, see `muster operator raft recover`",
                committed.index
            );
        }
    }

    /// Fails for a leader against which this server may have voted, in a part of its past that it has lost.
    pub(super) async fn check_leader(&self, leader: &Vote) -> io::Result<()> {
        match self.survey().await {
            Survey::Answered { latest_leader, .. } if is_replaced(leader, latest_leader) => {
                Err(io::Error::other("another server knows of a later leader"))
            }
            _ => Ok(()),
        }
    }

    /// Waits for the first round of answers.
    async fn survey(&self) -> Survey {
        let mut known = self.known.subscribe();
        let answered = known.wait_for(|known| known.survey != Survey::Pending);
        answered.await.map_or(Survey::Pending, |known| known.survey)
    }

    /// Takes note of a leader's message, after which this server's log is known to equal the
    /// leader's up to `matched`.
    pub(super) async fn note_commit(
        &self,
        leader: &Vote,
        committed: Option<LogId>,
        matched: Option<LogId>,
    ) -> io::Result<()> {
        // A new leader knows how far the log is committed only once an entry of its own is.
        let is_current = |entry: &LogId| entry.leader_id == leader.leader_id;
        let before = *self.known.borrow();
        let had_goal = before.goal.filter(is_current);
        let goal = had_goal.or(committed.filter(is_current));
        // Only the end of the first survey is waited for, so nobody has to be woken.
        self.known.send_if_modified(|known| {
            (known.committed, known.goal) = (known.committed.max(committed), goal);
            false
        });
        if before.survey == Survey::CaughtUp {
            return Ok(());
        }
        if goal.is_some() && matched >= goal {
            return self.note_caught_up(committed).await;
        }
        // Another restart must not make this server forget that it is behind.
        if had_goal.is_none() && matched < committed && before.committed < committed {
            self.record(move |identity| identity.must_reach = committed)
                .await?;
        }
        Ok(())
    }

    /// This server leads, or has every entry that its leader has committed.
    pub(super) async fn note_caught_up(&self, committed: Option<LogId>) -> io::Result<()> {
        self.known
            .send_modify(|known| (known.committed, known.survey) = (committed, Survey::CaughtUp));
        self.record(|identity| (identity.must_reach, identity.has_log) = (None, true))
            .await
    }

    async fn record(&self, change: impl FnOnce(&mut Identity) + Send + 'static) -> io::Result<()> {
        let directory = self.directory.upgrade().ok_or(io::ErrorKind::NotFound)?;
        spawn_blocking(move || directory.update(change)).await?
    }
}

fn is_replaced(vote: &Vote, latest_leader: Option<Vote>) -> bool {
    latest_leader.is_some_and(|latest| vote.leader_id < latest.leader_id)
}

impl Cluster {
    /// Stops this server if the leader has other entries in the place of those that it has applied.
    /// Raft rules that out unless disks have gone back, and would carry on with a state of its own.
    pub(super) async fn check_history(
        &self,
        request: &AppendEntriesRequest<Types>,
    ) -> io::Result<()> {
        let Some(applied) = self.raft.data_metrics().borrow_watched().last_applied else {
            return Ok(());
        };
        let sent = request.entries.iter().map(|entry| entry.log_id);
        let mut sent = request.prev_log_id.into_iter().chain(sent);
        let Some(replaced) =
            sent.find(|id| id.index <= applied.index && id.leader_id > applied.leader_id)
        else {
            return Ok(());
        };
        let reason = format!(
            "the other servers have lost acknowledged writes that this one holds, from index {} or before, as when \
            a disk has gone back in time. Move this server's directory away and start it again; \
            `muster operator raft recover` can make a cluster of its own of what was moved",
            replaced.index
        );
        self.rollback.divergence.set(reason.clone()).ok();
        self.raft.shutdown().await.ok();
        Err(io::Error::other(reason))
    }

    /// Ends once this server has caught up.
    pub(super) async fn survey_voters(self: Arc<Self>) {
        loop {
            let voters = self.other_voters();
            let answers = join_all(voters.iter().map(|voter| self.ask_position(voter))).await;
            let answers = || answers.iter().flatten();
            let leaders = answers().map(|answer| answer.vote);
            let survey = Survey::Answered {
                longest_log: answers().filter_map(|answer| answer.last_log_id).max(),
                latest_leader: (leaders.filter(|vote| vote.committed))
                    .max_by_key(|vote| vote.leader_id),
            };
            let is_needed = self.rollback.known.send_if_modified(|known| {
                let is_needed = known.survey != Survey::CaughtUp;
                if is_needed {
                    known.survey = survey;
                }
                is_needed
            });
            if !is_needed {
                return;
            }
            sleep(SURVEY_INTERVAL).await;
        }
    }

    /// A pre-vote changes nothing, and its answer holds the voter's vote and the end of its log.
    async fn ask_position(&self, voter: &ClusterServer) -> Option<VoteResponse<Types>> {
        let question = Message::PreVote(VoteRequest::new(Vote::new(0, self.id()), None));
        let request = Request::To(voter.id, question);
        match self.peers.ask(&voter.member.address, &request).await {
            Ok(Response::Vote(answer)) => Some(answer),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::LeaderId;
    use super::*;

    fn entry(index: u64) -> Option<LogId> {
        Some(LogId::new(
            LeaderId {
                term: 2,
                node_id: 1,
            },
            index,
        ))
    }

    /// As after a start, once no other voter has answered.
    fn start(directory: &Arc<Directory>, latest_leader: Option<Vote>) -> RollbackGuard {
        let (guard, longest_log) = (RollbackGuard::new(directory), None);
        let survey = Survey::Answered {
            longest_log,
            latest_leader,
        };
        guard.known.send_modify(|known| known.survey = survey);
        guard
    }

    #[tokio::test]
    async fn a_server_that_has_learnt_of_its_loss_abstains_even_after_a_restart() {
        let path = tempfile::tempdir().unwrap();
        let open = || Arc::new(Directory::open(path.path()).unwrap());
        let candidate = |index| VoteRequest::new(Vote::new(3, 2), entry(index));
        let (directory, leader) = (open(), Vote::new_committed(2, 1));
        let guard = start(&directory, None);
        assert!(guard.supports(&candidate(5)));
        guard.note_commit(&leader, entry(9), None).await.unwrap();
        assert!(!guard.supports(&candidate(5)));
        drop(directory);

        let directory = open();
        let guard = start(&directory, None);
        assert!(!guard.supports(&candidate(8)) && guard.supports(&candidate(9)));
        guard
            .note_commit(&leader, entry(9), entry(9))
            .await
            .unwrap();
        assert_eq!(directory.identity().must_reach, None);
    }

    #[tokio::test]
    async fn a_leader_that_another_voter_knows_to_be_replaced_is_not_followed() {
        let path = tempfile::tempdir().unwrap();
        let directory = Arc::new(Directory::open(path.path()).unwrap());
        let guard = start(&directory, Some(Vote::new_committed(3, 2)));
        assert!(
            guard
                .check_leader(&Vote::new_committed(2, 1))
                .await
                .is_err()
        );
        assert!(guard.check_leader(&Vote::new_committed(3, 2)).await.is_ok());
    }
}
