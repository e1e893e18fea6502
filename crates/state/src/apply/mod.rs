//! Applying commands. Each one checks first and writes second, so that a refusal changes nothing.

mod allocations;
mod arrays;
mod clock;
mod collection;
mod dependencies;
mod deployments;
mod dispatches;
mod jobs;
mod late_success;
mod limits;
mod nodes;
mod plan;
mod queues;
mod recovery;
mod restrictions;
mod scaling;
mod servers;
mod settings;
mod signing_keys;
mod transaction;
mod variables;
mod versions;
mod volumes;

use muster_model::Index;
use muster_model::node::NodeStatus;
use muster_model::time::Timestamp;

pub use nodes::RECONNECT_GRACE;
use transaction::Transaction;

use crate::{Change, Command, Entry, Outcome, Refusal, Registration, State};

impl State {
    /// Applies the entry that the log holds at `index`, which was appended in `term`, and adds what
    /// it did to `changes`. Indexes must be above zero and grow.
    pub fn apply(
        &mut self,
        index: Index,
        term: u64,
        entry: Entry,
        changes: &mut Vec<Change>,
    ) -> Result<Outcome, Refusal> {
        self.index = index;
        self.clock.latest = entry.time;
        let time = self.clock.wall(entry.time);
        if let Command::RegisterJobs(registrations) = entry.command {
            return self.register_all(registrations, time, entry.seed, changes);
        }
        let mut transaction = Transaction::new(self, time, entry.seed, changes);
        transaction.run(entry.command, term)?;
        Ok(transaction.finish())
    }

    /// Each job has a transaction of its own, so that it sees what has become of its dependencies.
    fn register_all(
        &mut self,
        registrations: Vec<Registration>,
        time: Timestamp,
        [high, low]: [u64; 2],
        changes: &mut Vec<Change>,
    ) -> Result<Outcome, Refusal> {
        let (mut trial, mut made, mut evals) = (self.clone(), Vec::new(), Vec::new());
        for (position, registration) in (0..).zip(registrations) {
            let mut transaction =
                Transaction::new(&mut trial, time, [high ^ position, low], &mut made);
            transaction.register_job(registration)?;
            evals.extend(transaction.finish().evals);
        }
        *self = trial;
        changes.append(&mut made);
        Ok(Outcome {
            index: self.index,
            job_modify_index: self.index,
            evals,
            ..Outcome::default()
        })
    }
}

