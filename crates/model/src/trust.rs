//! Whom the cluster's agents trust: its authorities, the agents that are shut out, and the tokens that let nodes in.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::node::SecretHash;
use crate::time::{Span, Timestamp};
use crate::variable::Sealed;

pub const DEFAULT_LIFETIME: Span = Span::hours(365 * 24);
pub const MAX_JOIN_TOKENS: usize = 10_000;
pub const MAX_REVOKED: usize = 10_000;
pub const MAX_RETIRED: usize = 1000;

pub fn check_lifetime(lifetime: Span) -> Result<(), &'static str> {
    match (Span::minutes(1)..=Span::hours(3650 * 24)).contains(&lifetime) {
        true => Ok(()),
        false => Err("certificates may last from one minute to 3,650 days"),
    }
}

/// An authority whose key the servers hold.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signer {
    /// The SHA-256 of its certificate, in hex.
    pub id: String,
    /// In PEM form.
    pub certificate: String,
    pub key: Sealed,
}

/// During a rotation agents trust a second authority.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Rotation {
    /// It signs once every agent trusts it.
    Next(Signer),
    /// It has signed until lately, and is retired once no agent needs it.
    Previous { id: String, certificate: String },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JoinToken {
    pub secret_hash: SecretHash,
    /// By the wall clock, like the times in certificates.
    pub expiry: Timestamp,
    pub uses_left: u32,
    pub pool: String,
    /// The only node that it admits. That one may take the place of a live node of its name.
    pub node: Option<String>,
}

/// By an agent's name in lower case: its certificates that were issued up to this time are void.
pub type Revoked = BTreeMap<String, Timestamp>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Trust {
    /// `None` until the servers have been given an authority.
    pub signer: Option<Signer>,
    pub rotation: Option<Rotation>,
    /// The certificates of the authorities that are trusted no more, by id.
    pub retired: BTreeMap<String, String>,
    /// Of the certificates that the servers issue.
    pub lifetime: Option<Span>,
    pub revoked: Revoked,
    /// By id.
    pub join_tokens: BTreeMap<String, JoinToken>,
}

impl Trust {
    pub fn lifetime(&self) -> Span {
        self.lifetime.unwrap_or(DEFAULT_LIFETIME)
    }

    /// The id and the certificate of each authority that agents are to trust, the signing one first.
    pub fn authorities(&self) -> impl Iterator<Item = (&String, &String)> {
        let second = self.rotation.iter().map(|rotation| match rotation {
            Rotation::Next(Signer {
                id, certificate, ..
            })
            | Rotation::Previous { id, certificate } => (id, certificate),
        });
        (self
            .signer
            .iter()
            .map(|signer| (&signer.id, &signer.certificate)))
        .chain(second)
    }
}
