//! The scheduler's entitlement function, for a tree and a demand that are given as JSON.

use std::collections::{BTreeMap, BTreeSet};

use muster_scheduler::entitlement::{Terms, entitle};
use serde::Deserialize;

const MAX_DEPTH: usize = 64;

type Quantities = BTreeMap<String, u64>;

/// Other keys, such as a case's name and what it expects, are passed over.
#[derive(Deserialize)]
struct Case {
    capacity: Quantities,
    queues: BTreeMap<String, Queue>,
    #[serde(default)]
    demand: BTreeMap<String, Quantities>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Queue {
    guaranteed: Quantities,
    max: Quantities,
    share: Quantities,
    r#static: BTreeSet<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum CaseError {
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error("{0:?} is not a path such as root.a.b, of at most {MAX_DEPTH} levels")]
    InvalidPath(String),
    #[error("{path} has a share of 0 for {resource}; shares are positive")]
    ZeroShare { path: String, resource: String },
    #[error("demand names {0:?}, which is not a leaf")]
    NotLeaf(String),
}

/// Each leaf's entitlement to each resource of the capacity.
pub fn solve(json: &str) -> Result<BTreeMap<String, Quantities>, CaseError> {
    let Case {
        capacity,
        mut queues,
        demand,
    } = serde_json::from_str(json)?;
    for (path, queue) in &queues {
        let mut names = path.split('.');
        if names.next() != Some("root")
            || names.clone().any(str::is_empty)
            || names.count() > MAX_DEPTH
        {
            return Err(CaseError::InvalidPath(path.clone()));
        }
        if let Some((resource, _)) = queue.share.iter().find(|(_, share)| **share == 0) {
            return Err(CaseError::ZeroShare {
                path: path.clone(),
                resource: resource.clone(),
            });
        }
    }
    let ancestors = queues
        .keys()
        .flat_map(|path| path.match_indices('.').map(|(at, _)| path[..at].to_owned()));
    for path in ancestors
        .chain(["root".to_owned()])
        .collect::<BTreeSet<_>>()
    {
        queues.entry(path).or_default();
    }
    let paths: Vec<&str> = queues.keys().map(String::as_str).collect();
    let mut children = vec![Vec::new(); paths.len()];
    for (id, path) in paths.iter().enumerate() {
        if let Some(Ok(parent)) = path
            .rsplit_once('.')
            .map(|(parent, _)| paths.binary_search(&parent))
        {
            children[parent].push(id);
        }
    }
    let is_leaf = |path: &str| {
        paths
            .binary_search(&path)
            .is_ok_and(|id| children[id].is_empty())
    };
    if let Some(path) = demand.keys().find(|path| !is_leaf(path)) {
        return Err(CaseError::NotLeaf(path.clone()));
    }
    let leaves = paths.iter().skip(1).filter(|path| is_leaf(path));
    let mut result: BTreeMap<_, _> = leaves
        .map(|leaf| ((*leaf).to_owned(), Quantities::new()))
        .collect();
    for (resource, amount) in &capacity {
        let terms = queues
            .iter()
            .zip(&children)
            .map(|((path, queue), children)| Terms {
                children: Some(&children[..]).filter(|children| !children.is_empty()),
                guaranteed: queue.guaranteed.get(resource).copied(),
                max: queue.max.get(resource).copied(),
                share: queue.share.get(resource).copied().unwrap_or(1),
                is_static: queue.r#static.contains(resource),
                demand: demand
                    .get(path)
                    .and_then(|amounts| amounts.get(resource))
                    .map_or(0, |amount| *amount),
            });
        for (path, portion) in paths
            .iter()
            .zip(entitle(&terms.collect::<Vec<_>>(), &[(0, *amount)]))
        {
            if let Some(leaf) = result.get_mut(*path) {
                leaf.insert(resource.clone(), portion.entitlement);
            }
        }
    }
    Ok(result)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    #[test]
    fn every_case_matches_exactly() {
        let file: Value = serde_json::from_str(include_str!("../cases/entitlement.json")).unwrap();
        let cases = file["cases"].as_array().unwrap();
        assert_eq!(cases.len(), 19);
        for case in cases {
            assert_eq!(
                json!(super::solve(&case.to_string()).unwrap()),
                case["expected"],
                "{}",
                case["name"]
            );
        }
    }

    #[test]
    fn a_bad_case_is_refused_with_the_cause() {
        for (queues, demand, expected) in [
            (json!({"a": {}}), json!({}), "not a path"),
            (
                json!({"root.a": {"share": {"cpu": 0}}}),
                json!({}),
                "shares are positive",
            ),
            (
                json!({"root.a": {"maximum": {}}}),
                json!({}),
                "unknown field `maximum`",
            ),
            (json!({"root.a.b": {}}), json!({"root.a": {}}), "not a leaf"),
        ] {
            let case = json!({"capacity": {"cpu": 1}, "queues": queues, "demand": demand});
            assert!(
                super::solve(&case.to_string())
                    .unwrap_err()
                    .to_string()
                    .contains(expected),
                "{case}"
            );
        }
    }
}
