//! `/v1/agent/monitor`: this process's log, streamed to whoever listens.
//!
//! The list of listeners is global, as the log is. Servers, nodes and agents all serve from it.

use std::convert::Infallible;
use std::fmt::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::body::Body;
use axum::extract::Query;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::{StreamExt, stream};
use http::{StatusCode, Uri, header};
use muster_model::text::parse_bool;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokio::sync::mpsc;
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::{Context, Filter};
use tracing_subscriber::registry::LookupSpan;

pub const PATH: &str = "/v1/agent/monitor";
const MAX_LISTENERS: usize = 32;
/// For one listener. Further entries are dropped and counted, so that it never holds the agent up.
const MAX_UNREAD_ENTRIES: usize = 512;
const HEARTBEAT: Duration = Duration::from_secs(10);

static LISTENERS: Mutex<Vec<Arc<Listener>>> = Mutex::new(Vec::new());

struct Listener {
    level: LevelFilter,
    entries: mpsc::Sender<Arc<Entry>>,
    dropped: AtomicU64,
}

fn listeners() -> MutexGuard<'static, Vec<Arc<Listener>>> {
    LISTENERS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn finest_level() -> LevelFilter {
    let finest = listeners().iter().map(|listener| listener.level).max();
    finest.unwrap_or(LevelFilter::OFF)
}

/// Feeds the listeners. It enables no log statement while there are none.
pub fn layer<S: Subscriber + for<'a> LookupSpan<'a>>() -> impl Layer<S> {
    Publisher.with_filter(Wanted)
}

struct Wanted;

/// Of libraries only errors pass, since their finer levels quote requests and answers.
fn is_wanted(metadata: &Metadata<'_>) -> bool {
    let may_pass = metadata.target().starts_with("muster") || *metadata.level() == Level::ERROR;
    metadata.is_event() && may_pass && *metadata.level() <= finest_level()
}

impl<S> Filter<S> for Wanted {
    fn enabled(&self, metadata: &Metadata<'_>, _: &Context<'_, S>) -> bool {
        is_wanted(metadata)
    }

    fn callsite_enabled(&self, metadata: &'static Metadata<'static>) -> Interest {
        match is_wanted(metadata) {
            true => Interest::always(),
            false => Interest::never(),
        }
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(finest_level())
    }
}

struct Publisher;

impl<S: Subscriber> Layer<S> for Publisher {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let metadata = event.metadata();
        let mut entry = Entry::new(*metadata.level(), metadata.target(), String::new());
        entry.location = metadata.file().zip(metadata.line());
        event.record(&mut entry);
        let entry = Arc::new(entry);
        for listener in listeners().iter() {
            if entry.level <= listener.level && listener.entries.try_send(entry.clone()).is_err() {
                listener.dropped.fetch_add(1, Ordering::Relaxed);
            }
        }
    }
}

struct Entry {
    time: jiff::Timestamp,
    level: Level,
    module: &'static str,
    location: Option<(&'static str, u32)>,
    message: String,
    fields: Vec<(&'static str, String)>,
}

impl Visit for Entry {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.record_debug(field, &format_args!("{value}"));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        match field.name() {
            "message" => self.message = format!("{value:?}"),
            name => self.fields.push((name, format!("{value:?}"))),
        }
    }
}

impl Entry {
    fn new(level: Level, module: &'static str, message: String) -> Self {
        Self {
            time: jiff::Timestamp::now(),
            level,
            module,
            location: None,
            message,
            fields: Vec::new(),
        }
    }

    fn line(&self, style: Style) -> String {
        let location = self.location.filter(|_| style.has_location);
        let location = location.map(|(file, line)| format!("{file}:{line}"));
        if style.is_json {
            let own = [
                ("@timestamp", format!("{:.6}", self.time)),
                ("@level", self.level.as_str().to_lowercase()),
                ("@module", self.module.into()),
                ("@message", self.message.clone()),
            ];
            let all = (own.into_iter())
                .chain(location.map(|location| ("@caller", location)))
                .chain(self.fields.iter().cloned());
            let object = Map::from_iter(all.map(|(name, value)| (name.into(), value.into())));
            return format!("{}\n", Value::Object(object));
        }
        let mut line = format!("{:.3} {:<7} ", self.time, format!("[{}]", self.level));
        line.extend(location.map(|location| location + ": "));
        let _ = write!(line, "{}: ", self.module);
        // A message may quote a user's text, which must neither forge a line nor steer a terminal.
        for character in self.message.chars() {
            match character.is_control() {
                true => line.extend(character.escape_default()),
                false => line.push(character),
            }
        }
        for (name, value) in &self.fields {
            let _ = write!(line, " {name}={value:?}");
        }
        line + "\n"
    }
}

#[derive(Clone, Copy)]
struct Style {
    is_json: bool,
    has_location: bool,
    /// Bare lines, without frames.
    is_plain: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Parameters {
    log_level: String,
    log_json: String,
    log_include_location: String,
    plain: String,
    node_id: String,
    server_id: String,
}

/// Whose log a request asks for.
#[derive(PartialEq)]
pub enum Target {
    ThisAgent,
    Node(String),
    /// A name, an id or `leader`.
    Server(String),
}

type Refusal = (StatusCode, String);

fn bad_request(message: impl ToString) -> Refusal {
    (StatusCode::BAD_REQUEST, message.to_string())
}

fn parameters(uri: &Uri) -> Result<Parameters, Refusal> {
    Ok(Query::try_from_uri(uri).map_err(bad_request)?.0)
}

pub fn target(uri: &Uri) -> Result<Target, Refusal> {
    let asked = parameters(uri)?;
    match (asked.node_id.is_empty(), asked.server_id.is_empty()) {
        (true, true) => Ok(Target::ThisAgent),
        (false, true) => Ok(Target::Node(asked.node_id)),
        (true, false) => Ok(Target::Server(asked.server_id)),
        (false, false) => Err(bad_request("give node_id or server_id, not both")),
    }
}

/// A place among the listeners, which is given up when this is dropped.
struct Subscription {
    listener: Arc<Listener>,
    entries: mpsc::Receiver<Arc<Entry>>,
}

impl Subscription {
    fn open(level: LevelFilter) -> Result<Self, Refusal> {
        let (sender, entries) = mpsc::channel(MAX_UNREAD_ENTRIES);
        let listener = Arc::new(Listener {
            level,
            entries: sender,
            dropped: AtomicU64::new(0),
        });
        let mut all = listeners();
        if all.len() >= MAX_LISTENERS {
            let message = format!("the agent's log has {MAX_LISTENERS} listeners already");
            return Err((StatusCode::TOO_MANY_REQUESTS, message));
        }
        all.push(listener.clone());
        drop(all);
        tracing::callsite::rebuild_interest_cache();
        Ok(Self { listener, entries })
    }

