//! Sealing variables and private keys with AES-256-GCM, so that no log, snapshot or backup holds their text.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use muster_api::view;
use muster_model::id::KeyId;
use muster_model::job::TextMap;
use muster_model::signing_key::SigningKey;
use muster_model::text::without_bom;
use muster_model::trust::Signer;
use muster_model::variable::{Key, Sealed, Variable};
use muster_model::volume::{Confidential, CsiVolume};
use muster_state::State;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::digest::{SHA256, digest};

const MAX_FILE_BYTES: u64 = 64 << 10;

#[derive(Debug, thiserror::Error)]
pub enum KeyFileError {
    #[error("cannot read {}: {source}", path.display())]
    Unreadable { path: PathBuf, source: io::Error },
    #[error("key {number} of {} is not 32 bytes in base64", path.display())]
    BadKey { path: PathBuf, number: usize },
    #[error("{} holds no key", .0.display())]
    Empty(PathBuf),
}

/// Some variables were sealed with keys that this server lacks. The fields describe the first.
#[derive(Debug, thiserror::Error)]
#[error(
    "this server's variables_key_file lacks the key for {count} of the variables, such as key {key} for {path:?} in namespace {namespace:?}"
)]
pub(crate) struct MissingKeys {
    count: usize,
    key: String,
    path: String,
    namespace: String,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}. No variable is written until that key is added, or those are purged")]
pub(crate) struct CannotSeal(#[from] MissingKeys);

#[derive(Debug, thiserror::Error)]
pub(crate) enum OpenError {
    #[error(
        "variable {path:?} was sealed with key {key}, which this server's variables_key_file lacks"
    )]
    MissingKey { path: String, key: String },
    #[error("variable {0:?} is corrupt")]
    Corrupt(String),
}

/// The keys that the operator gave. The first seals, and the others only open what they sealed.
#[derive(Clone, Debug, Default)]
pub struct Keyring(Vec<Key>);

impl Keyring {
    /// The file has a key on each line: 32 bytes in base64.
    pub fn read(path: &Path) -> Result<Self, KeyFileError> {
        let mut text = String::new();
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES).read_to_string(&mut text))
            .map_err(|source| KeyFileError::Unreadable {
                path: path.into(),
                source,
            })?;
        let parse = |(position, word): (usize, &str)| {
            let bytes = STANDARD.decode(word).ok().and_then(|it| it.try_into().ok());
            let problem = || KeyFileError::BadKey {
                path: path.into(),
                number: position + 1,
            };
            bytes.map(Key).ok_or_else(problem)
        };
        let text = without_bom(&text);
        let words = text.split_whitespace();
        let keys: Vec<_> = words.enumerate().map(parse).collect::<Result<_, _>>()?;
        if keys.is_empty() {
            return Err(KeyFileError::Empty(path.into()));
        }
        Ok(Self(keys))
    }

    fn keys(&self, state: &State) -> impl Iterator<Item = Key> {
        self.0.iter().copied().chain(state.variables_key())
    }

    /// Of the keys in the file. They tell nothing of the keys, and may be logged.
    pub(crate) fn fingerprints(&self) -> Vec<String> {
        self.0.iter().copied().map(fingerprint).collect()
    }

    /// Fails if the state has variables that these keys do not open.
    pub(crate) fn check_opens(&self, state: &State) -> Result<(), MissingKeys> {
        let held: Vec<_> = self.keys(state).map(fingerprint).collect();
        let mut closed =
            (state.variables(..)).filter(|variable| !held.contains(&variable.items.key));
        let Some(first) = closed.next() else {
            return Ok(());
        };
        Err(MissingKeys {
            count: 1 + closed.count(),
            key: first.items.key.clone(),
            path: first.path.to_string(),
            namespace: first.namespace.to_string(),
        })
    }

    /// Fails if sealing would bring a new key into use beside one that this server lacks. Its
    /// file is then most likely the wrong one, and no file would open all the variables.
    pub(crate) fn check_sealing(&self, state: &State) -> Result<(), CannotSeal> {
        let sealing = self.keys(state).next().map(fingerprint);
        if (state.variables(..)).any(|variable| Some(&variable.items.key) == sealing.as_ref()) {
            return Ok(());
        }
        Ok(self.check_opens(state)?)
    }

    /// A copy of the state that does not hold the cluster's own key, if there is a key file.
    /// Variables from before the servers had the file would otherwise be readable in every backup.
    pub(crate) fn without_cluster_key(&self, state: &State) -> State {
        let mut copy = state.clone();
        if let Some(own) = state.variables_key().map(fingerprint)
            && !self.0.is_empty()
        {
            copy.reseal_signing_keys(|signing| {
                self.seal_signing_key(state, signing.id, self.open_signing_key(state, signing)?)
            });
            copy.reseal_volumes(|volume| {
                volume
                    .confidential
                    .as_ref()
                    .filter(|sealed| sealed.key == own)?;
                self.seal_volume(state, volume, &self.open_volume(state, volume)?)
            });
            copy.replace_variables_key(|variable| {
                if variable.items.key != own {
                    return None;
                }
                self.seal(state, &self.open(state, variable).ok()?)
            });
        }
        copy
    }

    /// `None` while there is no key at all.
    pub(crate) fn seal(&self, state: &State, variable: &view::Variable) -> Option<Sealed> {
        let bytes = serde_json::to_vec(&variable.items).ok()?;
        self.seal_bytes(state, place(&variable.namespace, &variable.path), bytes)
    }

    /// `None` while there is no key at all.
    pub(crate) fn seal_signing_key(
        &self,
        state: &State,
        id: KeyId,
        private: Vec<u8>,
    ) -> Option<Sealed> {
        self.seal_bytes(state, place_of_key(id), private)
    }

    /// `None` while there is no key at all.
    pub(crate) fn seal_authority(&self, state: &State, id: &str, key: &str) -> Option<Sealed> {
        self.seal_bytes(state, place("", id), key.into())
    }

    /// `None` if this server lacks the key that sealed it.
    pub(crate) fn open_authority(&self, state: &State, signer: &Signer) -> Option<String> {
        let key = self
            .keys(state)
            .find(|key| fingerprint(*key) == signer.key.key)?;
        String::from_utf8(open_bytes(key, place("", &signer.id), &signer.key)?).ok()
    }

    /// `None` while there is no key at all.
    pub(crate) fn seal_volume(
        &self,
        state: &State,
        volume: &CsiVolume,
        confidential: &Confidential,
    ) -> Option<Sealed> {
        self.seal_bytes(
            state,
            place_of_volume(volume),
            serde_json::to_vec(confidential).ok()?,
        )
    }

    /// `None` if this server lacks the key that sealed it.
    pub(crate) fn open_volume(&self, state: &State, volume: &CsiVolume) -> Option<Confidential> {
        let Some(sealed) = &volume.confidential else {
            return Some(Confidential::default());
        };
        let key = self
            .keys(state)
            .find(|key| fingerprint(*key) == sealed.key)?;
        serde_json::from_slice(&open_bytes(key, place_of_volume(volume), sealed)?).ok()
    }

    fn seal_bytes(&self, state: &State, place: Aad<String>, mut bytes: Vec<u8>) -> Option<Sealed> {
        let key = self.keys(state).next()?;
        let nonce: [u8; NONCE_LEN] = rand::random();
        cipher(key)?
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), place, &mut bytes)
            .ok()?;
        Some(Sealed {
            key: fingerprint(key),
            text: STANDARD.encode([&nonce, &bytes[..]].concat()),
        })
    }

    /// `None` if this server lacks the key that sealed it.
    pub(crate) fn open_signing_key(&self, state: &State, signing: &SigningKey) -> Option<Vec<u8>> {
        let key = self
            .keys(state)
            .find(|key| fingerprint(*key) == signing.private.key)?;
        open_bytes(key, place_of_key(signing.id), &signing.private)
    }

    pub(crate) fn open(
        &self,
        state: &State,
        variable: &Variable,
    ) -> Result<view::Variable, OpenError> {
        let (path, wanted) = (&variable.path, &variable.items.key);
        let key = self.keys(state).find(|key| fingerprint(*key) == *wanted);
        let key = key.ok_or_else(|| OpenError::MissingKey {
            path: path.to_string(),
            key: wanted.clone(),
        })?;
        Ok(view::Variable {
            items: items(key, variable).ok_or_else(|| OpenError::Corrupt(path.to_string()))?,
            ..variable.into()
        })
    }
}

