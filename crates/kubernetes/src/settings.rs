//! What a `kubernetes` block of the agent's configuration says.

use std::path::PathBuf;
use std::time::Duration;

/// How to reach one cluster, and which of its pods to serve.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Without one, the credentials of the pod that muster runs in.
    pub kubeconfig: Option<PathBuf>,
    /// Unless set, the kubeconfig's current one.
    pub context: Option<String>,
    /// Where the ConfigMaps are. Unless set, the namespace of the credentials.
    pub namespace: Option<String>,
    pub scheduler_name: String,
    /// The scheduling gate of pods that muster admits and another scheduler places.
    pub gate: String,
    /// Whether the ConfigMaps give the queues, if they hold any. Unless set, yes if this is the
    /// only cluster.
    pub queues_from_configmap: Option<bool>,
    pub placeholder_image: String,
    /// How long a recovery may take before it shows in health.
    pub recovery_timeout: Duration,
    /// How many bindings and deletions may be in flight.
    pub bind_concurrency: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            kubeconfig: None,
            context: None,
            namespace: None,
            scheduler_name: "muster".into(),
            gate: "muster/queue".into(),
            queues_from_configmap: None,
            placeholder_image: "registry.k8s.io/pause:3.10".into(),
            recovery_timeout: Duration::from_mins(5),
            bind_concurrency: 32,
        }
    }
}
