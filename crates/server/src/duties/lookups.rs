//! Keeps the templates on one node supplied with the variables and services that they read.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_api::link::{Answer, Asker, MAX_QUERIES, Query};
use muster_model::acl::VariableAction;
use muster_model::allocation::Allocation;
use muster_model::id::NodeId;
use muster_state::State;
use tokio::time::{Instant, sleep_until};

use crate::access::{Caller, Rule};
use crate::store::{Store, Topic, Watch};
use crate::{Config, registry};

/// After each look it rests this many times as long. Otherwise the rollout of a large service that
/// many nodes watch would leave the server time for nothing else.
const REST_FACTOR: u32 = 1000;
const LONGEST_REST: Duration = Duration::from_secs(5);

pub(super) struct Lookups {
    node: NodeId,
    /// Each query, with the answer that was last sent.
    askers: BTreeMap<Asker, BTreeMap<Query, Option<Answer>>>,
    watch: Watch,
    rests_until: Instant,
}

impl Lookups {
    pub(super) fn new(node: NodeId, store: &Store) -> Self {
        Self {
            node,
            askers: BTreeMap::new(),
            watch: store.watch([]),
            rests_until: Instant::now(),
        }
    }

    /// Ends when there may be news. Safe to cancel.
    pub(super) async fn changed(&self) {
        if self.rests_until > Instant::now() {
            sleep_until(self.rests_until).await;
        }
        self.watch.changed().await;
    }

    /// Replaces what these tasks ask. All of it is then answered anew.
    pub(super) fn subscribe(&mut self, state: &State, changes: Vec<(Asker, Vec<Query>)>) {
        for (asker, queries) in changes {
            let queries = queries.into_iter().take(MAX_QUERIES);
            self.askers
                .insert(asker, queries.map(|query| (query, None)).collect());
        }
        let node = self.node;
        self.askers
            .retain(|asker, queries| !queries.is_empty() && home(state, node, asker).is_some());
        let queries = self.askers.values().flat_map(BTreeMap::keys);
        self.watch.replace(queries.flat_map(|query| match query {
            Query::Variable { .. } | Query::Variables { .. } => {
                vec![Topic::Variables, Topic::Access]
            }
            Query::Service(name) => vec![Topic::Service(name.clone())],
            Query::Services => vec![Topic::Services],
        }));
    }

    /// The answers that differ from those that were last sent.
    pub(super) fn news(
        &mut self,
        state: &State,
        config: &Config,
    ) -> Vec<(Asker, Vec<(Query, Answer)>)> {
        let (began, mut news) = (Instant::now(), Vec::new());
        for (asker, queries) in &mut self.askers {
            let Some(allocation) = home(state, self.node, asker) else {
                continue;
            };
            let changed = queries.iter_mut().filter_map(|(query, sent)| {
                let answer = answer(state, config, allocation, &asker.task, query);
                (sent.as_ref() != Some(&answer))
                    .then(|| (query.clone(), sent.insert(answer).clone()))
            });
            let changed: Vec<_> = changed.collect();
            news.extend((!changed.is_empty()).then(|| (asker.clone(), changed)));
        }
        self.rests_until = Instant::now() + (began.elapsed() * REST_FACTOR).min(LONGEST_REST);
        news
    }
}

/// A node may ask only on behalf of its own tasks.
fn home<'a>(state: &'a State, node: NodeId, asker: &Asker) -> Option<&'a Allocation> {
    let allocation = state.allocations().get(asker.allocation)?;
    let is_own = allocation.node() == node && allocation.group().task(&asker.task).is_some();
    is_own.then_some(allocation)
}

fn answer(
    state: &State,
    config: &Config,
    allocation: &Allocation,
    task: &str,
    query: &Query,
) -> Answer {
    let own = allocation.key().namespace();
    let caller = match config.acl.enabled {
        true => Caller::of_task(state, allocation, task),
        false => Caller::UNCHECKED,
    };
    let check = |namespace, path, action| {
        caller.check(state, own, Rule::VariableIn(namespace, path, action))
    };
    match query {
        Query::Variable { namespace, path } => {
            if let Err(denial) = check(namespace, path, VariableAction::Read) {
                return Answer::Refused(denial.to_string());
            }
            let found = state.variable(namespace, path).into_iter();
            let opened: Result<_, _> = found.map(|it| config.keyring.open(state, it)).collect();
            opened.map_or_else(Answer::Refused, Answer::Variables)
        }
        Query::Variables { namespace, prefix } => {
            let found = state.variables_with_prefix(namespace, prefix);
            let shown = found.filter(|it| check(namespace, &it.path, VariableAction::List).is_ok());
            Answer::Variables(shown.map(|it| (&**it).into()).collect())
        }
        Query::Service(name) => Answer::Service(registry::instances(state, own, name)),
        Query::Services => Answer::Services(registry::names(state, own)),
    }
}
