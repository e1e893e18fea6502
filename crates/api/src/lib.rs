//! What crosses a wire: JSON views, the node link and a typed client.

pub mod client;
pub mod filter;
pub mod link;
pub mod view;
