//! How servers find each other, and found a cluster or ask to be let into one.
//!
//! A server that has never been part of a cluster founds one only if every server that it has
//! heard of has just said the same of itself, there are enough of them, and its own id is the
//! lowest. Greetings pass on whom one has heard of, so two would-be founders who have greeted a
//! server in common cannot both go ahead: one of them hears of the other first.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tokio::net::lookup_host;
use tokio::time::{sleep, timeout};

use super::network::unexpected;
use super::wire::{Greeting, Hello, JoinStatus, Request, Response};
use super::{Cluster, Member, ServerId};
use crate::locking::Lock;

/// The first rounds come sooner than `retry_interval`, as servers tend to start together.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const MAX_ACQUAINTANCES: usize = 64;
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct KnownServers {
    /// RPC addresses, as their servers advertise them.
    addresses: BTreeSet<String>,
    /// Set from the moment of the decision, which is before Raft knows.
    founded: BTreeSet<ServerId>,
}

impl KnownServers {
    fn add(&mut self, address: String) -> bool {
        self.addresses.len() < MAX_ACQUAINTANCES && self.addresses.insert(address)
    }
}

/// One name may stand for all the servers. One that cannot be resolved stays, so that calling on it says why.
async fn resolve(address: &String) -> Vec<String> {
    match timeout(RESOLVE_TIMEOUT, lookup_host(address)).await {
        Ok(Ok(all)) => all
            .take(MAX_ACQUAINTANCES)
            .map(|each| each.to_string())
            .collect(),
        _ => vec![address.clone()],
    }
}

/// What one round of greetings brought.
#[derive(Default)]
struct Round {
    met: BTreeMap<ServerId, Hello>,
    join_status: Option<JoinStatus>,
    heard_of_more: bool,
    problems: BTreeSet<String>,
}

/// Why this server has not founded the cluster.
#[derive(Debug, thiserror::Error)]
enum FoundError {
    #[error("bootstrap_expect is {here} here, but {there} on {server}")]
    OtherExpectation {
        here: usize,
        there: usize,
        server: String,
    },
    #[error("acl.enabled is not the same on {server}")]
    OtherAcls { server: String },
    #[error("waiting to hear from the server at {address}")]
    Unanswered { address: String },
    #[error("found {found} of the {expect} servers expected")]
    TooFew { found: usize, expect: usize },
    #[error(transparent)]
    Raft(Box<dyn Error + Send + Sync>),
}

impl Cluster {
    fn hello(&self, founded: &BTreeSet<ServerId>) -> Hello {
        let mut cluster: BTreeSet<_> = self.servers().iter().map(|it| it.id).collect();
        if cluster.is_empty() {
            cluster.clone_from(founded);
        }
        Hello {
            id: self.id(),
            member: self.me.clone(),
            region: self.config.region.clone(),
            expect: self.config.servers.expect,
            open_api: !self.config.acl.enabled,
            cluster,
        }
    }

    fn introduction(&self) -> Hello {
        self.hello(&self.known_servers.locked().founded)
    }

    /// Answers another server's hello.
    pub(super) async fn greet(self: &Arc<Self>, hello: Hello) -> io::Result<Greeting> {
        let region = &self.config.region;
        if hello.region != *region {
            return Err(io::Error::other(format!(
                "region {:?} cannot join region {region:?}: a muster cluster is one region",
                hello.region
            )));
        }
        // A member may lack the setting: whether ACLs are on is the cluster's state.
        if hello.open_api
            && self.config.acl.enabled
            && self.servers().iter().all(|server| server.id != hello.id)
        {
            return Err(io::Error::other(format!(
                "this cluster has ACLs, so server {} must set acl.enabled too",
                hello.member.name
            )));
        }
        self.keys.review_due.notify_one();
        let (from, others) = {
            let mut known = self.known_servers.locked();
            let from = self.hello(&known.founded);
            if from.cluster.is_empty() && known.add(hello.member.address.clone()) {
                self.met_someone.notify_one();
            }
            let others = match from.cluster.is_empty() {
                true => known.addresses.clone(),
                false => self.addresses().into_iter().collect(),
            };
            (from, others)
        };
        let join_status = match self.leads() {
            true => Some(self.consider(hello).await),
            false => None,
        };
        Ok(Greeting {
            from,
            others,
            join_status,
        })
    }

    async fn call_on(&self, address: &str) -> io::Result<Greeting> {
        let hello = Request::Hello(self.introduction());
        match self.peers.ask(address, &hello).await? {
            Response::Greeting(greeting) => Ok(greeting),
            _ => Err(unexpected()),
        }
    }

    /// An operator's `server join`: whichever of the two is in no cluster does the rest.
    pub(crate) async fn introduce_to(&self, address: &str) -> io::Result<()> {
        let (ours, theirs) = (self.introduction(), self.call_on(address).await?.from);
        let both_founded = !ours.cluster.is_empty() && !theirs.cluster.is_empty();
        if both_founded && ours.cluster.is_disjoint(&theirs.cluster) {
            return Err(io::Error::other("it belongs to another cluster"));
        }
        self.known_servers.locked().add(theirs.member.address);
        self.met_someone.notify_one();
        Ok(())
    }

