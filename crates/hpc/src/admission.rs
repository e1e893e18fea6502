//! What a job cannot ask of any batch system, because that picks the nodes.

use muster_backend::Findings;
use muster_model::job::{Constraint, Job, JobType, TaskGroup};

/// `check_batch` adds what one pool has against the job. It is called only for a batch job.
pub(crate) fn check(job: &Job, check_batch: impl FnOnce() -> Findings) -> Findings {
    let (mut errors, mut warnings) = (cannot_work(job), ignored_preferences(job));
    if job.job_type() == JobType::Batch {
        let found = check_batch();
        errors.extend(found.errors);
        warnings.extend(found.warnings);
    }
    Findings { errors, warnings }
}

/// What only muster's own placement could keep to.
fn cannot_work(job: &Job) -> Vec<String> {
    let mut found = Vec::new();
    if job.job_type() != JobType::Batch {
        let given = job.job_type();
        found.push(format!("type must be \"batch\", not \"{given}\""));
    }
    if job.revocable {
        found.push("revocable cannot be used, as idle CPU is not measured there".to_owned());
    }
    if job.gang_domain().is_some() {
        found.push("gang.within cannot be used, as the batch system picks the nodes".to_owned());
    }
    found.extend(constraints(job, "", &job.constraints));
    for group in &job.groups {
        let place = format!("group {:?}: ", group.name());
        found.extend(constraints(job, &place, &group.constraints));
        for task in &group.tasks {
            let place = format!("group {:?}, task {:?}: ", group.name(), task.name);
            found.extend(constraints(job, &place, &task.constraints));
            for device in &task.resources().devices {
                let problem = if !device.is_for_gpus() {
                    "only GPUs can be asked for"
                } else if device.fraction.is_some_and(|fraction| fraction < 1.0) {
                    "fraction cannot be used, as GPUs are given out whole"
                } else if !device.constraints.is_empty() {
                    "constraint cannot be used; set hpc.gpu_type"
                } else {
                    continue;
                };
                found.push(format!("{place}device {:?}: {problem}", device.name));
            }
        }
    }
    found
}

fn constraints(job: &Job, place: &str, constraints: &[Constraint]) -> Vec<String> {
    let is_alone = job
        .groups
        .iter()
        .map(|group| u64::from(group.count()))
        .sum::<u64>()
        <= 1;
    let always_holds = |rule: &&Constraint| match rule.operator.as_str() {
        // Each rank has a node to itself.
        "distinct_hosts" => job.is_gang() || is_alone || rule.value == "false",
        "=" | "==" | "is" => rule.attribute == "${attr.kernel.name}" && rule.value == "linux",
        _ => false,
    };
    let broken = constraints
        .iter()
        .filter(|rule| !always_holds(rule))
        .map(|rule| {
            let text = format!("{} {} {}", rule.attribute, rule.operator, rule.value);
            format!(
                "{place}constraint {} cannot be kept, as the batch system picks the nodes; \
             ask it through hpc.options",
                text.trim()
            )
        });
    broken.collect()
}

/// A job can do without its preferences, so they draw only a warning.
fn ignored_preferences(job: &Job) -> Vec<String> {
    let any_group = |has: fn(&TaskGroup) -> bool| job.groups.iter().any(has);
    let has_affinity = |group: &TaskGroup| {
        let mut devices = group
            .tasks
            .iter()
            .flat_map(|task| &task.resources().devices);
        !group.affinities.is_empty()
            || group.tasks.iter().any(|task| !task.affinities.is_empty())
            || devices.any(|device| !device.affinities.is_empty())
    };
    let settings = [
        (
            "datacenters",
            job.datacenters.iter().all(|name| name != "*"),
        ),
        (
            "affinity",
            !job.affinities.is_empty() || any_group(has_affinity),
        ),
        (
            "spread",
            !job.spreads.is_empty() || any_group(|group| !group.spreads.is_empty()),
        ),
    ];
    let given = settings.into_iter().filter(|(_, is_given)| *is_given);
    let said =
        given.map(|(name, _)| format!("{name} has no effect, as the batch system picks the nodes"));
    said.collect()
}
