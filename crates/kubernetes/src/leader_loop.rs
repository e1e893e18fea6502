//! One leadership term in one cluster: the watches, the planner and the writes, joined on one thread.

use std::collections::BTreeMap;
use std::convert::identity;
use std::sync::Arc;
use std::time::{Duration, Instant};

use muster_backend::{BinderHandle, Decisions};
use muster_model::external::Change;
use muster_model::history::Run;
use serde::de::DeserializeOwned;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval, sleep_until};

use crate::api::Api;
use crate::batching::Batching;
use crate::cluster::{self, Cluster};
use crate::config_maps::{self, QueueFile};
use crate::facts::PodReader;
use crate::feed::{Lag, Message};
use crate::metadata::Flavour::{Kubernetes, SchedulerPlugins, Volcano};
use crate::recovery::{Awaited, Recovery};
use crate::settings::Settings;
use crate::watch::{News, Source, Update, follow};
use crate::writer::Writer;
use crate::{jobs, recorder, volumes};

/// Watches wait while this many of their messages are unread.
const MAX_UNREAD: usize = 1024;
/// How soon a change to the queues shows in the status of PodGroups.
const QUEUES_INTERVAL: Duration = Duration::from_secs(1);

struct Feeds {
    api: Api,
    out: mpsc::Sender<Message>,
    tasks: JoinSet<()>,
    recovery: Arc<Recovery>,
    /// Those that have not listed since they began or lost track, and why not if that is known.
    behind: BTreeMap<&'static str, Option<Lag>>,
}

