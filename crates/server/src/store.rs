//! The rest of the server's handle to the state: read it, change it, follow it, wait on it.

use std::sync::Arc;

use muster_model::time::Timestamp;
use muster_state::{Command, Entry, Outcome, State};
use tokio::sync::mpsc;

use crate::clock::SteadyClock;
use crate::publisher::{Batch, Publisher, Topic, Watch};
use crate::raft::{LeadershipTerm, Proposal, Proposer, WriteError};

#[derive(Clone)]
pub(crate) struct Store {
    proposer: Proposer,
    publisher: Arc<Publisher>,
    pub(crate) clock: Arc<SteadyClock>,
}

impl Store {
    pub(crate) fn new(proposer: Proposer, publisher: Arc<Publisher>) -> Self {
        Self {
            proposer,
            publisher,
            clock: Arc::default(),
        }
    }

    /// One whose writes count only as long as the leadership term lasts.
    pub(crate) fn during(&self, leadership: &LeadershipTerm) -> Self {
        Self {
            proposer: self.proposer.during(leadership),
            ..self.clone()
        }
    }

    /// The time to compare the state's timestamps with. It does not jump during a leadership term.
    pub(crate) fn now(&self) -> Timestamp {
        self.clock.now(&self.state())
    }

    /// An immutable snapshot that includes every write that this server has answered.
    pub(crate) fn state(&self) -> Arc<State> {
        self.publisher.state()
    }

    /// Proposes a command at once. The future ends when it is durable, applied and visible.
    /// Commands reach the log in the order of the calls, which may come from any thread.
    pub(crate) fn write(
        &self,
        command: Command,
    ) -> impl Future<Output = Result<Outcome, WriteError>> + use<> {
        let entry = Entry {
            time: self.clock.steady(&self.state()),
            seed: rand::random(),
            command,
        };
        self.proposer.propose(Proposal::new(entry))
    }

    /// Like [`Self::write`], for those who learn the result by following the state.
    pub(crate) fn submit(&self, command: Command) {
        drop(self.write(command));
    }

    /// Returns the present state, and hands every later batch to `follower`, in order, until it
    /// returns false. It runs on the apply path: it should only pass the batch on.
    pub(crate) fn follow(
        &self,
        follower: impl FnMut(&Arc<Batch>) -> bool + Send + 'static,
    ) -> Arc<State> {
        self.publisher.follow(Box::new(follower))
    }

    /// [`Self::follow`] into a channel, for the batches that are `wanted`.
    pub(crate) fn feed(
        &self,
        wanted: impl Fn(&Batch) -> bool + Send + 'static,
    ) -> (Arc<State>, mpsc::UnboundedReceiver<Arc<Batch>>) {
        let (sender, batches) = mpsc::unbounded_channel();
        let state = self.follow(move |batch| match wanted(batch) {
            true => sender.send(batch.clone()).is_ok(),
            false => !sender.is_closed(),
        });
        (state, batches)
    }

    /// To miss nothing, read the state after this returns.
    pub(crate) fn watch(&self, topics: impl IntoIterator<Item = Topic>) -> Watch {
        let mut watch = self.publisher.watch();
        topics.into_iter().for_each(|topic| watch.add(topic));
        watch
    }
}
