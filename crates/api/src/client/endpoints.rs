//! The endpoints, each with its method, path, body and answer.

use std::collections::BTreeMap;

use http::Method;
use muster_model::external::report::{AppReport, AppStatus};
use muster_model::history::Run;
use muster_model::inventory::OtherJob;
use muster_model::job::Job;
use muster_model::namespace::Namespace;
use muster_model::pool::Pool;
use muster_model::queue::report::{QueueReport, QueueStatus, RunReport, VacancyCost, Why};
use muster_model::rebalance::{Rebalance, RebalanceRequest};
use muster_model::scheduler_config::SchedulerConfig;
use serde::de::IgnoredAny;

use super::{Call, Client};
use crate::transport::Pair;
use crate::view::*;

/// One line for each endpoint: `name(path parameters) METHOD [path] body -> answer`.
macro_rules! endpoints {
    ($($(#[$meta:meta])* $name:ident($($parameter:ident),*)
        $method:ident [$($element:expr),+] $(($body:ty))? -> $answer:ty;)+) => {
        impl Client {$(
            $(#[$meta])*
            pub fn $name(&self, $($parameter: &str,)* $(body: &$body)?) -> Call<$answer> {
                Call::new(self, Method::$method, &[$($element),+]) $(.body::<$body>(body))?
            }
        )+}
    };
}

endpoints! {
    jobs() GET ["jobs"] -> Vec<JobStub>;
    job(id) GET ["job", id] -> Job;
    job_summary(id) GET ["job", id, "summary"] -> JobSummary;
    job_versions(id) GET ["job", id, "versions"] -> JobVersions;
    /// Takes `version`.
    job_submission(id) GET ["job", id, "submission"] -> Submission;
    job_allocations(id) GET ["job", id, "allocations"] -> Vec<AllocationStub>;
    job_evaluations(id) GET ["job", id, "evaluations"] -> Vec<Evaluation>;
    job_deployments(id) GET ["job", id, "deployments"] -> Vec<Deployment>;
    latest_deployment(id) GET ["job", id, "deployment"] -> Option<Deployment>;
    scale_status(id) GET ["job", id, "scale"] -> ScaleStatus;
    register() PUT ["jobs"] (RegisterRequest) -> JobResponse;
    validate() PUT ["validate", "job"] (ValidateRequest) -> ValidateResponse;
    plan(id) PUT ["job", id, "plan"] (PlanRequest) -> PlanResponse;
    stop_job(id) DELETE ["job", id] -> JobResponse;
    scale(id) PUT ["job", id, "scale"] (ScaleRequest) -> JobResponse;
    revert(id) PUT ["job", id, "revert"] (RevertRequest) -> JobResponse;
    evaluate(id) PUT ["job", id, "evaluate"] (EvaluateRequest) -> JobResponse;
    dispatch(id) PUT ["job", id, "dispatch"] (DispatchRequest) -> DispatchResponse;
    force_periodic(id) PUT ["job", id, "periodic", "force"] -> JobResponse;
    tag(id, name) PUT ["job", id, "versions", name, "tag"] (TagRequest) -> IgnoredAny;
    untag(id, name) DELETE ["job", id, "versions", name, "tag"] -> IgnoredAny;

    submit() PUT ["jobs", "submit"] (SubmitRequest) -> SubmitResponse;
    job_progress(id) GET ["job", id, "progress"] -> JobProgress;
    extend(id) PUT ["job", id, "extend"] (ExtendRequest) -> JobResponse;
    cancel_elements(id) PUT ["job", id, "cancel"] (CancelRequest) -> JobResponse;
    /// Takes `since`, `until`, `job`, `name`, `user`, `queue`, `pool`, `node`, `outcome`, `per_page` and `next_token`.
    history() GET ["history"] -> Vec<Run>;
    /// Takes `by`, `since`, `until`, `user`, `queue` and `pool`.
    usage() GET ["usage"] -> UsageReport;

    why(id) GET ["job", id, "why"] -> Why;
    move_job(id) PUT ["job", id, "move"] (MoveRequest) -> JobResponse;
    set_priority(id) PUT ["job", id, "priority"] (PriorityRequest) -> JobResponse;

    queues() GET ["queues"] -> Vec<QueueReport>;
    node_loads() GET ["overview", "nodes"] -> Vec<serde_json::Value>;
    /// Takes `partition`.
    queue(name) GET ["queue", name] -> QueueStatus;
    /// Takes `pool`, `queue` and `prefix`.
    apps() GET ["apps"] -> Vec<AppReport>;
    /// Takes `pool`, as do the next two.
    app(id) GET ["app", id] -> AppStatus;
    app_why(id) GET ["app", id, "why"] -> Why;
    kill_app(id) DELETE ["app", id] -> AppReport;
    queue_file() GET ["queues", "config"] -> QueueFile;
    /// Takes `dry_run`.
    apply_queues() PUT ["queues", "config"] (QueueFile) -> QueuesApplied;
    /// Takes `state`, `queue`, `job` and `node`.
    runs() GET ["runs"] -> Vec<RunReport>;
    cheapest_nodes() GET ["nodes", "cheapest"] -> Vec<VacancyCost>;

    allocations() GET ["allocations"] -> Vec<AllocationStub>;
    allocation(id) GET ["allocation", id] -> Allocation;
    stop_allocation(id) PUT ["allocation", id, "stop"] -> AllocationStopResponse;
    release_disk(id) PUT ["allocation", id, "release"] -> IgnoredAny;
    exec(id) GET ["client", "allocation", id, "exec"] -> ();
    signal(id) PUT ["client", "allocation", id, "signal"] (SignalRequest) -> IgnoredAny;
    restart(id) PUT ["client", "allocation", id, "restart"] (RestartRequest) -> IgnoredAny;
    allocation_usage(id) GET ["client", "allocation", id, "stats"] -> AllocationUsage;
    /// Takes `path`.
    list_files(id) GET ["client", "fs", "ls", id] -> Vec<FileInfo>;
    /// Takes `path`.
    file_info(id) GET ["client", "fs", "stat", id] -> FileInfo;
    /// A stream of bytes. Takes `path`, `offset` and `limit`.
    read_file(id) GET ["client", "fs", "readat", id] -> ();
    /// A stream of frames. Takes `path`, `origin` and `offset`.
    follow_file(id) GET ["client", "fs", "stream", id] -> ();
    /// A stream of frames, or with `plain` of bytes. Takes `task`, `type`, `origin`, `offset` and `follow`.
    logs(id) GET ["client", "fs", "logs", id] -> ();

    /// By each check's id.
    checks(id) GET ["client", "allocation", id, "checks"] -> BTreeMap<String, CheckResult>;

    services() GET ["services"] -> Vec<ServiceList>;
    service(name) GET ["service", name] -> Vec<ServiceRegistration>;

    /// Takes `prefix`.
    signing_keys() GET ["operator", "keyring", "keys"] -> Vec<SigningKey>;
    /// Takes `publish_time`.
    rotate_signing_key() PUT ["operator", "keyring", "rotate"] -> RotateResponse;
    remove_signing_key(id) DELETE ["operator", "keyring", "key", id] -> IgnoredAny;

    variables() GET ["vars"] -> Vec<Variable>;
    variable(path) GET ["var", path] -> Variable;
    /// Takes `cas`.
    put_variable(path) PUT ["var", path] (Variable) -> Variable;
    /// Takes `cas`.
    delete_variable(path) DELETE ["var", path] -> IgnoredAny;
    /// Takes `recurse`.
    kv(key) GET ["kv", key] -> Vec<KvPair>;
    /// Takes the value as its `text`, and `cas`.
    put_kv(key) PUT ["kv", key] -> bool;
    /// Takes `recurse`.
    delete_kv(key) DELETE ["kv", key] -> bool;

    /// Takes `type=csi`, `prefix`, `node_id` and `plugin_id`.
    csi_volumes() GET ["volumes"] -> Vec<CsiVolume>;
    csi_volume(id) GET ["volume", "csi", id] -> CsiVolume;
    register_csi_volume(id) PUT ["volume", "csi", id] (CsiVolumes) -> CsiVolumes;
    create_csi_volume(id) PUT ["volume", "csi", id, "create"] (CsiVolumes) -> CsiVolumes;
    /// Takes `force`.
    deregister_csi_volume(id) DELETE ["volume", "csi", id] -> IgnoredAny;
    delete_csi_volume(id) DELETE ["volume", "csi", id, "delete"] -> IgnoredAny;
    /// Takes `node`.
    detach_csi_volume(id) DELETE ["volume", "csi", id, "detach"] -> IgnoredAny;
    csi_plugins() GET ["plugins"] -> Vec<CsiPlugin>;
    csi_plugin(id) GET ["plugin", "csi", id] -> CsiPlugin;
    /// Takes `type=host`, `prefix`, `node_id` and `node_pool`.
    host_volumes() GET ["volumes"] -> Vec<DynamicVolume>;
    host_volume(id) GET ["volume", "host", id] -> DynamicVolume;
    /// `action` is `create` or `register`.
    put_host_volume(action) PUT ["volume", "host", action] (OneDynamicVolume) -> OneDynamicVolume;
    delete_host_volume(id) DELETE ["volume", "host", id] -> IgnoredAny;
    /// Takes `job_id`, `task_group` and `volume_name`.
    sticky_claims() GET ["volumes", "claims"] -> Vec<StickyClaim>;
    delete_sticky_claim(id) DELETE ["volumes", "claim", id] -> IgnoredAny;

    evaluations() GET ["evaluations"] -> Vec<Evaluation>;
    /// Takes `filter`, and answers with a `Count`.
    count_evaluations() GET ["evaluations", "count"] -> serde_json::Value;
    /// The body has `EvalIDs` or a `Filter`, and the answer a `Count`.
    delete_evaluations() DELETE ["evaluations"] (serde_json::Value) -> serde_json::Value;
    evaluation(id) GET ["evaluation", id] -> Evaluation;
    evaluation_allocations(id) GET ["evaluation", id, "allocations"] -> Vec<AllocationStub>;

    deployments() GET ["deployments"] -> Vec<Deployment>;
    deployment(id) GET ["deployment", id] -> Deployment;
    /// `action` is `promote`, `pause` or `fail`.
    change_deployment(action, id) PUT ["deployment", action, id] (DeploymentRequest) -> DeploymentResponse;

    nodes() GET ["nodes"] -> Vec<NodeStub>;
    node(id) GET ["node", id] -> Node;
    purge_node(id) PUT ["node", id, "purge"] -> IgnoredAny;
    node_allocations(id) GET ["node", id, "allocations"] -> Vec<Allocation>;
    drain(id) PUT ["node", id, "drain"] (DrainRequest) -> NodeUpdateResponse;
    set_eligibility(id) PUT ["node", id, "eligibility"] (EligibilityRequest) -> NodeUpdateResponse;
    /// Takes `node_id`; without it, the agent's own node answers.
    host_usage() GET ["client", "stats"] -> HostUsage;
    /// Takes `node_id`; without it, the agent's own node answers.
    node_meta() GET ["client", "metadata"] -> NodeMeta;
    /// Takes `node_id`; without it, the agent's own node answers.
    set_node_meta() POST ["client", "metadata"] (NodeMetaRequest) -> NodeMeta;

    cluster_identity() GET ["operator", "cluster"] -> ClusterIdentity;
    admit_nodes() PUT ["operator", "cluster", "admit"] (AdmitRequest) -> IgnoredAny;
    orphans() GET ["orphans"] -> Vec<AllocationStub>;
    release_orphans() PUT ["orphans", "release"] (ReleaseRequest) -> IgnoredAny;

    switch_device(node) PUT ["node", node, "device"] (DeviceSwitch) -> NodeUpdateResponse;

    quarantines() GET ["quarantines"] -> Vec<QuarantineView>;
    release_quarantine() PUT ["quarantines", "release"] (QuarantineRelease) -> IgnoredAny;
    maintenance() GET ["maintenance"] -> Vec<MaintenanceWindow>;
    put_maintenance(name) PUT ["maintenance", name] (MaintenanceWindow) -> MaintenanceWindow;
    end_maintenance(name) DELETE ["maintenance", name] -> IgnoredAny;
    /// The one that is under way, or the leader's last.
    rebalance() GET ["operator", "rebalance"] -> Option<Rebalance>;
    plan_rebalance() PUT ["operator", "rebalance", "plan"] (RebalanceRequest) -> Rebalance;
    start_rebalance(id) PUT ["operator", "rebalance", "start", id] -> Rebalance;
    cancel_rebalance() DELETE ["operator", "rebalance"] -> Option<Rebalance>;
    what_if() PUT ["what-if"] (WhatIfRequest) -> WhatIfResponse;

    batch_systems() GET ["hpc"] -> Vec<BatchSystem>;
    batch_nodes(system) GET ["hpc", system, "nodes"] -> Vec<BatchNode>;
    other_jobs(system) GET ["hpc", system, "jobs"] -> Vec<OtherJob>;

    pools() GET ["node", "pools"] -> Vec<Pool>;
    pool(name) GET ["node", "pool", name] -> Pool;
    pool_nodes(name) GET ["node", "pool", name, "nodes"] -> Vec<NodeStub>;
    pool_jobs(name) GET ["node", "pool", name, "jobs"] -> Vec<JobStub>;
    put_pool() PUT ["node", "pools"] (Pool) -> IgnoredAny;
    delete_pool(name) DELETE ["node", "pool", name] -> IgnoredAny;

    namespaces() GET ["namespaces"] -> Vec<Namespace>;
    read_namespace(name) GET ["namespace", name] -> Namespace;
    put_namespace() PUT ["namespace"] (Namespace) -> IgnoredAny;
    delete_namespace(name) DELETE ["namespace", name] -> IgnoredAny;

    bootstrap() PUT ["acl", "bootstrap"] (BootstrapRequest) -> AclToken;
    disable_acls() PUT ["acl", "disable"] -> IgnoredAny;
    acl_policies() GET ["acl", "policies"] -> Vec<AclPolicy>;
    /// `self` gives a list instead: see [`Client::own_acl_policies`].
    acl_policy(name) GET ["acl", "policy", name] -> AclPolicy;
    own_acl_policies() GET ["acl", "policy", "self"] -> Vec<AclPolicy>;
    put_acl_policy(name) PUT ["acl", "policy", name] (AclPolicy) -> IgnoredAny;
    delete_acl_policy(name) DELETE ["acl", "policy", name] -> IgnoredAny;
    acl_roles() GET ["acl", "roles"] -> Vec<AclRole>;
    acl_role(id) GET ["acl", "role", id] -> AclRole;
    acl_role_named(name) GET ["acl", "role", "name", name] -> AclRole;
    create_acl_role() PUT ["acl", "role"] (AclRole) -> AclRole;
    update_acl_role(id) PUT ["acl", "role", id] (AclRole) -> AclRole;
    delete_acl_role(id) DELETE ["acl", "role", id] -> IgnoredAny;
    acl_tokens() GET ["acl", "tokens"] -> Vec<AclToken>;
    /// `self` is the token that the request brings.
    acl_token(accessor) GET ["acl", "token", accessor] -> AclToken;
    create_acl_token() PUT ["acl", "token"] (AclToken) -> AclToken;
    update_acl_token(accessor) PUT ["acl", "token", accessor] (AclToken) -> AclToken;
    delete_acl_token(accessor) DELETE ["acl", "token", accessor] -> IgnoredAny;

    search() PUT ["search"] (SearchRequest) -> SearchResponse;
    members() GET ["agent", "members"] -> Members;
    /// Takes `address`, any number of times.
    join() PUT ["agent", "join"] -> JoinResponse;
    /// Takes `node`.
    force_leave() PUT ["agent", "force-leave"] -> IgnoredAny;
    raft_configuration() GET ["operator", "raft", "configuration"] -> RaftConfiguration;
    /// Takes `id` or `address`.
    remove_peer() DELETE ["operator", "raft", "peer"] -> IgnoredAny;
    /// Takes `id` or `address`.
    transfer_leadership() PUT ["operator", "raft", "transfer-leadership"] -> TransferResponse;
    /// Refused with 429, and the same body, while a server is unhealthy.
    autopilot_health() GET ["operator", "autopilot", "health"] -> AutopilotHealth;
    autopilot_config() GET ["operator", "autopilot", "configuration"] -> AutopilotConfiguration;
    set_autopilot_config() PUT ["operator", "autopilot", "configuration"] (AutopilotConfiguration) -> bool;

    trust() GET ["trust"] -> TrustStatus;
    authorities() GET ["trust", "authorities"] -> AuthorityBundle;
    adopt_authority() PUT ["trust", "adopt"] (Pair) -> IgnoredAny;
    prepare_authority() PUT ["trust", "prepare"] (Pair) -> IgnoredAny;
    /// This and the next are refused with 409 while an agent is not ready, unless they are given `force`.
    activate_authority(id) PUT ["trust", "activate", id] -> IgnoredAny;
    retire_authority_before(id) PUT ["trust", "finish", id] -> IgnoredAny;
    set_certificate_lifetime() PUT ["trust", "lifetime"] (LifetimeRequest) -> IgnoredAny;
    revoke(agent) PUT ["trust", "revoke", agent] -> IgnoredAny;
    join_tokens() GET ["trust", "tokens"] -> Vec<JoinToken>;
    create_join_token() PUT ["trust", "tokens"] (JoinTokenRequest) -> JoinToken;
    delete_join_token(id) DELETE ["trust", "token", id] -> IgnoredAny;
    enrol() PUT ["trust", "join"] (EnrolRequest) -> Enrolment;
    /// A stream of bytes.
    save_snapshot() GET ["operator", "snapshot"] -> ();
    /// Takes the snapshot as its `upload`.
    restore_snapshot() PUT ["operator", "snapshot"] -> IgnoredAny;
    /// The leader's RPC address; empty if there is none.
    leader() GET ["status", "leader"] -> String;
    /// What the agent says about itself.
    agent() GET ["agent", "self"] -> serde_json::Value;
    /// The servers that the agent's node was configured with.
    agent_servers() GET ["agent", "servers"] -> Vec<String>;
    /// A stream of frames. Takes `log_level`, `log_json`, `log_include_location`, and `node_id` or `server_id`.
    agent_log() GET ["agent", "monitor"] -> ();
    /// Takes `format`.
    metrics() GET ["metrics"] -> serde_json::Value;
    /// Takes `job`, `type` and `prefix`.
    scaling_policies() GET ["scaling", "policies"] -> Vec<serde_json::Value>;
    scaling_policy(id) GET ["scaling", "policy", id] -> serde_json::Value;
    reconcile_summaries() PUT ["system", "reconcile", "summaries"] -> IgnoredAny;
    scheduler_config() GET ["operator", "scheduler", "configuration"] -> SchedulerConfigResponse;
    /// Takes `cas`.
    set_scheduler_config() PUT ["operator", "scheduler", "configuration"] (SchedulerConfig) -> SchedulerConfigUpdate;
    collect_garbage() PUT ["system", "gc"] -> IgnoredAny;
    /// A stream of documents. Takes `topic`, any number of times, and `index`.
    events() GET ["event", "stream"] -> ();
}
