//! Keeping up with one kind of object: list, watch from that version, and list again if need be.

use std::hash::Hash;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use http_body_util::BodyExt;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::api::{Api, ApiError};
use crate::objects::Watched;

const PAGE_SIZE: usize = 500;
/// Bookmarks come about once a minute, so a longer silence may be a dead connection.
const MAX_SILENCE: Duration = Duration::from_secs(90);
const MAX_LINE_BYTES: usize = 64 << 20;
/// The least time between two attempts to watch. It doubles while listing fails.
const MIN_PAUSE: Duration = Duration::from_millis(200);
const MAX_PAUSE: Duration = Duration::from_secs(3);
/// How soon a kind that the cluster does not have is looked for again.
const ABSENT_PAUSE: Duration = Duration::from_secs(5);

pub(crate) enum Update<T> {
    /// All that there is. Whatever is not in it is gone.
    Listed(Vec<T>),
    Changed(T),
    Deleted(T),
}

impl<K: Clone + Eq + Hash, V: PartialEq> Update<(K, V)> {
    /// Returns the keys that changed. A listing removes only keys that are `in_scope` for it.
    pub(crate) fn apply_to(
        self,
        map: &mut HashMap<K, V>,
        in_scope: impl Fn(&K) -> bool,
    ) -> HashSet<K> {
        let (gone, present) = match self {
            Self::Changed(entry) => (Vec::new(), vec![entry]),
            Self::Deleted((key, _)) => (vec![key], Vec::new()),
            Self::Listed(all) => {
                let listed: HashSet<_> = all.iter().map(|(key, _)| key).collect();
                let gone = map
                    .keys()
                    .filter(|key| in_scope(key) && !listed.contains(key));
                (gone.cloned().collect(), all)
            }
        };
        let mut changed: HashSet<_> =
            (gone.into_iter().filter(|key| map.remove(key).is_some())).collect();
        for (key, value) in present {
            if map.get(&key) != Some(&value) {
                changed.insert(key.clone());
                map.insert(key, value);
            }
        }
        changed
    }
}

/// What a watch has to say.
pub(crate) enum News<T> {
    Update(Update<T>),
    /// Changes are being missed, until the next listing.
    Lost(ApiError),
}

#[derive(Clone, Debug)]
pub(crate) struct Source {
    /// Of the collection. `{home}` stands for muster's own namespace.
    pub(crate) path: &'static str,
    /// A field selector, encoded for a URL.
    pub(crate) selector: &'static str,
}

impl Source {
    pub(crate) const fn all(path: &'static str) -> Self {
        Self { path, selector: "" }
    }
}

/// Follows `source` for ever. `digest` shrinks each object as it arrives, so that a listing is
/// never held whole. `wrap` makes messages for `out`.
pub(crate) async fn follow<T: Watched, U, M>(
    api: Api,
    source: Source,
    digest: impl FnMut(T) -> U,
    wrap: impl Fn(News<U>) -> M,
    out: mpsc::Sender<M>,
) {
    let mut watch = Watch {
        api,
        source,
        digest,
        wrap,
        out,
        version: String::new(),
    };
    let mut pause = MIN_PAUSE;
    loop {
        let error = match watch.list().await {
            Ok(all) => {
                watch.tell(News::Update(Update::Listed(all))).await;
                let since = Instant::now();
                let error = watch.keep_up().await;
                if since.elapsed() > MAX_PAUSE {
                    pause = MIN_PAUSE;
                }
                error
            }
            // A custom resource that is not installed.
            Err(error) if error.code() == Some(404) && watch.source.path.starts_with("/apis/") => {
                watch.tell(News::Update(Update::Listed(Vec::new()))).await;
                sleep(ABSENT_PAUSE).await;
                continue;
            }
            Err(error) => error,
        };
        watch.tell(News::Lost(error)).await;
        sleep(pause.mul_f32(rand::random_range(0.5..1.0))).await;
        pause = MAX_PAUSE.min(pause * 2);
    }
}

struct Watch<D, W, M> {
    api: Api,
    source: Source,
    digest: D,
    wrap: W,
    out: mpsc::Sender<M>,
    /// Everything up to this `resourceVersion` has been told.
    version: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Position {
    resource_version: String,
    r#continue: String,
}

#[derive(Deserialize)]
struct Page<'a> {
    metadata: Position,
    #[serde(borrow, default)]
    items: Option<Vec<&'a RawValue>>,
}