/// The fingerprints of the keys that have sealed variables, but for the cluster's own.
pub(crate) fn file_keys_in_use(state: &State) -> BTreeSet<String> {
    let own = state.variables_key().map(fingerprint);
    let mut keys = BTreeSet::new();
    for key in state.variables(..).map(|variable| &variable.items.key) {
        if Some(key) != own.as_ref() && !keys.contains(key) {
            keys.insert(key.clone());
        }
    }
    keys
}

fn items(key: Key, variable: &Variable) -> Option<TextMap> {
    let place = place(&variable.namespace, &variable.path);
    serde_json::from_slice(&open_bytes(key, place, &variable.items)?).ok()
}

fn open_bytes(key: Key, place: Aad<String>, sealed: &Sealed) -> Option<Vec<u8>> {
    let mut bytes = STANDARD.decode(&sealed.text).ok()?;
    let (nonce, sealed) = bytes.split_first_chunk_mut()?;
    let opened = cipher(key)?.open_in_place(Nonce::assume_unique_for_key(*nonce), place, sealed);
    Some(opened.ok()?.to_vec())
}

fn cipher(key: Key) -> Option<LessSafeKey> {
    UnboundKey::new(&AES_256_GCM, &key.0)
        .ok()
        .map(LessSafeKey::new)
}

/// Ties a ciphertext to its variable, so that it cannot be passed off as another's.
fn place(namespace: &str, path: &str) -> Aad<String> {
    Aad::from(format!("{namespace}\0{path}"))
}

/// No variable has an empty namespace.
fn place_of_key(id: KeyId) -> Aad<String> {
    place("", &id.to_string())
}

fn place_of_volume(volume: &CsiVolume) -> Aad<String> {
    place("", &format!("{}\0{}", volume.namespace, volume.id))
}

fn fingerprint(key: Key) -> String {
    let hash = digest(&SHA256, &key.0);
    hash.as_ref()[..8]
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}