    /// `None` if the log has been quiet for a while.
    async fn next(&mut self) -> Option<Arc<Entry>> {
        if self.entries.is_empty() {
            let dropped = self.listener.dropped.swap(0, Ordering::Relaxed);
            if dropped > 0 {
                let message =
                    format!("{dropped} entries were dropped, as they were read too slowly");
                return Some(Arc::new(Entry::new(Level::WARN, module_path!(), message)));
            }
        }
        let next = tokio::time::timeout(HEARTBEAT, self.entries.recv());
        next.await.ok().flatten()
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        listeners().retain(|listener| !Arc::ptr_eq(listener, &self.listener));
        tracing::callsite::rebuild_interest_cache();
    }
}

/// Streams this process's log from now on, until `end`. The caller has checked the token.
pub fn serve(
    uri: &Uri,
    end: impl Future<Output = ()> + Send + 'static,
) -> Result<Response, Refusal> {
    let asked = parameters(uri)?;
    let level = match asked.log_level.as_str() {
        "" => LevelFilter::INFO,
        name => name.parse().map_err(|_| {
            bad_request(format!(
                "Unknown log level {name:?}: use trace, debug, info, warn or error"
            ))
        })?,
    };
    let flag = |name, text: &str| match text {
        "" => Ok(false),
        _ => parse_bool(text).ok_or_else(|| bad_request(format!("{name} must be true or false"))),
    };
    let style = Style {
        is_json: flag("log_json", &asked.log_json)?,
        has_location: flag("log_include_location", &asked.log_include_location)?,
        is_plain: flag("plain", &asked.plain)?,
    };
    let frame = move |entry: Option<Arc<Entry>>| {
        let line = entry.map(|entry| entry.line(style));
        Ok::<_, Infallible>(match line {
            _ if style.is_plain => line.unwrap_or_default(),
            Some(line) => format!("{}\n", json!({"Data": BASE64_STANDARD.encode(line)})),
            None => "{}\n".to_owned(),
        })
    };
    let entries = stream::unfold(Subscription::open(level)?, async |mut subscription| {
        Some((subscription.next().await, subscription))
    });
    let frames = stream::iter([None])
        .chain(entries)
        .map(frame)
        .take_until(end);
    let content_type = match style.is_plain {
        true => "text/plain; charset=utf-8",
        false => "application/json",
    };
    Ok((
        [(header::CONTENT_TYPE, content_type)],
        Body::from_stream(frames),
    )
        .into_response())
}

#[cfg(test)]
mod tests {
    use tracing_subscriber::prelude::*;

    use super::*;

    /// One test, as the listeners are global.
    #[tokio::test]
    async fn entries_are_made_only_for_listeners_and_a_slow_one_is_told_what_it_missed() {
        tracing_subscriber::registry().with(layer()).init();
        let evaluated = AtomicU64::new(0);
        let log = || tracing::debug!(number = evaluated.fetch_add(1, Ordering::Relaxed), "a\nb");
        log();
        assert_eq!(evaluated.load(Ordering::Relaxed), 0);

        let mut subscription = Subscription::open(LevelFilter::TRACE).unwrap();
        tracing::debug!(target: "hyper", "a request's headers");
        (0..MAX_UNREAD_ENTRIES + 3).for_each(|_| log());
        let style = Style {
            is_json: false,
            has_location: false,
            is_plain: true,
        };
        let first = subscription.next().await.unwrap().line(style);
        assert!(
            first.ends_with("[DEBUG] muster_api::agent_log::tests: a\\nb number=\"0\"\n"),
            "{first}"
        );
        for _ in 1..MAX_UNREAD_ENTRIES {
            subscription.next().await;
        }
        let notice = subscription.next().await.unwrap();
        assert!(notice.message.starts_with("3 entries were dropped"));

        let others = std::iter::repeat_with(|| Subscription::open(LevelFilter::INFO));
        let others: Vec<_> = others.map_while(Result::ok).take(100).collect();
        assert_eq!(others.len(), MAX_LISTENERS - 1);
        drop((others, subscription));
        assert_eq!(LevelFilter::current(), LevelFilter::OFF);
    }
}
