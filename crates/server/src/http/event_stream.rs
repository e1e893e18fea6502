//! `/v1/event/stream`: one line of JSON for each entry of the log that the subscriber cares about.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::response::Response;
use futures::{StreamExt, future, stream};
use muster_api::view;
use muster_model::Index;
use muster_model::acl::{Capability, Level, PoolAction};
use muster_model::allocation::Allocation;
use muster_model::id::{DeploymentId, JobKey};
use muster_model::service::Instance;
use muster_state::{Change, State};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use super::call::{Call, Style, json_response};
use super::gate::Pass;
use super::{Api, Error, Result, allocations, evaluations};
use crate::access::{Caller, Rule};
use crate::events::EventBatch;

/// An empty object is sent after this much silence, so that both sides notice a dead connection.
const HEARTBEAT: Duration = Duration::from_secs(10);
const HEARTBEAT_LINE: &[u8] = b"{}\n";
const ANY: &str = "*";

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Event<'a> {
    topic: &'static str,
    #[serde(rename = "Type")]
    kind: &'static str,
    key: String,
    /// Empty for what belongs to the whole cluster.
    namespace: &'a str,
    /// The job and the deployment, by which a subscriber may ask for it too.
    filter_keys: Option<Vec<String>>,
    index: Index,
    payload: Value,
}

impl<'a> Event<'a> {
    /// All but the payload, which is costly and often not wanted.
    fn about(batch: &EventBatch, change: &'a Change) -> Option<Self> {
        let event = |topic, key| Self {
            topic,
            kind: batch.event_type,
            key,
            namespace: "",
            filter_keys: None,
            index: batch.index,
            payload: Value::Null,
        };
        let of_job = |topic, key, job: &'a JobKey, deployment: Option<DeploymentId>| {
            let keys =
                std::iter::once(job.id().to_owned()).chain(deployment.map(|id| id.to_string()));
            Self {
                namespace: job.namespace(),
                filter_keys: Some(keys.collect()),
                ..event(topic, key)
            }
        };
        Some(match change {
            Change::Job(delta) => {
                let key = &delta.latest().key;
                Self {
                    namespace: key.namespace(),
                    ..event("Job", key.id().to_owned())
                }
            }
            Change::Allocation(delta) => {
                let it = delta.latest();
                of_job(
                    "Allocation",
                    it.id().to_string(),
                    it.key(),
                    it.template.deployment,
                )
            }
            Change::Evaluation(delta) => {
                let it = delta.latest();
                // In Nomad an evaluation's result is an entry of its own, with its own name.
                let kind = if delta.before().is_some() {
                    "EvaluationUpdated"
                } else {
                    batch.event_type
                };
                Self {
                    kind,
                    ..of_job("Evaluation", it.id.to_string(), &it.job, it.deployment)
                }
            }
            Change::Deployment(delta) => {
                let it = delta.latest();
                of_job("Deployment", it.id.to_string(), &it.job, None)
            }
            Change::Node(delta) => {
                let kind = if delta.after().is_none() {
                    "NodeDeregistration"
                } else {
                    batch.event_type
                };
                Self {
                    kind,
                    ..event("Node", delta.latest().id().to_string())
                }
            }
            Change::Variable(_) | Change::Volumes => return None,
            Change::Pool(delta) => event("NodePool", delta.latest().name.clone()),
            Change::Access
            | Change::Trust
            | Change::Namespace(_)
            | Change::SchedulerConfig
            | Change::Queues
            | Change::Restrictions
            | Change::Collected(..)
            | Change::Runs(_)
            | Change::Slack(_) => return None,
        })
    }

    /// The instances of services that a change to an allocation adds, alters or withdraws.
    fn about_services(
        batch: &EventBatch,
        change: &'a Change,
    ) -> Vec<(Self, &'a Instance, &'a Allocation)> {
        let Change::Allocation(delta) = change else {
            return Vec::new();
        };
        let [old, new] =
            [delta.before(), delta.after()].map(|it| it.map_or(&[][..], |it| it.services()));
        if old == new {
            return Vec::new();
        }
        let mut withdrawn: BTreeMap<_, _> = old.iter().map(|it| (&it.id, it)).collect();
        let registered: Vec<_> = new
            .iter()
            .filter(|it| withdrawn.remove(&it.id) != Some(*it))
            .collect();
        let allocation = &**delta.latest();
        let event = |kind, instance: &'a Instance| {
            let event = Self {
                topic: "Service",
                kind,
                key: instance.id.clone(),
                namespace: allocation.key().namespace(),
                filter_keys: Some(vec![allocation.key().id().into(), instance.name.clone()]),
                index: batch.index,
                payload: Value::Null,
            };
            (event, instance, allocation)
        };
        (withdrawn
            .into_values()
            .map(|it| event("ServiceDeregistration", it)))
        .chain(
            registered
                .into_iter()
                .map(|it| event("ServiceRegistration", it)),
        )
        .collect()
    }

    fn reader(&self) -> Rule<'_> {
        match (self.topic, self.namespace) {
            ("Node", _) => Rule::Node(Level::Read),
            ("NodePool", _) => Rule::Pool(&self.key, PoolAction::Read),
            (_, "") => Rule::Management,
            (_, namespace) => Rule::In(namespace, Capability::ReadJob),
        }
    }
}

