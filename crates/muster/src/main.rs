//! A cluster scheduler and orchestrator.

fn main() {}
