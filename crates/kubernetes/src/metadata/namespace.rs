//! What a namespace's annotations say about the queue that a rule creates for it.

use std::collections::BTreeMap;

use muster_model::external::LeafTerms;
use muster_model::queue::Quota;
use serde_json::Value;

use super::error::{BadAmount, QuotaError};
use super::{ignored, json};
use crate::objects::Meta;
use crate::quantity;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Terms {
    pub(crate) leaf: LeafTerms,
    pub(crate) parent_queue: Option<String>,
    /// What was malformed, and has been left out.
    pub(crate) complaints: Vec<String>,
}

impl Terms {
    pub(crate) fn of(meta: &Meta) -> Self {
        let mut complaints = Vec::new();
        let mut read = |key: &str, parse: &dyn Fn(&str) -> Result<Quota, QuotaError>| {
            let key = format!("yunikorn.apache.org/namespace.{key}");
            let place = format!("{key} of namespace {}", meta.name);
            let parsed = parse(meta.annotation(&key)?.trim());
            parsed
                .map_err(|why| complaints.push(ignored(&place, why)))
                .ok()
        };
        let guaranteed = read("guaranteed", &quota).unwrap_or_default();
        let max = read("quota", &quota).unwrap_or_else(|| {
            let legacy = |name| read(&format!("max.{name}"), &|text| single(name, text));
            ["cpu", "memory"]
                .into_iter()
                .filter_map(legacy)
                .flatten()
                .collect()
        });
        const MAX_APPS: &str = "yunikorn.apache.org/namespace.maxApps";
        let max_applications = meta.annotation(MAX_APPS).and_then(|text| {
            let place = format!("{MAX_APPS} of namespace {}", meta.name);
            let complain = |_| complaints.push(ignored(&place, "it must be a whole number"));
            text.trim().parse().map_err(complain).ok()
        });
        let parent_queue = meta.annotation("yunikorn.apache.org/parentqueue");
        Self {
            leaf: LeafTerms {
                max,
                guaranteed,
                max_applications: max_applications.filter(|it| *it > 0),
            },
            parent_queue: parent_queue.map(|it| it.trim().to_owned()),
            complaints,
        }
    }
}

fn quota(text: &str) -> Result<Quota, QuotaError> {
    let entries: BTreeMap<String, Value> = json(text)?;
    let mut quota = Quota::new();
    for (name, value) in entries {
        let text = value
            .as_str()
            .map_or_else(|| value.to_string(), str::to_owned);
        quota.append(&mut single(&name, &text)?);
    }
    Ok(quota)
}

fn single(name: &str, text: &str) -> Result<Quota, QuotaError> {
    match quantity::amount(name, text) {
        (resource, Ok(amount)) => Ok([(resource, amount)].into()),
        (_, Err(source)) => Err(BadAmount {
            name: name.into(),
            text: text.into(),
            source,
        }
        .into()),
    }
}

#[cfg(test)]
mod tests {
    use muster_model::resources::Resource;

    use super::*;

    fn read(pairs: &[(&str, &str)]) -> Terms {
        let key = |key| format!("yunikorn.apache.org/namespace.{key}");
        let annotations = pairs.iter().map(|it| (key(it.0), it.1.to_owned()));
        Terms::of(&Meta {
            annotations: annotations.collect(),
            ..Meta::default()
        })
    }

    #[test]
    fn a_quota_replaces_the_legacy_keys_unless_it_is_malformed() {
        let terms = read(&[("quota", r#"{"cpu": "2"}"#), ("max.memory", "1k")]);
        assert_eq!(terms.leaf.max, [(Resource::VCORE, 2000)].into());
        let terms = read(&[
            ("quota", r#"{"cpu": "x"}"#),
            ("max.memory", "1k"),
            ("maxApps", "-"),
        ]);
        assert_eq!(terms.leaf.max, [(Resource::MEMORY, 1000)].into());
        assert_eq!(terms.complaints.len(), 2);
    }
}
