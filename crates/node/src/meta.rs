//! The node's `meta`: what is configured, and the changes that were made through the API.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use muster_model::node::Fingerprint;
use tokio::sync::watch;

use crate::config::Config;
use crate::files::{self, Durability, FileError};
use crate::lock;

const META_FILE: &str = "meta";
const MAX_DYNAMIC_META_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub(crate) enum MetaError {
    #[error("a node's dynamic metadata may take up to {MAX_DYNAMIC_META_BYTES} bytes")]
    TooLarge,
    #[error(transparent)]
    File(#[from] FileError),
}

/// Changes to the configured `meta`, made through the API. `None` hides a key.
pub(crate) type MetaChanges = BTreeMap<String, Option<String>>;

pub(crate) struct DynamicMeta(Mutex<MetaChanges>);

impl DynamicMeta {
    /// Reads the stored changes, and applies them to `fingerprint`.
    pub(crate) fn load(config: &Config, fingerprint: &mut Fingerprint) -> Result<Self, FileError> {
        let changes = files::load(&config.state_dir.join(META_FILE))?.unwrap_or_default();
        fingerprint.meta = merged_meta(config, &changes).into();
        Ok(Self(Mutex::new(changes)))
    }

    pub(crate) fn changes(&self) -> MetaChanges {
        lock(&self.0).clone()
    }

    /// Stores the changes, and has the node register again.
    pub(crate) fn apply(
        &self,
        changes: MetaChanges,
        config: &Config,
        fingerprint: &watch::Sender<Arc<Fingerprint>>,
    ) -> Result<(), MetaError> {
        let mut current = lock(&self.0);
        let mut changed = current.clone();
        changed.extend(changes);
        changed.retain(|key, value| value.is_some() || config.meta.contains_key(key));
        let sizes = changed
            .iter()
            .map(|(key, value)| key.len() + value.as_ref().map_or(0, String::len));
        if sizes.sum::<usize>() > MAX_DYNAMIC_META_BYTES {
            return Err(MetaError::TooLarge);
        }
        files::save(
            &config.state_dir.join(META_FILE),
            &changed,
            Durability::PowerLoss,
        )?;
        let meta = merged_meta(config, &changed);
        fingerprint.send_modify(|fingerprint| Arc::make_mut(fingerprint).meta = meta.into());
        *current = changed;
        Ok(())
    }
}

fn merged_meta(config: &Config, dynamic: &MetaChanges) -> BTreeMap<String, String> {
    let mut meta = config.meta.clone();
    for (key, value) in dynamic {
        match value {
            Some(value) => meta.insert(key.clone(), value.clone()),
            None => meta.remove(key),
        };
    }
    meta
}
