//! Tests of the built binary, as a user drives it.

mod agent;
mod cluster;
mod commands;
mod dev_run;
mod devices;
mod disks;
mod docker;
mod exec;
mod hand_over;
mod import;
mod kubernetes;
mod machine;
mod manual;
mod monitoring;
mod newcomers;
mod provisions;
mod queues;
mod recovery;
mod security;
mod servers;
mod shell;
mod tasks;
