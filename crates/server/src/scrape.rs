//! How things stand at the moment of a scrape. Only the leader speaks of the cluster, so that a sum
//! over all servers counts each thing once.

use std::sync::Arc;
use std::time::Duration;

use muster_api::transport::Certificate;
use muster_model::node::NodeStatus;
use muster_model::queue::Quota;
use muster_model::queue::report::QueueReport;
use muster_model::resources::Resource;
use muster_model::restriction::NodeRef;
use muster_scheduler::Planner;
use muster_scheduler::explain::{LongestWait, PoolLoad};
use muster_state::{Counts, JobStatus, State};
use prometheus::proto::MetricFamily;
use prometheus::{GaugeVec, Opts, Registry};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::autopilot::failure_tolerance;
use crate::clock::now;
use crate::duties::Tools;
use crate::metrics::{registered, services};
use crate::raft::Cluster;

/// A scrape goes without the queues and the pools rather than wait any longer for the planner.
const PLANNER_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Default)]
struct Gauges(Registry);

pub(crate) async fn gather(cluster: &Cluster, tools: &Tools) -> Vec<MetricFamily> {
    let gauges = Gauges::default();
    gauges.count_log(cluster);
    gauges.single(
        "muster_variables_keys_ok",
        "Whether this server has every key that variables need, and agrees with the other servers.",
        cluster.keys_are_in_order().into(),
    );
    let backups = &tools.config.backups;
    if backups.directory.is_some() {
        let help = "How often this server is to save a backup.";
        gauges.single(
            "muster_backup_interval_seconds",
            help,
            backups.interval.as_secs_f64(),
        );
    }
    if !cluster.leads() {
        return gauges.0.gather();
    }
    gauges.single(
        "muster_raft_failure_tolerance",
        "How many more voters may fail before there is no majority.",
        failure_tolerance(&tools.autopilot.survey(&tools.store.state())) as f64,
    );
    let backends = tools.config.backends.all();
    gauges.list(
        "muster_outside_up",
        "Whether the Kubernetes, Slurm or PBS cluster is in working order.",
        ["system"],
        backends.map(|backend| ([backend.name()], backend.trouble().is_none().into())),
    );
    let question = |planner: &mut Planner| {
        (
            planner.explainer().queue_reports(),
            planner.explainer().longest_waits(),
            planner.explainer().pool_loads(),
        )
    };
    let answer = timeout(PLANNER_TIMEOUT, tools.inquiries.ask(question)).await;
    let (books, state) = (answer.ok().and_then(Result::ok), tools.store.state());
    let counting = spawn_blocking(move || {
        gauges.count_work(&state);
        gauges.count_services(&state);
        gauges.name_closed_nodes(&state);
        gauges.date_authorities(&state);
        let help = "Whether the planner answered this scrape.";
        gauges.single("muster_planner_up", help, books.is_some().into());
        if let Some((queues, waits, pools)) = books {
            gauges.count_queues(&queues, &waits);
            gauges.count_pools(&pools);
        }
        gauges.0.gather()
    });
    counting.await.unwrap_or_default()
}

/// In cores, bytes and whole GPUs.
fn in_base_units(quota: &Quota) -> impl Iterator<Item = (&str, f64)> {
    quota.iter().map(|(resource, amount)| {
        let in_thousandths = [Resource::VCORE, Resource::SLACK, Resource::GPU].contains(resource);
        let scale = if in_thousandths { 1000.0 } else { 1.0 };
        (resource.name(), *amount as f64 / scale)
    })
}