#[derive(Deserialize)]
struct Line<'a> {
    r#type: &'a str,
    #[serde(borrow)]
    object: &'a RawValue,
}

impl<D, W, M> Watch<D, W, M> {
    fn tell<U>(&self, news: News<U>) -> impl Future<Output = ()> + use<D, W, M, U>
    where
        W: Fn(News<U>) -> M,
    {
        let (out, message) = (self.out.clone(), (self.wrap)(news));
        // The listener goes only when this task is about to.
        async move { drop(out.send(message).await) }
    }

    async fn address(&mut self) -> Result<String, ApiError> {
        let Source { path, selector } = self.source;
        let path = path.replace("{home}", &self.api.home().await?);
        Ok(format!("{path}?fieldSelector={selector}"))
    }

    /// A consistent listing: one from a cache could lack what the last leader bound.
    async fn list<T: Watched, U>(&mut self) -> Result<Vec<U>, ApiError>
    where
        D: FnMut(T) -> U,
    {
        let (address, mut all, mut token) = (self.address().await?, Vec::new(), String::new());
        loop {
            let path = format!("{address}&limit={PAGE_SIZE}&continue={token}");
            let body = self.api.fetch(&path).await?;
            let page: Page = serde_json::from_slice(&body).map_err(ApiError::unanswered)?;
            for item in page.items.into_iter().flatten() {
                all.extend(self.read(item).map(&mut self.digest));
            }
            token = form_urlencoded::byte_serialize(page.metadata.r#continue.as_bytes()).collect();
            if token.is_empty() {
                self.version = page.metadata.resource_version;
                return Ok(all);
            }
        }
    }

    /// One object that makes no sense must not hide the others.
    fn read<T: Watched>(&self, object: &RawValue) -> Option<T> {
        let path = self.source.path;
        let complain = |error: &_| tracing::warn!(path, %error, "skipping an unreadable object");
        serde_json::from_str(object.get())
            .inspect_err(complain)
            .ok()
    }

    /// Resumes each watch that ends, until that is not possible.
    async fn keep_up<T: Watched, U>(&mut self) -> ApiError
    where
        D: FnMut(T) -> U,
        W: Fn(News<U>) -> M,
    {
        let mut is_second_try = false;
        loop {
            let earliest = Instant::now() + MIN_PAUSE;
            match self.watch().await {
                Ok(()) => is_second_try = false,
                // The connection may have died while it lay idle.
                Err(ApiError::Unanswered(_)) if !is_second_try => is_second_try = true,
                Err(error) => return error,
            }
            sleep_until(earliest).await;
        }
    }

    async fn watch<T: Watched, U>(&mut self) -> Result<(), ApiError>
    where
        D: FnMut(T) -> U,
        W: Fn(News<U>) -> M,
    {
        let (address, version) = (self.address().await?, &self.version);
        let path = format!("{address}&watch=1&allowWatchBookmarks=1&resourceVersion={version}");
        let (mut body, mut buffer) = (self.api.stream(&path).await?, Vec::new());
        while let Ok(Some(Ok(frame))) = timeout(MAX_SILENCE, body.frame()).await {
            let Ok(data) = frame.into_data() else {
                continue;
            };
            for piece in data.split_inclusive(|byte| *byte == b'\n') {
                buffer.extend_from_slice(piece);
                if piece.ends_with(b"\n") {
                    if let Some(update) = self.interpret(&buffer)? {
                        self.tell(News::Update(update)).await;
                    }
                    buffer.clear();
                } else if buffer.len() > MAX_LINE_BYTES {
                    return Err(ApiError::unanswered("an object is larger than 64 MiB"));
                }
            }
        }
        Ok(())
    }

    fn interpret<T: Watched, U>(&mut self, line: &[u8]) -> Result<Option<Update<U>>, ApiError>
    where
        D: FnMut(T) -> U,
    {
        let line: Line = serde_json::from_slice(line).map_err(ApiError::unanswered)?;
        let kind = match line.r#type {
            "ERROR" => return Err(ApiError::refusal(500, line.object.get().as_bytes())),
            "ADDED" | "MODIFIED" => Update::Changed,
            "DELETED" => Update::Deleted,
            _ => {
                let bookmark = serde_json::from_str::<Page>(line.object.get());
                let position = bookmark.map_err(ApiError::unanswered)?.metadata;
                self.version = position.resource_version;
                return Ok(None);
            }
        };
        Ok(self.read(line.object).map(|object: T| {
            self.version.clone_from(&object.meta().resource_version);
            kind((self.digest)(object))
        }))
    }
}