    /// On the leader: calls on the addresses of servers that do not answer. One that has lost its
    /// disk may be running there, and know of nobody whom it could ask to be let in.
    pub(super) async fn call_on_silent_servers(self: Arc<Self>) {
        loop {
            sleep(self.config.servers.retry_interval).await;
            if self.leads() {
                let (mut silent, in_touch) = (self.servers(), self.in_touch());
                silent.retain(|server| !in_touch.contains(&server.id));
                join_all(
                    silent
                        .iter()
                        .map(|server| self.call_on(&server.member.address)),
                )
                .await;
            }
        }
    }

    /// Ends once this server is a voter with an up-to-date record. If it is removed later, it
    /// stays out until it is started again.
    pub(super) async fn join(self: Arc<Self>) {
        let (mut pause, mut reported) = (FIRST_PAUSE, BTreeSet::new());
        let mut leader = self.leader();
        loop {
            let mut round = self.make_round().await;
            match round.join_status.take() {
                Some(JoinStatus::Admitted) => return,
                Some(JoinStatus::Underway) => pause = FIRST_PAUSE,
                Some(JoinStatus::Refused(reason)) => {
                    round
                        .problems
                        .insert(format!("the leader refuses: {reason}"));
                }
                None if round.heard_of_more => continue,
                None => {
                    let obstacle = self.found(&round.met).await.err();
                    round
                        .problems
                        .extend(obstacle.map(|error| error.to_string()));
                }
            }
            if pause
                >= self
                    .config
                    .servers
                    .retry_interval
                    .min(Duration::from_secs(1))
            {
                for problem in round.problems.difference(&reported) {
                    tracing::warn!("joining the cluster: {problem}");
                }
                reported = round.problems;
            }
            let news = async {
                tokio::select! {
                    () = self.met_someone.notified() => {}
                    _ = leader.changed() => {}
                }
            };
            pause = match timeout(pause, news).await {
                Ok(()) => FIRST_PAUSE,
                Err(_) => (pause * 2).min(self.config.servers.retry_interval),
            };
        }
    }

    async fn make_round(self: &Arc<Self>) -> Round {
        let mut round = Round::default();
        if self.leads() {
            round.join_status = Some(self.consider(self.introduction()).await);
            return round;
        }
        let mut targets = self.known_servers.locked().addresses.clone();
        targets.extend(
            join_all(self.config.servers.join.iter().map(resolve))
                .await
                .concat(),
        );
        targets.extend(self.addresses());
        targets.remove(&self.me.address);
        let greetings = join_all(targets.iter().map(|address| self.call_on(address))).await;
        let mut known = self.known_servers.locked();
        for (address, greeting) in targets.iter().zip(greetings) {
            match greeting {
                Ok(greeting) => {
                    let from = greeting.from;
                    for other in greeting
                        .others
                        .into_iter()
                        .chain([from.member.address.clone()])
                    {
                        round.heard_of_more |= other != self.me.address && known.add(other);
                    }
                    round.join_status = round.join_status.or(greeting.join_status);
                    round.met.insert(from.id, from);
                }
                Err(error) => drop(round.problems.insert(format!("{address}: {error}"))),
            }
        }
        round
    }

    /// Founds the cluster if that falls to this server. An error says what it is waiting for.
    async fn found(&self, met: &BTreeMap<ServerId, Hello>) -> Result<(), FoundError> {
        let expect = self.config.servers.expect;
        let mut founders = BTreeMap::<ServerId, Member>::from([(self.id(), self.me.clone())]);
        {
            let mut known = self.known_servers.locked();
            let exists = |hello: &Hello| !hello.cluster.is_empty();
            if expect == 0 || exists(&self.hello(&known.founded)) || met.values().any(exists) {
                return Ok(());
            }
            for other in met.values().filter(|it| it.expect != 0) {
                if other.expect != expect {
                    return Err(FoundError::OtherExpectation {
                        here: expect,
                        there: other.expect,
                        server: other.member.name.clone(),
                    });
                }
                if other.open_api == self.config.acl.enabled {
                    return Err(FoundError::OtherAcls {
                        server: other.member.name.clone(),
                    });
                }
                founders.entry(other.id).or_insert(other.member.clone());
            }
            let has_answered = |address: &String| {
                *address == self.me.address || met.values().any(|it| it.member.address == *address)
            };
            if let Some(silent) = known.addresses.iter().find(|it| !has_answered(it)) {
                return Err(FoundError::Unanswered {
                    address: silent.clone(),
                });
            }
            if founders.len() < expect {
                let found = founders.len();
                return Err(FoundError::TooFew { found, expect });
            }
            if founders.keys().next() != Some(&self.id()) {
                return Ok(());
            }
            known.founded = founders.keys().copied().collect();
        }
        // The founder stands at once, before it has compared its keys with the others'.
        if (founders.values()).any(|founder| founder.variables_keys != self.me.variables_keys) {
            self.keys.stand_aside();
        }
        tracing::info!(servers = founders.len(), "founding the cluster");
        let founded = self.raft.initialize(founders).await;
        founded.map_err(|error| FoundError::Raft(error.into()))
    }
}