impl Gauges {
    /// Rows with the same labels add up.
    fn list<'a, const N: usize>(
        &self,
        name: &str,
        help: &str,
        labels: [&str; N],
        rows: impl IntoIterator<Item = ([&'a str; N], f64)>,
    ) {
        let gauges = registered(&self.0, GaugeVec::new(Opts::new(name, help), &labels));
        for (values, amount) in rows {
            gauges.with_label_values(&values).add(amount);
        }
    }

    fn single(&self, name: &str, help: &str, value: f64) {
        self.list(name, help, [], [([], value)]);
    }

    fn count_log(&self, cluster: &Cluster) {
        let (log, has_leader) = (cluster.extent(), cluster.leader_address().is_some());
        let voters = cluster
            .servers()
            .iter()
            .filter(|server| server.votes)
            .count();
        for (name, help, value) in [
            (
                "leader",
                "Whether this server leads.",
                cluster.leads().into(),
            ),
            (
                "has_leader",
                "Whether this server knows a leader.",
                has_leader.into(),
            ),
            ("term", "Rises with each election.", cluster.term()),
            ("voters", "Servers that have a vote.", voters as u64),
            (
                "last_index",
                "The last entry of this server's log.",
                log.last,
            ),
            (
                "applied_index",
                "The last entry that is in its state.",
                log.applied,
            ),
            (
                "snapshot_index",
                "The last entry that is in its snapshot.",
                log.snapshot,
            ),
            (
                "purged_index",
                "The last entry that it has dropped from its log.",
                log.purged,
            ),
        ] {
            self.single(&format!("muster_raft_{name}"), help, value as f64);
        }
        if cluster.leads() {
            let help = "Voters that have answered the leader lately, itself included.";
            let (servers, in_touch) = (cluster.servers(), cluster.in_touch());
            let voters = servers.iter().filter(|server| server.votes);
            let answering = voters
                .filter(|server| in_touch.contains(&server.id))
                .count();
            self.single("muster_raft_answering_servers", help, answering as f64);
        }
    }

    fn count_work(&self, state: &Arc<State>) {
        let nodes = (state.nodes(..)).filter(|node| node.fingerprint.partition.is_none());
        self.list(
            "muster_nodes",
            "Registered nodes.",
            ["pool", "status"],
            nodes.map(|node| ([node.fingerprint.pool.as_str(), node.status.as_str()], 1.0)),
        );
        let jobs = || state.jobs(..).filter(|job| job.status != JobStatus::Dead);
        self.list(
            "muster_jobs",
            "Jobs that are pending or running.",
            ["namespace", "status"],
            jobs().map(|job| ([job.key.namespace(), job.status.as_str()], 1.0)),
        );
        let by_status = |counts: &Counts| {
            [
                ("queued", counts.queued),
                ("starting", counts.starting),
                ("running", counts.running),
                ("unknown", counts.unknown),
            ]
        };
        let allocations = jobs().flat_map(|job| {
            let counts = job.summary.values().flat_map(by_status);
            counts.map(|(status, count)| ([job.job().pool(), status], count.into()))
        });
        let help = "Allocations of those jobs that have not ended, or wait to be placed.";
        self.list("muster_allocations", help, ["pool", "status"], allocations);
    }

    fn count_services(&self, state: &State) {
        let (all, labels) = (services::survey(state), ["namespace", "job_id", "group"]);
        self.list(
            "muster_service_wanted",
            "Copies that a group of a service or system job should have.",
            labels,
            all.iter()
                .map(|service| (service.labels, service.wanted as f64)),
        );
        self.list(
            "muster_service_healthy",
            "Those of them that run on a node that is up, and pass their checks.",
            labels,
            all.iter()
                .map(|service| (service.labels, service.healthy as f64)),
        );
    }

    fn name_closed_nodes(&self, state: &State) {
        let quarantined = state.quarantines().filter_map(|quarantine| {
            let labels = match &quarantine.suspect.node {
                NodeRef::Own(id) => {
                    let fingerprint = &state.node(*id)?.fingerprint;
                    [fingerprint.pool.as_str(), fingerprint.name.as_str()]
                }
                NodeRef::External { pool, name } => [pool.as_str(), name.as_str()],
            };
            Some((labels, 1.0))
        });
        let help = "Quarantines of the node and of its devices.";
        self.list(
            "muster_node_quarantines",
            help,
            ["pool", "node"],
            quarantined,
        );
        let ready = state
            .nodes(..)
            .filter(|node| node.status == NodeStatus::Ready);
        let full = ready
            .map(|node| &node.fingerprint)
            .filter(|fingerprint| fingerprint.disk_shortage().is_some());
        self.list(
            "muster_node_disk_full",
            "The node takes no work, because its disk is full.",
            ["pool", "node"],
            full.map(|fingerprint| ([fingerprint.pool.as_str(), fingerprint.name.as_str()], 1.0)),
        );
    }

    fn date_authorities(&self, state: &State) {
        let expiries = state.trust().authorities().filter_map(|(id, pem)| {
            let expiry = Certificate::all_in(pem)
                .iter()
                .map(|certificate| certificate.expiry)
                .min()?;
            Some(([id.as_str()], expiry.0 as f64 / 1e9))
        });
        let help = "When the cluster's certificate authority expires.";
        self.list(
            "muster_authority_expiry_timestamp_seconds",
            help,
            ["authority"],
            expiries,
        );
    }

    fn count_queues(&self, queues: &[QueueReport], waits: &[LongestWait]) {
        let amounts = |name: &str, help, pick: fn(&QueueReport) -> &Quota| {
            let rows = queues.iter().flat_map(|queue| {
                let each = in_base_units(pick(queue));
                each.map(|(resource, amount)| {
                    ([&queue.partition, queue.name.as_str(), resource], amount)
                })
            });
            self.list(name, help, ["partition", "queue", "resource"], rows);
        };
        amounts(
            "muster_queue_guaranteed",
            "What a queue can always have.",
            |queue| &queue.guaranteed,
        );
        amounts("muster_queue_max", "What it can never exceed.", |queue| {
            &queue.max
        });
        amounts(
            "muster_queue_entitlement",
            "Its fair share just now.",
            |queue| &queue.entitlement,
        );
        amounts("muster_queue_used", "What its runs hold.", |queue| {
            &queue.used
        });
        amounts(
            "muster_queue_demand",
            "That, and what its waiting work asks for.",
            |queue| &queue.demand,
        );
        let jobs = queues.iter().flat_map(|queue| {
            [
                ("running", queue.running_jobs),
                ("waiting", queue.waiting_jobs),
            ]
            .map(|(state, count)| ([&queue.partition, queue.name.as_str(), state], count.into()))
        });
        let help = "Jobs and applications in a queue and below it.";
        self.list(
            "muster_queue_jobs",
            help,
            ["partition", "queue", "state"],
            jobs,
        );
        let age = |wait: &LongestWait| (now() - wait.since).to_duration().as_secs_f64();
        self.list(
            "muster_queue_longest_wait_seconds",
            "How long a leaf's oldest blocked job has waited under this leader.",
            ["partition", "queue"],
            waits
                .iter()
                .map(|wait| ([&wait.partition, wait.queue.as_str()], age(wait))),
        );
    }

    fn count_pools(&self, pools: &[PoolLoad]) {
        let amounts = |name: &str, help, pick: fn(&PoolLoad) -> &Quota| {
            let rows = pools.iter().flat_map(|pool| {
                in_base_units(pick(pool)).map(|(resource, amount)| ([&pool.pool, resource], amount))
            });
            self.list(name, help, ["pool", "resource"], rows);
        };
        amounts(
            "muster_pool_capacity",
            "What a pool's nodes that take work have.",
            |pool| &pool.capacity,
        );
        amounts(
            "muster_pool_used",
            "What the runs in a pool hold.",
            |pool| &pool.used,
        );
        let nodes = pools.iter().flat_map(|pool| {
            let closed = pool.nodes - pool.nodes_taking_work;
            [("true", pool.nodes_taking_work), ("false", closed)]
                .map(|(open, count)| ([pool.pool.as_str(), open], count as f64))
        });
        let help = "The nodes that the planner knows, those of Kubernetes included.";
        self.list("muster_pool_nodes", help, ["pool", "takes_work"], nodes);
    }
}