fn payload(state: &State, change: &Change) -> Value {
    match change {
        Change::Job(delta) => {
            let mut job = delta.latest().view(delta.latest().current());
            job.conceal();
            match delta.after() {
                Some(_) => json!({"Job": job}),
                None => json!({"Job": job, "Deleted": true}),
            }
        }
        Change::Allocation(delta) => {
            json!({"Allocation": view::Allocation { job: None, ..allocations::whole(state, delta.latest()) }})
        }
        Change::Evaluation(delta) => {
            json!({"Evaluation": evaluations::shown(state, delta.latest())})
        }
        Change::Deployment(delta) => {
            json!({"Deployment": view::Deployment::from(&**delta.latest())})
        }
        Change::Node(delta) => json!({"Node": view::Node::from(&**delta.latest())}),
        Change::Variable(_) | Change::Volumes => Value::Null,
        Change::Pool(delta) => json!({"NodePool": delta.latest()}),
        Change::Access
        | Change::Trust
        | Change::Namespace(_)
        | Change::SchedulerConfig
        | Change::Queues
        | Change::Restrictions
        | Change::Collected(..)
        | Change::Runs(_)
        | Change::Slack(_) => Value::Null,
    }
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct EventFrame<'a> {
    index: Index,
    events: Vec<Event<'a>>,
}

struct Subscription {
    api: Arc<Api>,
    pass: Pass,
    /// `None` for all.
    namespace: Option<String>,
    /// Pairs of a topic and a key; none stands for everything.
    topics: Vec<(String, String)>,
    batches: mpsc::Receiver<Arc<EventBatch>>,
}

impl Subscription {
    fn wants(&self, event: &Event) -> bool {
        let keys = || std::iter::once(&event.key).chain(event.filter_keys.iter().flatten());
        let asked = |(topic, key): &(String, String)| {
            [ANY, event.topic].contains(&topic.as_str())
                && (key == ANY || keys().any(|it| it == key))
        };
        let in_scope = self
            .namespace
            .as_ref()
            .is_none_or(|only| ["", only].contains(&event.namespace));
        in_scope && (self.topics.is_empty() || self.topics.iter().any(asked))
    }

