//! How long a pool has been unable to schedule, for the server's health.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

/// How long requests may fail before that is trouble, if the time-out is longer.
const PATIENCE_WITH_ERRORS: Duration = Duration::from_secs(15);

/// What recovery waits for.
#[derive(Debug)]
pub(crate) enum Awaited {
    Slow(&'static str),
    Failing(&'static str, String),
}

/// One leadership term's recovery, and when it began.
#[derive(Debug, Default)]
pub(crate) struct Recovery(Mutex<Option<(Instant, Awaited)>>);

impl Recovery {
    /// `None` once it is complete.
    pub(crate) fn set(&self, awaited: Option<Awaited>) {
        let mut state = lock(&self.0);
        let since = state.as_ref().map_or_else(Instant::now, |it| it.0);
        *state = awaited.map(|awaited| (since, awaited));
    }
}

/// Knows the present leadership term's recovery, for as long as its loop holds that.
#[derive(Debug, Default)]
pub(crate) struct Recoveries(Mutex<Weak<Recovery>>);

impl Recoveries {
    pub(crate) fn begin(&self) -> Arc<Recovery> {
        let recovery = Arc::default();
        *lock(&self.0) = Arc::downgrade(&recovery);
        recovery
    }

    pub(crate) fn overrun(&self, timeout: Duration) -> Option<String> {
        let recovery = lock(&self.0).upgrade()?;
        let state = lock(&recovery.0);
        let (since, awaited) = state.as_ref()?;
        let (patience, why) = match awaited {
            Awaited::Slow(feed) => (timeout, format!("still listing {feed}")),
            Awaited::Failing(feed, error) => (
                timeout.min(PATIENCE_WITH_ERRORS),
                format!("cannot follow {feed}: {error}"),
            ),
        };
        let (taken, seconds) = (since.elapsed(), since.elapsed().as_secs());
        (taken > patience).then(|| format!("recovery has taken {seconds} s so far: {why}"))
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