impl Transaction<'_> {
    fn run(&mut self, command: Command, term: u64) -> Result<(), Refusal> {
        match command {
            Command::RegisterJob(registration) => self.register_job(registration)?,
            Command::RegisterJobs(_) => unreachable!("`apply` takes these apart"),
            Command::StopJob {
                job,
                purge,
                no_shutdown_delay,
                eval_priority,
            } => self.stop_job(&job, purge, no_shutdown_delay, eval_priority)?,
            Command::ScaleJob(scaling) => self.scale_job(scaling)?,
            Command::RevertJob {
                job,
                version,
                only_from,
                membership,
            } => self.revert_job(&job, version, only_from, membership)?,
            Command::MarkStable {
                job,
                version,
                stable,
            } => self.mark_stable(&job, version, stable)?,
            Command::TagVersion {
                job,
                version,
                name,
                description,
            } => self.tag_version(&job, version, name, description)?,
            Command::UntagVersion { job, name } => self.untag_version(&job, &name)?,
            Command::SkipLaunch { job, launch } => self.record_launch(&job, launch),
            Command::EvaluateJob {
                job,
                force_reschedule,
            } => self.evaluate_job(&job, force_reschedule)?,
            Command::CancelElements { job, indexes } => self.cancel_elements(&job, &indexes)?,
            Command::RecordRuns(runs) => self.changes.push(Change::Runs(runs)),

            Command::RegisterNode {
                fingerprint,
                secret_hash,
            } => self.register_node(fingerprint, secret_hash)?,
            Command::NodesSilent(nodes) => self.nodes_silent(&nodes, NodeStatus::Ready),
            Command::GiveUpOnNodes(nodes) => self.nodes_silent(&nodes, NodeStatus::Disconnected),
            Command::SetEligibility { node, eligible } => self.set_eligibility(node, eligible)?,
            Command::DisableDevice {
                node,
                device,
                disabled,
            } => self.disable_device(node, device, disabled)?,
            Command::SetDrain(request) => self.set_drain(request)?,
            Command::CompleteDrains(nodes) => self.complete_drains(&nodes),
            Command::EvaluateNode(node) => self.evaluate_node(node)?,
            Command::PurgeNode(node) => self.purge_node(node)?,
            Command::EndQuarantine { node } => self.release_node(node)?,
            Command::PutMaintenance(window) => self.put_maintenance(*window)?,
            Command::EndMaintenance(name) => self.end_maintenance(&name)?,

            Command::ReportAllocations(reports) => self.report_allocations(reports),
            Command::StopAllocation {
                id,
                no_shutdown_delay,
                reschedule,
            } => self.stop_allocation(id, no_shutdown_delay, reschedule)?,
            Command::ReleaseDisk(id) => self.release_disk(id)?,
            Command::MigrateAllocations(ids) => self.migrate_allocations(&ids),

            Command::PromoteDeployment { id, groups } => self.promote_deployment(id, &groups)?,
            Command::PauseDeployment { id, paused } => self.pause_deployment(id, paused)?,
            Command::FailDeployment { id, cause } => self.fail_deployment(id, cause)?,
            Command::SetHealth {
                id,
                healthy,
                unhealthy,
            } => self.set_health(id, &healthy, &unhealthy)?,

            Command::Access(command) => self.change_access(*command)?,
            Command::WriteVariable {
                namespace,
                path,
                items,
                check_index,
                lock,
            } => self.write_variable((namespace, path), items, check_index, lock)?,
            Command::LockVariable {
                namespace,
                path,
                id,
                operation,
            } => self.lock_variable((namespace, path), id, operation)?,
            Command::Volume(command) => self.change_volumes(*command)?,
            Command::OfferVariablesKey(key) => {
                self.state.variables_key.get_or_insert(key);
            }
            Command::AddSigningKey(key) => self.add_signing_key(*key)?,
            Command::RemoveSigningKey(id) => self.remove_signing_key(id)?,
            Command::Trust(command) => self.change_trust(*command)?,
            Command::SetAutopilotConfig {
                config,
                check_index,
            } => self.set_autopilot_config(config, check_index)?,
            Command::SettleServers(count) => self.state.autopilot.settled_size = count,

            Command::PutNamespace(namespace) => self.put_namespace(*namespace),
            Command::DeleteNamespace(name) => self.delete_namespace(&name)?,
            Command::PutPool(pool) => self.put_pool(*pool)?,
            Command::DeletePool(name) => self.delete_pool(&name)?,
            Command::SetSchedulerConfig {
                config,
                check_index,
            } => self.set_scheduler_config(config, check_index)?,

            Command::SetQueues(config) => self.set_queues(*config)?,
            Command::DropDrainedQueues => self.drop_drained_queues(),
            Command::MoveJob { job, before } => self.move_job(&job, before.as_ref())?,
            Command::SetPriority { job, priority } => self.set_priority(&job, priority)?,
            Command::RecordSlack(amounts) => self.record_slack(&amounts),
            Command::RecordCheckpoint { pool, checkpoint } => {
                self.record_checkpoint(pool, checkpoint)?
            }
            Command::TimeOut(overdue) => self.time_out(&overdue),
            Command::SetClock(setting) => self.set_clock(*setting),
            Command::AdoptRevision(revision) => self.state.revision = revision,
            Command::Dispatch(command) => self.dispatch(*command)?,

            Command::BeginTerm(term) => self.begin_term(term),
            Command::Recover(inventory) => self.recover(*inventory)?,
            Command::EndRecovery => self.end_recovery(),
            Command::AdmitNodes(nodes) => self.admit_nodes(nodes)?,
            Command::ReleaseOrphans(ids) => self.release_orphans(&ids)?,

            Command::Plan(plan) => self.commit_plan(&plan, term)?,
            Command::Collect(collection) => self.collect(&collection),
        }
        Ok(())
    }
}

fn not_found(what: &str) -> Refusal {
    Refusal::NotFound(what.to_owned())
}
