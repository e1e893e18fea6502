//! What crosses a wire: JSON views, the node link and a typed client.

pub mod agent_log;
pub mod client;
pub mod exec;
pub mod filter;
pub mod identity;
pub mod link;
pub mod transport;
pub mod view;
