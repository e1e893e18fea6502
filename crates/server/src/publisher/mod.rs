//! Makes applied entries visible: one snapshot for each batch of them.

mod event_type;
mod watch;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use muster_model::Index;
use muster_state::{Change, Outcome, Plan, Refusal, State};

pub(crate) use self::event_type::event_type;
use self::watch::Watchers;
pub(crate) use self::watch::{Topic, Watch};
use crate::locking::Lock;

/// Entries that were applied together, and the state after the last of them.
pub(crate) struct Batch {
    pub(crate) state: Arc<State>,
    pub(crate) entries: Vec<Applied>,
    /// The state was replaced whole, and there are no changes that lead to it.
    pub(crate) is_jump: bool,
}

impl Batch {
    pub(crate) fn changes(&self) -> impl Iterator<Item = &Change> {
        self.entries.iter().flat_map(|entry| &entry.changes)
    }
}

pub(crate) struct Applied {
    pub(crate) index: Index,
    /// Set if the command was a plan.
    pub(crate) plan: Option<Arc<Plan>>,
    /// What the event stream calls the command.
    pub(crate) event_type: &'static str,
    pub(crate) result: Result<Outcome, Refusal>,
    pub(crate) changes: Vec<Change>,
}

type Follower = Box<dyn FnMut(&Arc<Batch>) -> bool + Send>;

pub(crate) struct Publisher {
    state: Mutex<Arc<State>>,
    /// Held while `state` is replaced, so that a new follower misses and repeats nothing.
    followers: Mutex<Vec<Follower>>,
    watchers: Arc<Watchers>,
    open: AtomicBool,
}

impl Publisher {
    pub(crate) fn new(state: State) -> Self {
        Self {
            state: Mutex::new(Arc::new(state)),
            followers: Mutex::default(),
            watchers: Arc::default(),
            open: AtomicBool::new(false),
        }
    }

    /// Until this is called there are no readers, and changes need not be kept.
    pub(crate) fn open(&self) {
        self.open.store(true, Ordering::SeqCst);
    }

    pub(crate) fn is_open(&self) -> bool {
        self.open.load(Ordering::SeqCst)
    }

    pub(crate) fn publish(&self, state: State, entries: Vec<Applied>) {
        let batch = self.announce(state, entries, false);
        self.watchers.wake(batch.changes());
    }

    /// No duty runs at such a time.
    pub(crate) fn reset(&self, state: State) {
        self.announce(state, Vec::new(), true);
        self.watchers.wake_all();
    }

    fn announce(&self, state: State, entries: Vec<Applied>, is_jump: bool) -> Arc<Batch> {
        let batch = Arc::new(Batch {
            state: Arc::new(state),
            entries,
            is_jump,
        });
        let mut followers = self.followers.locked();
        // Freeing the old snapshot takes a while, so it waits until everyone has been told.
        let _old = std::mem::replace(&mut *self.state.locked(), batch.state.clone());
        followers.retain_mut(|follower| follower(&batch));
        drop(followers);
        batch
    }

    pub(crate) fn state(&self) -> Arc<State> {
        self.state.locked().clone()
    }

    pub(crate) fn follow(&self, follower: Follower) -> Arc<State> {
        let mut followers = self.followers.locked();
        followers.push(follower);
        self.state()
    }

    /// A watch of no topics yet.
    pub(crate) fn watch(&self) -> Watch {
        Watch::new(self.watchers.clone())
    }
}