    fn line(&mut self, batch: &EventBatch) -> Option<Vec<u8>> {
        let state = self.api.store.state();
        let caller = self.pass.renew(&self.api.config, &state).clone();
        let events = batch.changes.iter().filter_map(|change| {
            let event = Event::about(batch, change)
                .filter(|event| self.wants(event) && caller.may(&state, ANY, event.reader()))?;
            Some(Event {
                payload: payload(&state, change),
                ..event
            })
        });
        let services = (batch.changes.iter())
            .flat_map(|change| Event::about_services(batch, change))
            .filter(|(event, ..)| self.wants(event) && caller.may_list(event.namespace, None))
            .map(|(event, instance, allocation)| {
                let node = state.node(allocation.node()).map(|node| &*node.fingerprint);
                Event {
                    payload: json!({"Service": view::ServiceRegistration::new(instance, allocation, node)}),
                    ..event
                }
            });
        let line = EventFrame {
            index: batch.index,
            events: events.chain(services).collect(),
        };
        (!line.events.is_empty()).then(|| {
            let mut text = Vec::new();
            Style::Compact.write(&mut text, &line);
            text.push(b'\n');
            text
        })
    }

    async fn next_line(&mut self) -> io::Result<Vec<u8>> {
        let heartbeat = Instant::now() + HEARTBEAT;
        while let Ok(batch) = timeout_at(heartbeat, self.batches.recv()).await {
            let batch = batch.ok_or_else(|| io::Error::other("the subscriber fell behind"))?;
            if let Some(line) = self.line(&batch) {
                return Ok(line);
            }
        }
        Ok(HEARTBEAT_LINE.into())
    }
}

fn parse_topic(text: &str) -> Result<(String, String)> {
    match text.split_once(':').unwrap_or((text, ANY)) {
        (_, key) if key.contains(':') => Err(Error::bad_request(format!(
            "Invalid topic query: {text:?} is neither TOPIC nor TOPIC:KEY"
        ))),
        (topic, key) => Ok((topic.to_owned(), key.to_owned())),
    }
}

/// What it takes to subscribe to a topic. Each event is shown only to its own readers, too.
fn subscriber(call: &Call, topic: &str) -> Rule<'static> {
    let (nodes, jobs) = (Rule::Node(Level::Read), Rule::Listing(Capability::ReadJob));
    match topic {
        "Node" => nodes,
        "NodePool" => Rule::Token,
        "Service" => Rule::Services,
        ANY if !call.may(jobs) => nodes,
        _ => jobs,
    }
}

pub(super) fn subscribe(call: &Call) -> Result<Response> {
    let topics: Vec<_> = call.all("topic").map(parse_topic).collect::<Result<_>>()?;
    let names = topics.iter().map(|(topic, _)| topic.as_str());
    let names = names.chain(topics.is_empty().then_some(ANY));
    let rules: Vec<_> = names.map(|topic| subscriber(call, topic)).collect();
    rules.iter().try_for_each(|rule| call.require(*rule))?;
    let namespace = call.namespace().to_owned();
    let lapse = call.lapse(move |caller: &Caller, state: &State| {
        (rules.iter()).all(|rule| caller.may(state, &namespace, *rule))
    });
    let batches = call
        .api
        .events
        .subscribe(call.parsed("index")?.unwrap_or(0));
    let subscription = Subscription {
        api: call.api.clone(),
        pass: call.pass.clone(),
        namespace: call.scope().only,
        topics,
        batches: batches.ok_or_else(|| Error::refused("the event stream is turned off"))?,
    };
    let lines = stream::try_unfold(subscription, |mut subscription| async {
        let stopping = subscription.api.stopping.clone();
        let line = stopping
            .run_until_cancelled(subscription.next_line())
            .await
            .transpose()?;
        io::Result::Ok(line.map(|line| (line, subscription)))
    });
    let lines = lines.take_until(async {
        match lapse {
            Some(lapse) => lapse.await,
            None => future::pending().await,
        }
    });
    // Scripts wait for a first line to know that they are subscribed.
    let greeting = stream::iter([Ok(HEARTBEAT_LINE.to_vec())]);
    Ok(json_response(Body::from_stream(greeting.chain(lines))))
}
