//! What users and operators ask for, and the machines that they have.

use std::collections::BTreeMap;

use muster_jobspec::{Source, parse_queues};
use muster_model::deployment::{Cause, DeploymentStatus};
use muster_model::id::JobKey;
use muster_model::job::Job;
use muster_model::node::{DrainSpec, Fingerprint};
use muster_model::resources::{Resource, Resources};
use muster_model::scheduler_config::{Algorithm, SchedulerConfig};
use muster_model::time::Span;
use muster_state::{Command, DrainRequest, Registration, State};
use serde_json::{Value, json};

use super::clock::Clock;
use super::slurm;
use crate::fleet;

pub(super) const RACK: &str = "rack";
const SECOND: i64 = 1_000_000_000;
pub(super) struct CappedQueue {
    pub(super) queue: &'static str,
    /// In MHz for jobs and in millicores for pods, which the queues' settings make the same.
    pub(super) max: i64,
}

/// The queue that has a max while the faults last.
pub(super) const CAPPED: CappedQueue = CappedQueue {
    queue: "root.c",
    max: 1500,
};
pub(super) const QUEUES: [&str; 3] = ["root.a", "root.b", CAPPED.queue];
const SLURM_JOBS: [(&str, &str); 3] = [("mpi", "batch"), ("fold", "batch"), ("sweep", "batch")];
const JOBS: [(&str, &str); 9] = [
    ("train", "batch"),
    ("ring", "service"),
    ("web", "service"),
    ("api", "service"),
    ("db", "service"),
    ("crunch", "batch"),
    ("report", "batch"),
    ("cron", "batch"),
    ("daemon", "system"),
];

pub(super) fn machine(number: usize, is_spare: bool, clock: &mut Clock) -> Fingerprint {
    let mut machine = fleet::generated(u32::try_from(number + 1).unwrap_or(u32::MAX));
    let mut size = || match is_spare {
        true => 100_000,
        false => clock.pick(&[1000, 1500, 2500]),
    };
    machine.total = Resources::from_iter([
        (Resource::CPU, size()),
        (Resource::MEMORY, size()),
        (Resource::DISK, 1_000_000),
    ]);
    machine.name = format!("n{number}");
    let rack = if is_spare {
        "a"
    } else {
        clock.pick(&["a", "b"])
    };
    machine.meta = [(RACK.into(), rack.into())].into();
    machine
}

#[derive(Default)]
pub(super) struct Users {
    /// The last file of each job.
    files: BTreeMap<&'static str, Value>,
    edits: u32,
    pub(super) has_queues: bool,
    has_slurm: bool,
    has_lifted_the_cap: bool,
}

fn key(name: &str) -> JobKey {
    JobKey::new("default", name)
}

pub(super) fn stop(job: JobKey, purge: bool) -> Command {
    Command::StopJob {
        job,
        purge,
        no_shutdown_delay: false,
        eval_priority: None,
    }
}

pub(super) fn register(mut job: Job) -> Command {
    job.canonicalize();
    Command::RegisterJob(Registration::new(job))
}

/// Three leaves, whose guarantees may be more than the machines hold.
pub(super) fn set_queues(guarantees: [usize; 3], policy: &str, is_capped: bool) -> Option<Command> {
    let [a, b, c] = guarantees.map(|mhz| format!("guaranteed: {{vcore: {}m}}", mhz + 100));
    let cap = format!(", max: {{vcore: {}m}}", CAPPED.max);
    let cap = if is_capped { &cap } else { "" };
    let text = format!(
        "partitions: [{{queues: [{{name: root,
            properties: {{preemption.delay: 5s, reclaim.policy: {policy}}},
            queues: [{{name: default}}, {{name: a, resources: {{{a}}}}},
              {{name: b, resources: {{{b}}}}}, {{name: c, resources: {{{c}{cap}}}}}]}}]}}]\n\
        scheduler: {{mhz_per_core: 1000, launch_timeout: 60s, stop_timeout: 30s, max_backoff: 20s,
            excess_interval: 10s, excess_checks: 2}}"
    );
    let (config, _) = parse_queues(&Source::new("queues.yaml", text)).ok()?;
    Some(Command::SetQueues(Box::new(config)))
}

fn random_queues(clock: &mut Clock) -> Option<Command> {
    let guarantees = [2500, 2500, 1000].map(|most| clock.below(most));
    set_queues(guarantees, clock.pick(&["guarantee", "entitlement"]), true)
}

