//! Guests, through the interface that their systems use.

mod gangs;
mod histories;
mod host;
mod queues;
mod reclaim;
mod tasks;
