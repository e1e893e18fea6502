//! Replication, the HTTP API and the leader's duties.