fn first_file(name: &str, kind: &str, clock: &mut Clock) -> Value {
    let task = json!({"Name": "t", "Driver": "raw_exec", "Config": {"command": "true"}});
    let group = json!({"Name": "g", "Tasks": [task]});
    let priority = clock.pick(&[10, 30, 50, 80]);
    let mut file = json!({"ID": name, "Type": kind, "Priority": priority, "TaskGroups": [group]});
    let group = &mut file["TaskGroups"][0];
    group["Tasks"][0]["Resources"] = resources(clock);
    if kind != "system" {
        group["Count"] = json!(1 + clock.below(4));
        group["ReschedulePolicy"] = json!({
            "Unlimited": true, "Attempts": 0, "Delay": 5 * SECOND, "DelayFunction": "constant",
        });
    }
    if ["train", "report", "fold"].contains(&name) && clock.one_in(2) {
        group["MaxRunDuration"] = json!(70 * SECOND);
    }
    let is_gang = ["train", "ring", "mpi"].contains(&name);
    if kind == "service" && !is_gang {
        group["Update"] = json!({
            "MinHealthyTime": SECOND, "HealthyDeadline": 30 * SECOND, "ProgressDeadline": 60 * SECOND,
            "MaxParallel": 1 + clock.below(3), "Canary": clock.pick(&[0, 0, 1]),
            "AutoRevert": clock.one_in(3),
        });
        if name == "db" {
            // A canary and a disconnected copy each give a name two disks, of which the job keeps one.
            group["Update"]["Canary"] = json!(0);
            group["EphemeralDisk"] =
                json!({"Sticky": true, "Migrate": !clock.one_in(3), "MigrateTimeout": 30 * SECOND});
        } else if clock.one_in(3) {
            group["Disconnect"] = json!({"LostAfter": 40 * SECOND});
        }
    }
    if is_gang {
        file["Gang"] = json!({});
    }
    if SLURM_JOBS.contains(&(name, kind)) {
        file["NodePool"] = json!(slurm::POOL);
    }
    if name == "cron" {
        file["Periodic"] = json!({"Spec": "* * * * *", "ProhibitOverlap": clock.one_in(2)});
    }
    file
}

fn resources(clock: &mut Clock) -> Value {
    json!({"CPU": 100 + 100 * clock.below(8), "MemoryMB": 100 + 100 * clock.below(8)})
}

impl Users {
    pub(super) fn new(has_slurm: bool) -> Self {
        Self {
            has_slurm,
            ..Self::default()
        }
    }

    /// A job's name and type.
    fn pick_job(&self, clock: &mut Clock) -> (&'static str, &'static str) {
        match self.has_slurm && clock.one_in(2) {
            true => clock.pick(&SLURM_JOBS),
            false => clock.pick(&JOBS),
        }
    }

    pub(super) fn set_up(&mut self, clock: &mut Clock) -> Vec<Command> {
        let mut config = SchedulerConfig::initial();
        config.scheduler_algorithm = clock.pick(&[Algorithm::Binpack, Algorithm::Spread]);
        config.preemption_config.service_scheduler_enabled = !clock.one_in(4);
        config.preemption_config.batch_scheduler_enabled = clock.one_in(2);
        let check_index = None;
        let mut commands = vec![Command::SetSchedulerConfig {
            config,
            check_index,
        }];
        self.has_queues = clock.one_in(2);
        commands.extend(self.has_queues.then(|| random_queues(clock)).flatten());
        commands.extend((0..3).filter_map(|_| self.edit(clock)));
        commands
    }

    /// Writes a job's file or changes one thing in it, and submits it.
    fn edit(&mut self, clock: &mut Clock) -> Option<Command> {
        let (name, kind) = self.pick_job(clock);
        let file = (self.files.entry(name)).or_insert_with(|| first_file(name, kind, clock));
        if self.has_queues && file["Queue"].is_null() {
            file["Queue"] = json!(clock.pick(&QUEUES));
        }
        let group = &mut file["TaskGroups"][0];
        self.edits += 1;
        match clock.below(10) {
            // Slurm chooses the machines.
            4 | 5 if SLURM_JOBS.contains(&(name, kind)) => {
                group["Tasks"][0]["Resources"] = resources(clock)
            }
            0 | 1 if kind != "system" => group["Count"] = json!(clock.below(5)),
            2 => group["Tasks"][0]["Resources"] = resources(clock),
            3 => group["Tasks"][0]["Env"] = json!({"EDIT": self.edits.to_string()}),
            4 => {
                let rule = json!({"LTarget": "${meta.rack}", "Operand": "=", "RTarget": "a"});
                group["Constraints"] = json!([rule]);
            }
            5 if kind != "system" => group["Constraints"] = json!([{"Operand": "distinct_hosts"}]),
            // Two jobs that want the same port can both have it on the spare machines.
            6 if ["web", "crunch"].contains(&name) => {
                group["Networks"] = json!([{"ReservedPorts": [{"Label": "http", "Value": 80}]}]);
            }
            7 => file["Priority"] = json!(clock.pick(&[10, 30, 50, 80])),
            _ => file["Meta"] = json!({"edit": self.edits.to_string()}),
        }
        Some(register(serde_json::from_value(file.clone()).ok()?))
    }

