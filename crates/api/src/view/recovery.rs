//! A cluster's identity, the nodes that it turns away, and the release of orphans.

use super::shape::shapes;

shapes! {
    pub struct ClusterIdentity {
        /// Empty until every server runs a release that has identities.
        id as "ID": String,
        recovering: bool,
        /// The names of the nodes that have yet to say what they hold after a restore.
        awaited_nodes: Vec<String>,
        foreign_nodes: Vec<ForeignNode>,
    }

    /// A node that has called lately, and that belongs to another cluster.
    pub struct ForeignNode {
        id as "ID": String,
        name: String,
        cluster_id as "ClusterID": String,
    }

    pub struct AdmitRequest {
        node_ids as "NodeIDs": Vec<String>,
    }

    pub struct ReleaseRequest {
        alloc_ids as "AllocIDs": Vec<String>,
        /// Also release one that has ended and keeps its job's older version from starting.
        force: bool,
    }
}
