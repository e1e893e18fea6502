//! This machine's clocks, and the API server's, which wrote the times in its objects and may differ.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use http::HeaderMap;
use http::header::DATE;
use k8s_openapi::jiff::fmt::rfc2822::DateTimeParser;
use muster_model::time::Timestamp;

/// The `Date` header has whole seconds, so clocks that differ by less count as agreeing.
const TOLERANCE: Duration = Duration::from_secs(2);

pub(crate) trait Clock: Send + Sync {
    /// For timers. It never jumps.
    fn now(&self) -> Instant;

    fn wall(&self) -> SystemTime;

    /// What the wall clock, as it is set now, shows at a time of the API server's.
    fn to_local(&self, time: Timestamp) -> Timestamp;
}

/// The real clocks. It keeps the time in the API server's last answer, and when that came.
#[derive(Clone, Default)]
pub(crate) struct ApiClock(Arc<Mutex<Option<(Timestamp, Instant)>>>);

impl ApiClock {
    pub(crate) fn read_from(&self, headers: &HeaderMap) {
        if let Some(date) = headers.get(DATE)
            && let Ok(time) = DateTimeParser::new().parse_timestamp(date.as_bytes())
        {
            let mut reading = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            *reading = Some((instant(time), Instant::now()));
        }
    }
}

impl Clock for ApiClock {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn wall(&self) -> SystemTime {
        SystemTime::now()
    }

    fn to_local(&self, time: Timestamp) -> Timestamp {
        let Some((told, at)) = *self.0.lock().unwrap_or_else(PoisonError::into_inner) else {
            return time;
        };
        let ahead = Timestamp::from(SystemTime::now()) - (told + at.elapsed().into());
        match Duration::from_nanos(ahead.0.unsigned_abs()) > TOLERANCE {
            true => time + ahead,
            false => time,
        }
    }
}

pub(crate) fn instant(time: k8s_openapi::jiff::Timestamp) -> Timestamp {
    Timestamp(time.as_second().saturating_mul(1_000_000_000))
}
