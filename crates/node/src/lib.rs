//! The node agent, which runs allocations.