impl Feeds {
    fn watch<T: DeserializeOwned + 'static, U: Send + 'static>(
        &mut self,
        (feed, source): (&'static str, Source),
        digest: impl FnMut(T) -> U + Send + 'static,
        apply: fn(&mut Cluster, Update<U>),
    ) {
        let wrap = move |news| match news {
            News::Update(update) => Message {
                feed,
                progress: matches!(update, Update::Listed(_)).then_some(Ok(())),
                apply: Box::new(move |cluster| apply(cluster, update)),
            },
            News::Lost(error) => Message {
                feed,
                progress: Some(Err(error.into())),
                apply: Box::new(|_| {}),
            },
        };
        let (api, out) = (self.api.clone(), self.out.clone());
        (self.tasks).spawn(follow(api, source, digest, wrap, out));
        self.behind.insert(feed, None);
    }

    #[rustfmt::skip]
    fn start(&mut self, mut reader: PodReader) {
        self.watch(("pods", Source::all("v1", "pods")), move |pod| reader.read(pod), Cluster::take_pods);
        self.watch(("nodes", Source::all("v1", "nodes")), identity, Cluster::take_nodes);
        self.watch(("namespaces", Source::all("v1", "namespaces")),
            cluster::namespace, Cluster::take_namespaces);
        self.watch(("priority classes", Source::all("scheduling.k8s.io/v1", "priorityclasses")),
            cluster::priority_class, Cluster::take_priority_classes);
        self.watch(("disruption budgets", Source::all("policy/v1", "poddisruptionbudgets")),
            cluster::budget, Cluster::take_budgets);
        self.watch(("PodGroups", Source::all("scheduling.x-k8s.io/v1alpha1", "podgroups")),
            |group| cluster::pod_group(SchedulerPlugins, group),
            |cluster, update| cluster.take_pod_groups(SchedulerPlugins, update));
        self.watch(("Volcano's PodGroups", Source::all("scheduling.volcano.sh/v1beta1", "podgroups")),
            |group| cluster::pod_group(Volcano, group),
            |cluster, update| cluster.take_pod_groups(Volcano, update));
        self.watch(("volume claims", Source::all("v1", "persistentvolumeclaims")),
            identity, |cluster, update| cluster.change_volumes(|all| all.take_claims(update)));
        self.watch(("volumes", Source::all("v1", "persistentvolumes")),
            identity, |cluster, update| cluster.change_volumes(|all| all.take_volumes(update)));
        self.watch(("storage classes", Source::all("storage.k8s.io/v1", "storageclasses")),
            identity, |cluster, update| cluster.change_volumes(|all| all.take_classes(update)));
        self.watch(("CSI nodes", Source::all("storage.k8s.io/v1", "csinodes")),
            identity, Cluster::take_csi_nodes);
        self.watch(("CSI drivers", Source::all("storage.k8s.io/v1", "csidrivers").optional()),
            volumes::driver, |cluster, update| cluster.change_volumes(|all| all.take_drivers(update)));
        self.watch(("storage capacities", Source::all("storage.k8s.io/v1", "csistoragecapacities").optional()),
            volumes::capacity, |cluster, update| cluster.change_volumes(|all| all.take_capacities(update)));
        let own_groups = Source::all("scheduling.k8s.io/v1", "podgroups").or(&["v1beta1", "v1alpha3", "v1alpha2"]);
        self.watch(("Kubernetes' PodGroups", own_groups.optional()),
            |group| cluster::pod_group(Kubernetes, group),
            |cluster, update| cluster.take_pod_groups(Kubernetes, update));
        self.watch(("Workloads", Source::all("scheduling.k8s.io/v1alpha1", "workloads").optional()),
            cluster::workload, Cluster::take_workloads);
        self.watch(("resource slices", Source::all("resource.k8s.io/v1", "resourceslices").optional()),
            identity, Cluster::take_slices);
        self.watch(("device classes", Source::all("resource.k8s.io/v1", "deviceclasses").optional()),
            identity, |cluster, update| cluster.change_devices(|all| all.take_classes(update)));
        self.watch(("resource claims", Source::all("resource.k8s.io/v1", "resourceclaims").optional()),
            identity, |cluster, update| cluster.change_devices(|all| all.take_claims(update)));
    }

    fn watch_queue_file(&mut self, file: Arc<QueueFile>, leader: Arc<dyn BinderHandle>) {
        self.tasks
            .spawn(file.follow(leader, self.api.clone(), self.out.clone()));
        self.behind.insert(config_maps::FEED, None);
    }

    fn note(&mut self, pool: &str, feed: &'static str, progress: Result<(), Lag>) {
        let was_current = self.behind.is_empty();
        match progress {
            Ok(()) => drop(self.behind.remove(feed)),
            Err(error) => {
                // An outage is logged once, and not by every watch and attempt.
                if self.behind.values().all(Option::is_none) {
                    tracing::warn!(pool, "scheduling waits for {feed}: {error}");
                }
                self.behind.insert(feed, Some(error));
            }
        }
        if self.behind.is_empty() && !was_current {
            tracing::info!(pool, "the cluster is listed; scheduling its pods");
        }
        self.recovery.set(self.awaited());
    }

    fn awaited(&self) -> Option<Awaited> {
        let failed = self
            .behind
            .iter()
            .find_map(|(feed, error)| Some((feed, error.as_ref()?)));
        match failed {
            Some((feed, error)) => Some(Awaited::Failing(feed, error.to_string())),
            None => (self.behind.keys().next()).map(|feed| Awaited::Slow(feed)),
        }
    }
}

pub(crate) struct LeaderLoop {
    pub(crate) pool: String,
    pub(crate) settings: Arc<Settings>,
    pub(crate) queue_file: Option<Arc<QueueFile>>,
    pub(crate) recovery: Arc<Recovery>,
    pub(crate) batching: Batching,
    pub(crate) leader: Arc<dyn BinderHandle>,
    pub(crate) decisions: Decisions,
    /// Each asks for what waits or runs now.
    pub(crate) inquiries: mpsc::UnboundedReceiver<oneshot::Sender<Vec<Run>>>,
}

impl LeaderLoop {
    /// Ends when the planner does.
    pub(crate) async fn run(mut self) {
        let api = Api::new(self.settings.clone());
        let (out, mut messages) = mpsc::channel(MAX_UNREAD);
        let mut feeds = Feeds {
            api: api.clone(),
            out,
            tasks: JoinSet::new(),
            recovery: self.recovery,
            behind: BTreeMap::new(),
        };
        let (reader, leader) = (PodReader::new(self.settings.clone()), self.leader.clone());
        feeds.start(reader.with_jobs(move || leader.state()));
        feeds.tasks.spawn(jobs::lead(
            self.pool.clone(),
            self.settings.clone(),
            api.clone(),
            self.leader.clone(),
        ));
        if let Some(file) = self.queue_file {
            feeds.watch_queue_file(file, self.leader.clone());
        }
        feeds.recovery.set(feeds.awaited());

        let (ended, to_record) = mpsc::unbounded_channel();
        feeds.tasks.spawn(recorder::record(
            self.pool.clone(),
            self.leader.clone(),
            to_record,
        ));
        let mut cluster = Cluster::new(self.settings.clone(), Arc::new(api.clock.clone()));
        let mut writer = Writer::new(api, self.leader.clone(), self.settings);
        let (mut has_listed, mut was_current, mut batch) = (false, true, Vec::new());
        let mut alarm = std::pin::pin!(sleep_until(Instant::now().into()));
        let mut looks_at_queues = interval(QUEUES_INTERVAL);
        looks_at_queues.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let is_current = feeds.behind.is_empty();
            has_listed |= is_current;
            if is_current {
                cluster.fire_timers();
            }
            if has_listed {
                // A PodGroup that is let in stays in, so it must not be judged by queues that have since changed.
                cluster.take_queues(&self.pool, self.leader.state().queues());
                let mut changes = cluster.settle();
                // Preparing a write may find a placement undone, and settling that may call for more.
                loop {
                    if is_current {
                        writer.dispatch(&mut cluster);
                    }
                    if !cluster.is_unsettled() {
                        break;
                    }
                    changes.append(&mut cluster.settle());
                }
                if std::mem::replace(&mut was_current, is_current) != is_current {
                    changes.push(Change::Paused(!is_current));
                }
                if !changes.is_empty() {
                    self.leader.tell_planner(changes);
                }
                for run in cluster.take_ended() {
                    ended.send(run).ok();
                }
            }
            self.batching.note(writer.requests_in_flight());
            let due = cluster.next_timer().filter(|_| is_current);
            if let Some(due) = due.filter(|due| alarm.deadline() != (*due).into()) {
                alarm.as_mut().reset(due.into());
            }
            tokio::select! {
                _ = messages.recv_many(&mut batch, MAX_UNREAD) => {
                    for Message { feed, progress, apply } in batch.drain(..) {
                        apply(&mut cluster);
                        if let Some(progress) = progress {
                            feeds.note(&self.pool, feed, progress);
                        }
                    }
                }
                decided = self.decisions.recv() => match decided {
                    Some(all) => all.into_iter().for_each(|decision| cluster.take_decision(decision)),
                    None => return,
                },
                Some(reply) = self.inquiries.recv() => {
                    let state = self.leader.state();
                    reply.send(cluster.current_runs().map(|run| run.in_pool(&self.pool, state.queues())).collect()).ok();
                }
                _ = looks_at_queues.tick() => {}
                completion = writer.next() => writer.complete(completion, &mut cluster),
                () = &mut alarm, if due.is_some() => {}
                Some(Err(failure)) = feeds.tasks.join_next() => {
                    std::panic::resume_unwind(failure.into_panic());
                }
            }
        }
    }
}
