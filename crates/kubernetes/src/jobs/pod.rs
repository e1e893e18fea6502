//! What is kept of a job's pod.

use std::collections::BTreeMap;

use muster_model::history::Outcome;
use muster_model::id::AllocId;

use crate::job_pods::{self, label_for};
use crate::objects::{ContainerState, Pod};
use crate::pod_end::PodEnd;

/// Why a container waits, if that will not pass by itself.
const HOPELESS: [&str; 2] = ["InvalidImageName", "ErrImageNeverPull"];
/// If it may.
const TROUBLED: [&str; 5] = [
    "ErrImagePull",
    "ImagePullBackOff",
    "ImageInspectError",
    "CreateContainerConfigError",
    "CreateContainerError",
];

pub(super) struct JobPod {
    pub(super) name: String,
    pub(super) uid: String,
    pub(super) version: String,
    pub(super) dispatch: AllocId,
    pub(super) allocation: AllocId,
    pub(super) restarts: u64,
    pub(super) node: Option<String>,
    pub(super) address: Option<String>,
    pub(super) is_gated: bool,
    pub(super) has_finalizer: bool,
    pub(super) has_peers: bool,
    pub(super) priority: Option<i32>,
    pub(super) receipt: Option<String>,
    /// What its scheduler says.
    pub(super) why_unplaced: String,
    /// muster has had its kubelet end it.
    pub(super) is_stopped: bool,
    pub(super) verdict: Option<String>,
    pub(super) is_deleted: bool,
    /// It comes from a listing, so what it says may have happened long ago.
    pub(super) was_listed: bool,
    /// Set once nothing of it runs any more, with Kubernetes' words for why.
    pub(super) end: Option<(Outcome, String)>,
    containers: BTreeMap<String, ContainerState>,
    /// How often the kubelet has restarted each container that does not run now.
    relapses: BTreeMap<String, u32>,
}

impl JobPod {
    /// `None` if its labels have been tampered with.
    pub(super) fn read(pod: Pod) -> Option<Self> {
        let (meta, spec, status) = (&pod.metadata, &pod.spec, &pod.status);
        let is_deleted = meta.deletion_timestamp.is_some();
        // Only its finalizer keeps such a pod, and no kubelet is waited for.
        let is_gone = is_deleted
            && (spec.node_name.is_empty() || meta.deletion_grace_period_seconds == Some(0));
        let is_over = is_gone || ["Succeeded", "Failed"].contains(&status.phase.as_str());
        let disruption = pod
            .condition("DisruptionTarget")
            .map(|condition| &condition.message);
        let end = PodEnd::of(&pod).filter(|_| is_over).map(|end| {
            let words = [Some(&status.message), disruption]
                .into_iter()
                .flatten()
                .find(|text| !text.is_empty());
            (end.outcome, words.cloned().unwrap_or(end.cause))
        });
        let unplaced = pod
            .condition("PodScheduled")
            .filter(|condition| condition.reason != "SchedulingGated");
        let statuses = status
            .init_container_statuses
            .iter()
            .chain(&status.container_statuses);
        let text = |text: &String| Some(text.clone()).filter(|text| !text.is_empty());
        Some(Self {
            dispatch: meta.label(job_pods::DISPATCH)?.parse().ok()?,
            allocation: meta.label(job_pods::ALLOCATION)?.parse().ok()?,
            restarts: meta.label(job_pods::RESTARTS)?.parse().ok()?,
            name: meta.name.clone(),
            uid: meta.uid.clone(),
            version: meta.resource_version.clone(),
            node: text(&spec.node_name),
            address: text(&status.pod_ip),
            is_gated: spec
                .scheduling_gates
                .iter()
                .any(|gate| gate.name == job_pods::GATE),
            has_finalizer: meta
                .finalizers
                .iter()
                .any(|name| name == job_pods::FINALIZER),
            has_peers: meta.annotation(job_pods::HAS_PEERS).is_some(),
            priority: meta
                .annotation(job_pods::PRIORITY)
                .and_then(|text| text.parse().ok()),
            receipt: meta.annotation(job_pods::RECEIPT).map(String::from),
            why_unplaced: unplaced
                .map(|condition| condition.message.clone())
                .unwrap_or_default(),
            is_stopped: spec.active_deadline_seconds == Some(1),
            verdict: meta.annotations.get(job_pods::VERDICT).cloned(),
            is_deleted,
            was_listed: false,
            end,
            relapses: (statuses.clone().filter(|each| each.state.running.is_none()))
                .map(|each| (each.name.clone(), each.restart_count))
                .collect(),
            containers: statuses
                .map(|each| (each.name.clone(), each.state.clone()))
                .collect(),
        })
    }

    pub(super) fn container(&self, task: &str) -> Option<&ContainerState> {
        self.containers.get(&label_for(task))
    }

    pub(super) fn relapses(&self, task: &str) -> u32 {
        self.relapses.get(&label_for(task)).copied().unwrap_or(0)
    }

    /// Whether it may have written anything.
    pub(super) fn has_started(&self) -> bool {
        (self.containers.values())
            .any(|state| state.running.is_some() || state.terminated.is_some())
    }

    /// Why a container cannot be started, and whether that is for good.
    pub(super) fn trouble(&self) -> Option<(String, bool)> {
        let mut waits = self.containers.values().flat_map(|state| &state.waiting);
        waits.find_map(|wait| {
            let is_hopeless = HOPELESS.contains(&wait.reason.as_str());
            // Until its gang's addresses are known, it is meant to lack them.
            let lacks_peers = wait.message.contains("-peers\" not found")
                || (wait.message.starts_with("couldn't find key")
                    && wait.message.ends_with("-peers"));
            let is_trouble =
                is_hopeless || (TROUBLED.contains(&wait.reason.as_str()) && !lacks_peers);
            is_trouble.then(|| (format!("{}: {}", wait.reason, wait.message), is_hopeless))
        })
    }
}
