//! YuniKorn's ConfigMaps as the source of the queues.

use std::convert::identity;
use std::io::{Read, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use flate2::Compression;
use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;
use muster_server::outside::Lead;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::mpsc;

use crate::Kubernetes;
use crate::api::{Api, ApiError};
use crate::events::{Event, Level};
use crate::facts::ObjectId;
use crate::objects::ConfigMap;
use crate::reign::Message;
use crate::watch::{News, Source, Update, follow};

pub(crate) const FEED: &str = "ConfigMaps";
const PATH: &str = "/api/v1/namespaces/{home}/configmaps";
/// The first wins, key by key. Each is asked for by name, which is all that the shipped role allows.
const SELECTORS: [&str; 2] = [
    "metadata.name%3Dyunikorn-configs",
    "metadata.name%3Dyunikorn-defaults",
];
const PLAIN: &str = "queues.yaml";
const ZIPPED: &str = "queues.yaml.gz";
const HOT_REFRESH: &str = "service.enableConfigHotRefresh";
const MAX_UNZIPPED_BYTES: u64 = 16 << 20;

/// In the order of [`SELECTORS`].
#[derive(Default)]
struct Maps([Option<ConfigMap>; 2]);

impl Maps {
    fn source(&self) -> Option<&ConfigMap> {
        let mut maps = self.0.iter().flatten();
        maps.find(|it| it.data.contains_key(PLAIN) || it.binary_data.contains_key(ZIPPED))
    }

    fn refreshes(&self) -> bool {
        let setting = self
            .0
            .iter()
            .flatten()
            .find_map(|it| it.data.get(HOT_REFRESH));
        setting.is_none_or(|it| !it.trim().eq_ignore_ascii_case("false"))
    }
}

fn queue_file(map: &ConfigMap) -> Result<String, String> {
    let Some(encoded) = map.binary_data.get(ZIPPED) else {
        return Ok(map.data.get(PLAIN).cloned().unwrap_or_default());
    };
    let bytes = (BASE64_STANDARD.decode(encoded)).map_err(|why| format!("{ZIPPED}: {why}"))?;
    let mut unzipped = MultiGzDecoder::new(bytes.as_slice()).take(MAX_UNZIPPED_BYTES);
    let text = std::io::read_to_string(&mut unzipped).map_err(|why| format!("{ZIPPED}: {why}"))?;
    match unzipped.limit() {
        0 => Err(format!(
            "{ZIPPED} holds {} MiB or more",
            MAX_UNZIPPED_BYTES >> 20
        )),
        _ => Ok(text),
    }
}

/// Keeps the queues in step with the ConfigMaps. The feed has caught up once they are.
pub(crate) async fn run(system: Arc<Kubernetes>, lead: Lead, api: Api, out: mpsc::Sender<Message>) {
    let (sender, news) = mpsc::channel(16);
    let [first, second] = [0, 1].map(|position| {
        let source = Source {
            path: PATH,
            selector: SELECTORS[position],
        };
        let wrap = move |news| (position, news);
        follow(
            api.clone(),
            source,
            identity::<ConfigMap>,
            wrap,
            sender.clone(),
        )
    });
    tokio::join!(first, second, keep_in_step(&system, &lead, news, &out));
}

async fn keep_in_step(
    system: &Kubernetes,
    lead: &Lead,
    mut news: mpsc::Receiver<(usize, News<ConfigMap>)>,
    out: &mpsc::Sender<Message>,
) {
    let (mut maps, mut is_listed) = (Maps::default(), [false; 2]);
    let (mut last, mut is_first, mut has_warned) = (None, true, false);
    while let Some((position, news)) = news.recv().await {
        let mut message = Message {
            feed: FEED,
            standing: Some(Ok(())),
            apply: Box::new(|_| {}),
        };
        maps.0[position] = match news {
            News::Update(Update::Listed(mut found)) => found.pop(),
            News::Update(Update::Changed(map)) => Some(map),
            News::Update(Update::Deleted(_)) => None,
            // Nobody said that there are any, so a role without them is no reason to stall.
            News::Lost(error)
                if error.code() == Some(403) && system.settings.queues_from_configmap.is_none() =>
            {
                if !std::mem::replace(&mut has_warned, true) {
                    tracing::warn!(
                        pool = system.name,
                        "taking no queues from ConfigMaps: {error}"
                    );
                }
                None
            }
            News::Lost(error) => {
                is_listed[position] = false;
                message.standing = Some(Err(error));
                out.send(message).await.ok();
                continue;
            }
        };
        is_listed[position] = true;
        if is_listed != [true; 2] {
            continue;
        }
        let source = maps.source();
        (system.has_no_queue_file).store(source.is_none(), Ordering::Relaxed);
        let applies = std::mem::take(&mut is_first) || maps.refreshes();
        let file = source.map(queue_file);
        if applies && last != file {
            last.clone_from(&file);
            if let Some((map, file)) = source.zip(file) {
                let event = adopt(lead, map, file).await;
                message.apply = Box::new(|cluster| cluster.events.push(event));
            }
        }
        out.send(message).await.ok();
    }
}

/// Returns an event that says how it went.
async fn adopt(lead: &Lead, map: &ConfigMap, file: Result<String, String>) -> Event {
    let meta = &map.metadata;
    let origin = format!("ConfigMap {}/{}", meta.namespace, meta.name);
    let adopted = match file {
        Ok(text) => lead.adopt_queues(&origin, text).await,
        Err(why) => Err(why),
    };
    let (level, reason, message) = match adopted {
        Ok(warnings) if warnings.is_empty() => (
            Level::Normal,
            "QueuesApplied",
            "Its queues are in force".into(),
        ),
        Ok(warnings) => {
            let message = format!("Its queues are in force, but: {}", warnings.join("; "));
            (Level::Warning, "QueuesApplied", message)
        }
        Err(why) => {
            tracing::warn!("{origin} is invalid, so the queues stay as they are: {why}");
            let message = format!("The queues stay as they are: {why}");
            (Level::Warning, "InvalidQueues", message)
        }
    };
    let object = Arc::new(ObjectId {
        namespace: meta.namespace.as_str().into(),
        name: meta.name.as_str().into(),
        uid: meta.uid.as_str().into(),
    });
    Event::new(("ConfigMap", object), level, reason, message)
}

/// Writes a queue file to the ConfigMap that the queues come from, if they come from one.
pub(crate) async fn store(system: &Kubernetes, text: String) -> Result<(), String> {
    if system.has_no_queue_file.load(Ordering::Relaxed) {
        return Ok(());
    }
    let api = Api::new(system.settings.clone());
    let pool = &system.name;
    let maps = match read(&api).await {
        Ok(maps) => maps,
        Err(error)
            if error.code() == Some(403) && system.settings.queues_from_configmap.is_none() =>
        {
            return Ok(());
        }
        Err(error) => return Err(format!("cannot read the ConfigMaps of {pool:?}: {error}")),
    };
    let Some(map) = maps.source() else {
        return Ok(());
    };
    let meta = &map.metadata;
    let mut patch = json!({"metadata": {"resourceVersion": meta.resource_version}});
    if map.binary_data.contains_key(ZIPPED) {
        let mut zipper = GzEncoder::new(Vec::new(), Compression::default());
        let zipped = (zipper.write_all(text.as_bytes())).and_then(|()| zipper.finish());
        let zipped = zipped.map_err(|why| why.to_string())?;
        patch["binaryData"] = json!({ZIPPED: BASE64_STANDARD.encode(zipped)});
    } else {
        patch["data"] = json!({PLAIN: text});
    }
    let (namespace, name) = (&meta.namespace, &meta.name);
    let path = format!("{}/{name}", PATH.replace("{home}", namespace));
    let written = api.patch(&path, &patch).await;
    written
        .map_err(|why| format!("cannot write to ConfigMap {namespace}/{name} of {pool:?}: {why}"))
}

async fn read(api: &Api) -> Result<Maps, ApiError> {
    #[derive(Deserialize)]
    struct List {
        items: Vec<ConfigMap>,
    }
    let (path, mut maps) = (PATH.replace("{home}", &api.home().await?), Maps::default());
    for (map, selector) in maps.0.iter_mut().zip(SELECTORS) {
        let mut found: List = api.get(&format!("{path}?fieldSelector={selector}")).await?;
        *map = found.items.pop();
    }
    Ok(maps)
}
