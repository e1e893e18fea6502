//! Slow work that goes on beside a runner's loop, and tells it what comes of it.

use std::collections::BTreeMap;

use futures::FutureExt;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::check::Finding;
use crate::disk::Stage;
use crate::driver::Failure;
use crate::template::Update;

const MAX_QUEUED: usize = 16;

/// There is one errand of each name at a time.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Errand {
    Disk,
    /// By the check's id.
    Check(String),
    /// By the task's name.
    Task(String, Chore),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Chore {
    Artifacts,
    Templates,
    /// What the driver needs, such as an image.
    Image,
    /// By the template's position.
    ChangeScript(usize),
}

pub(super) enum News {
    Disk(Stage),
    /// With whether it was a try at the check's interval.
    Check(Finding, bool),
    Artifacts(Result<(), String>),
    Templates(Update),
    Notice(String),
    Image(Result<(), Failure>),
    ChangeScript(Result<i32, String>),
}

type Letter = (Errand, u64, News);

/// An errand's way back to its runner.
pub(super) struct Teller {
    errand: Errand,
    ticket: u64,
    letters: mpsc::Sender<Letter>,
}

impl Teller {
    pub(super) async fn tell(&self, news: News) {
        // The runner may have ended.
        let _ = self
            .letters
            .send((self.errand.clone(), self.ticket, news))
            .await;
    }

    /// For what may be left unsaid if the runner is behind.
    pub(super) fn mention(&self, news: News) {
        let _ = self
            .letters
            .try_send((self.errand.clone(), self.ticket, news));
    }
}

pub(super) struct Errands {
    /// An errand stays here until it is stopped, even if it has finished.
    begun: BTreeMap<Errand, (u64, Option<AbortOnDropHandle<()>>)>,
    tickets: u64,
    sender: mpsc::Sender<Letter>,
    letters: mpsc::Receiver<Letter>,
}

impl Errands {
    pub(super) fn new() -> Self {
        let (sender, letters) = mpsc::channel(MAX_QUEUED);
        Self {
            begun: BTreeMap::new(),
            tickets: 0,
            sender,
            letters,
        }
    }

    pub(super) fn has(&self, errand: &Errand) -> bool {
        self.begun.contains_key(errand)
    }

    /// Work that turns out to need no waiting is done on return, so it costs no further report.
    pub(super) fn start<F>(&mut self, errand: Errand, work: impl FnOnce(Teller) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.tickets += 1;
        let (ticket, letters) = (self.tickets, self.sender.clone());
        let mut work = work(Teller {
            errand: errand.clone(),
            ticket,
            letters,
        })
        .boxed();
        let is_pending = (&mut work).now_or_never().is_none();
        let handle = is_pending.then(|| AbortOnDropHandle::new(tokio::spawn(work)));
        self.begun.insert(errand, (ticket, handle));
    }

    /// Nothing more is heard of it, not even what it has said already.
    pub(super) fn stop(&mut self, errand: &Errand) {
        self.begun.remove(errand);
    }

    pub(super) fn stop_chores(&mut self, task: &str) {
        self.begun
            .retain(|errand, _| !matches!(errand, Errand::Task(name, _) if name == task));
    }

    /// Safe to cancel.
    pub(super) async fn next(&mut self) -> (Errand, News) {
        loop {
            // There is always a sender, so the channel never closes.
            if let Some((errand, ticket, news)) = self.letters.recv().await
                && self
                    .begun
                    .get(&errand)
                    .is_some_and(|(current, _)| *current == ticket)
            {
                return (errand, news);
            }
        }
    }
}
