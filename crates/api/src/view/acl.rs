//! ACL policies, roles and tokens.

use muster_model::Index;
use muster_model::acl::Workload;
use muster_model::time::Span;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::Date;
use super::shape::{or_null, shapes};

pub const MANAGEMENT_TOKEN: &str = "management";
pub const CLIENT_TOKEN: &str = "client";

shapes! {
    pub struct AclPolicy {
        name: String,
        description: String,
        /// Lists leave it out.
        #[serde(skip_serializing_if = "Option::is_none")]
        rules: Option<String>,
        workload as "JobACL": Option<Workload>,
        create_index: Index,
        modify_index: Index,
    }

    pub struct AclRole {
        id as "ID": String,
        name: String,
        description: String,
        policies: Vec<AclLink>,
        create_index: Index,
        modify_index: Index,
    }

    /// Names a policy, or a role by either key.
    pub struct AclLink {
        #[serde(skip_serializing_if = "String::is_empty")]
        id as "ID": String,
        name: String,
    }

    pub struct AclToken {
        accessor_id as "AccessorID": String,
        /// Empty unless the token is new, or is the one that the request brought.
        secret_id as "SecretID": String,
        name: String,
        kind as "Type": String,
        #[serde(serialize_with = "or_null")]
        policies: Vec<String>,
        #[serde(serialize_with = "or_null")]
        roles: Vec<AclLink>,
        global: bool,
        create_time: Date,
        expiration_time: Date,
        expiration_ttl as "ExpirationTTL": Lifetime,
        create_index: Index,
        modify_index: Index,
    }

    pub struct BootstrapRequest {
        /// Empty to have one made up.
        bootstrap_secret: String,
    }
}

/// Written as text such as `1h0m0s`, which is empty for none; read from nanoseconds too.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Lifetime(pub Option<Span>);

impl Serialize for Lifetime {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&super::shape::text_of(self.0))
    }
}

impl<'de> Deserialize<'de> for Lifetime {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let span = match serde_json::Value::deserialize(deserializer)? {
            serde_json::Value::String(text) if text.is_empty() => Span::ZERO,
            serde_json::Value::String(text) => text.parse().map_err(de::Error::custom)?,
            other => Span::deserialize(other).map_err(de::Error::custom)?,
        };
        Ok(Self((span != Span::ZERO).then_some(span)))
    }
}
