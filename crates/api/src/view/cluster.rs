//! Search, the list of servers and the scheduler's settings.

use std::collections::BTreeMap;

use muster_model::Index;
use muster_model::scheduler_config::SchedulerConfig;

use super::shape::shapes;

shapes! {
    /// `/v1/search` reads `prefix`; `/v1/search/fuzzy` reads `text`.
    pub struct SearchRequest {
        prefix: String,
        text: String,
        context: String,
    }

    /// By context: `jobs`, `allocs`, `nodes`, `evals`, `deployment`, `namespaces`, `node_pools`.
    pub struct SearchResponse {
        matches: BTreeMap<String, Option<Vec<String>>>,
        truncations: BTreeMap<String, bool>,
        index: Index,
    }

    pub struct FuzzySearchResponse {
        matches: BTreeMap<String, Vec<FuzzyMatch>>,
        truncations: BTreeMap<String, bool>,
        index: Index,
    }

    pub struct FuzzyMatch {
        id as "ID": String,
        /// What contains the match, outermost first: a task's namespace, job and group.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        scope: Vec<String>,
    }

    pub struct Members {
        server_name: String,
        server_region: String,
        server_datacenter as "ServerDC": String,
        members: Vec<Member>,
    }

    pub struct Member {
        /// `NAME.REGION`.
        name: String,
        addr: String,
        port: u16,
        /// `role`, `region`, `dc`, `id`, `build`, `raft_vsn`, and the RPC address as `rpc_addr` and `port`.
        tags: BTreeMap<String, String>,
        status: String,
    }

    pub struct JoinResponse {
        joined as "num_joined": usize,
        error as "error": String,
    }

    pub struct RaftConfiguration {
        index: Index,
        servers: Vec<RaftServer>,
    }

    pub struct RaftServer {
        id as "ID": String,
        /// `NAME.REGION`.
        node: String,
        address: String,
        leader: bool,
        voter: bool,
        raft_protocol: String,
    }

    pub struct SchedulerConfigResponse {
        scheduler_config: SchedulerConfig,
        index: Index,
        known_leader: bool,
    }

    pub struct SchedulerConfigUpdate {
        /// False if `?cas=` did not match.
        updated: bool,
        index: Index,
    }
}