    /// Anything at all. It need not make sense at this moment.
    pub(super) fn random_command(&mut self, state: &State, clock: &mut Clock) -> Option<Command> {
        fn any<T>(all: impl Iterator<Item = T>, clock: &mut Clock) -> Option<T> {
            let mut all: Vec<_> = all.collect();
            (!all.is_empty()).then(|| all.swap_remove(clock.below(all.len())))
        }
        let job = key(self.pick_job(clock).0);
        let node = any(state.nodes(..), clock).map(|node| node.id());
        let active = state
            .deployments()
            .range(..)
            .filter(|deployment| deployment.status.is_active());
        let deployment = any(active, clock).map(|deployment| deployment.id);
        Some(match clock.below(25) {
            0 | 1 => stop(job, clock.one_in(2)),
            2 => Command::RevertJob {
                job,
                version: clock.below(3) as u64,
                only_from: None,
                membership: None,
            },
            3..=5 => Command::SetDrain(DrainRequest {
                node: node?,
                spec: (!clock.one_in(3)).then(|| DrainSpec {
                    deadline: Span::seconds(clock.pick(&[1, 30, 80])),
                    ignore_system_jobs: clock.one_in(2),
                }),
                mark_eligible: true,
                meta: BTreeMap::new(),
            }),
            6 => Command::SetEligibility {
                node: node?,
                eligible: clock.one_in(2),
            },
            7 => Command::StopAllocation {
                id: any(
                    state
                        .allocations()
                        .range(..)
                        .filter(|allocation| allocation.is_live()),
                    clock,
                )?
                .id(),
                no_shutdown_delay: false,
                reschedule: true,
            },
            8 | 9 => Command::PromoteDeployment {
                id: deployment?,
                groups: Vec::new(),
            },
            10 => Command::PauseDeployment {
                id: deployment?,
                paused: clock.one_in(2),
            },
            11 if clock.one_in(2) => Command::FailDeployment {
                id: deployment?,
                cause: Cause::Operator,
            },
            11 => Command::PurgeNode(node?),
            12 if self.has_queues => random_queues(clock)?,
            13 => Command::SetPriority {
                job,
                priority: clock.pick(&[10, 50, 80]),
            },
            14 => Command::ReleaseOrphans(vec![any(state.allocations().orphans(), clock)?.id()]),
            _ => self.edit(clock)?,
        })
    }

    /// What only an operator can do to let the cluster come to rest. Given room, that includes
    /// trying a failed rollout again.
    pub(super) fn tidy(&mut self, state: &State, has_room: bool) -> Vec<Command> {
        let mut commands = Vec::new();
        if self.has_queues && !std::mem::replace(&mut self.has_lifted_the_cap, true) {
            commands.extend(set_queues([1000, 500, 200], "entitlement", false));
        }
        let orphans = state.allocations().orphans();
        let orphans = orphans.filter(|orphan| orphan.is_kept_orphan());
        commands.extend(orphans.map(|orphan| Command::ReleaseOrphans(vec![orphan.id()])));
        for record in state.jobs(..).filter(|record| !record.job().is_stopped()) {
            if record.job().is_periodic() {
                commands.push(stop(record.key.clone(), false));
            }
            let Some(rollout) = super::judge::current_rollout(state, record) else {
                continue;
            };
            let (id, mut groups) = (rollout.id, rollout.groups.values());
            let is_promotable = groups.any(|group| {
                let wanted = group.desired_canaries as usize;
                wanted > 0 && !group.promoted && state.healthy_canaries(group) >= wanted
            });
            match rollout.status {
                DeploymentStatus::Paused => {
                    commands.push(Command::PauseDeployment { id, paused: false })
                }
                DeploymentStatus::Running if is_promotable => {
                    let groups = Vec::new();
                    commands.push(Command::PromoteDeployment { id, groups });
                }
                DeploymentStatus::Failed if has_room => {
                    self.edits += 1;
                    let mut job = Job::clone(record.job());
                    job.meta.insert("retry".into(), self.edits.to_string());
                    commands.push(register(job));
                }
                _ => {}
            }
        }
        commands
    }

    pub(super) fn describe(&self, command: &Command) -> String {
        match command {
            Command::RegisterJob(Registration { job, .. }) => {
                let group = &job.groups[0];
                let (count, priority) = (group.count(), job.priority());
                format!(
                    "RegisterJob {}, count {count}, priority {priority}",
                    job.key().id()
                )
            }
            Command::RegisterNode { fingerprint, .. } => {
                format!("RegisterNode {}", fingerprint.name)
            }
            Command::ReportAllocations(_) => "ReportAllocations".into(),
            Command::Recover(inventory) => format!("Recover {}", inventory.node.short()),
            Command::Dispatch(command) => super::describe::dispatch(command),
            Command::RecordCheckpoint { .. } => "RecordCheckpoint".into(),
            Command::Plan(_) => "Plan".into(),
            Command::SetQueues(_) => "SetQueues".into(),
            other => format!("{other:?}").chars().take(160).collect(),
        }
    }
}
