//! What one copy of a group needs and prefers, gathered from its job, the group and its tasks.

use std::sync::Arc;

use muster_model::guest::Guest;
use muster_model::job::{Constraint, Hook, Job, Network, Port, Spread, Task, TaskGroup};
use muster_model::resources::{Resource, Resources};
use muster_model::rules::{Profile, Shared};

use crate::fleet::{Comparison, DeviceRule, DeviceSelector, DeviceTest, Filter};

pub(crate) struct Shape {
    pub(crate) job: Arc<Job>,
    /// The group's position in the job.
    pub(crate) group: usize,
    pub(crate) demand: Resources,
    /// Static ports come first, so that no dynamic one takes their number.
    pub(crate) ports: Vec<PortAsk>,
    pub(crate) cores: Vec<CoreAsk>,
    pub(crate) devices: Vec<DeviceAsk>,
    /// In the order in which they get the blame.
    pub(crate) filters: Vec<Filter>,
    pub(crate) distinct: Vec<Distinct>,
    /// With weights whose magnitudes sum to one.
    pub(crate) affinities: Vec<(Filter, f32)>,
    pub(crate) spreads: Vec<Spread>,
    pub(crate) profile: Option<Shared<Profile>>,
    pub(crate) guest: Option<Arc<Guest>>,
}

pub(crate) struct PortAsk {
    pub(crate) port: Port,
    /// The task whose own `network` block asks for it.
    pub(crate) task: Option<String>,
}

pub(crate) struct CoreAsk {
    pub(crate) task: String,
    pub(crate) count: usize,
}

pub(crate) struct DeviceAsk {
    pub(crate) task: String,
    pub(crate) count: usize,
    /// How much of each, in thousandths.
    pub(crate) share: u16,
    pub(crate) selector: DeviceSelector,
    pub(crate) affinities: Vec<(DeviceTest, f32)>,
}

/// At most `limit` live runs on each host, or for each value of a property.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Distinct {
    /// `None` for `distinct_hosts`.
    pub(crate) property: Option<String>,
    pub(crate) limit: u32,
    /// Counts the runs of all the job's groups, not only of this one.
    pub(crate) whole_job: bool,
}

impl Shape {
    pub(crate) fn of(job: &Arc<Job>, position: usize) -> Self {
        Self::of_copy(job, position, 0)
    }

    /// Whether each copy needs a shape of its own, which [`Self::of_copy`] gives.
    pub(crate) fn differs_by_copy(&self) -> bool {
        self.task_group()
            .volumes
            .values()
            .any(|volume| volume.per_alloc)
    }

    pub(crate) fn of_copy(job: &Arc<Job>, position: usize, index: u32) -> Self {
        let group = &job.groups[position];
        let cores = group
            .tasks
            .iter()
            .filter(|task| task.resources().cores() > 0);
        let mut shape = Self {
            job: job.clone(),
            group: position,
            demand: demand(job, group),
            ports: ports(group),
            cores: cores
                .map(|task| CoreAsk {
                    task: task.name.clone(),
                    count: task.resources().cores() as usize,
                })
                .collect(),
            devices: Vec::new(),
            filters: vec![
                Filter::Pool(job.pool().to_owned()),
                Filter::Datacenters(job.datacenters.clone()),
            ],
            distinct: Vec::new(),
            affinities: affinities(job, group),
            spreads: job.spreads.iter().chain(&group.spreads).cloned().collect(),
            profile: None,
            guest: None,
        };
        shape.add_rules(job, group, index);
        group.tasks.iter().for_each(|task| shape.add_devices(task));
        shape
    }

    /// For the nodes of an outside system. The job gives only the pool and a group.
    pub(crate) fn of_guest(job: &Arc<Job>, demand: Resources, profile: &Shared<Profile>) -> Self {
        Self {
            job: job.clone(),
            group: 0,
            demand,
            ports: Vec::new(),
            cores: Vec::new(),
            devices: Vec::new(),
            filters: Filter::of_guest(job.pool(), profile),
            distinct: Vec::new(),
            affinities: Vec::new(),
            spreads: Vec::new(),
            profile: Some(profile.clone()),
            guest: None,
        }
    }

    pub(crate) fn task_group(&self) -> &TaskGroup {
        &self.job.groups[self.group]
    }

    /// Whether a copy holds particular things on its node, and not only quantities.
    pub(crate) fn needs_grant(&self) -> bool {
        !(self.ports.is_empty() && self.cores.is_empty() && self.devices.is_empty())
    }

    fn add_rules(&mut self, job: &Job, group: &TaskGroup, index: u32) {
        job.constraints
            .iter()
            .for_each(|constraint| self.add_constraint(constraint, true));
        group
            .tasks
            .iter()
            .for_each(|task| self.add_filter(Filter::Driver(task.driver.clone())));
        for constraint in group
            .constraints
            .iter()
            .chain(group.tasks.iter().flat_map(|task| &task.constraints))
        {
            self.add_constraint(constraint, false);
        }
        if let Some(network) = group.own_network() {
            self.add_filter(Filter::Network(network.mode.clone()));
        }
        for volume in group.volumes.values() {
            self.add_filter(Filter::HostVolume {
                name: if volume.per_alloc {
                    format!("{}[{index}]", volume.source)
                } else {
                    volume.source.clone()
                },
                writable: !volume.read_only,
            });
        }
        for port in networks(group).flat_map(|(_, network)| network.ports()) {
            self.add_filter(Filter::HostNetwork {
                name: port.host_network.clone(),
                port: port.label.clone(),
            });
        }
    }

    fn add_constraint(
        &mut self,
        Constraint {
            attribute,
            value,
            operator,
        }: &Constraint,
        whole_job: bool,
    ) {
        match operator.as_str() {
            "distinct_hosts" if ["false", "0", "f"].contains(&&*value.to_lowercase()) => (),
            "distinct_hosts" => self.distinct.push(Distinct {
                property: None,
                limit: 1,
                whole_job,
            }),
            "distinct_property" => {
                let (property, limit) = (Some(attribute.clone()), value.parse().unwrap_or(1));
                self.distinct.push(Distinct {
                    property,
                    limit,
                    whole_job,
                });
            }
            _ => self.add_filter(Filter::Constraint(Comparison::new(
                attribute, operator, value,
            ))),
        }
    }

    fn add_filter(&mut self, filter: Filter) {
        if !self.filters.contains(&filter) {
            self.filters.push(filter);
        }
    }

    fn add_devices(&mut self, task: &Task) {
        for request in &task.resources().devices {
            let rule = DeviceRule::of(request);
            let affinities = request.affinities.iter().map(|affinity| {
                let comparison =
                    Comparison::new(&affinity.attribute, &affinity.operator, &affinity.value);
                (DeviceTest::new(comparison), f32::from(affinity.weight()))
            });
            self.devices.push(DeviceAsk {
                task: task.name.clone(),
                count: rule.count as usize,
                share: request.share(),
                selector: rule.compile(),
                affinities: affinities.collect(),
            });
            self.add_filter(Filter::Devices(rule));
        }
    }
}

fn demand(job: &Job, group: &TaskGroup) -> Resources {
    let cpu = if job.revocable {
        Resource::SLACK
    } else {
        Resource::CPU
    };
    [
        (cpu, peak(group, |task| task.resources().cpu())),
        (
            Resource::MEMORY,
            peak(group, |task| {
                task.resources().memory_mb() + task.resources().secrets_mb()
            }),
        ),
        (Resource::DISK, group.ephemeral_disk().size_mb()),
        (
            Resource::BANDWIDTH,
            networks(group).map(|(_, network)| network.mbits()).sum(),
        ),
    ]
    .into_iter()
    .collect()
}

/// The most that a group's tasks need at one time: those of its largest phase. Prestart sidecars
/// run beside all but the poststop tasks.
fn peak(group: &TaskGroup, need: impl Fn(&Task) -> i64) -> i64 {
    let (mut throughout, mut before, mut main, mut after) = (0, 0, 0, 0);
    for task in &group.tasks {
        let sidecar = task
            .lifecycle
            .as_ref()
            .is_some_and(|lifecycle| lifecycle.sidecar);
        *match task.hook() {
            Some(Hook::Prestart) if sidecar => &mut throughout,
            Some(Hook::Prestart) => &mut before,
            Some(Hook::Poststart) | None => &mut main,
            Some(Hook::Poststop) => &mut after,
        } += need(task);
    }
    (throughout + before.max(main)).max(after)
}

fn networks(group: &TaskGroup) -> impl Iterator<Item = (Option<&Task>, &Network)> {
    let of_tasks = group.tasks.iter().flat_map(|task| {
        task.resources()
            .networks
            .iter()
            .map(move |network| (Some(task), network))
    });
    group
        .networks
        .iter()
        .map(|network| (None, network))
        .chain(of_tasks)
}

fn ports(group: &TaskGroup) -> Vec<PortAsk> {
    let mut ports = Vec::new();
    for (task, network) in networks(group) {
        let task = task.map(|task| &task.name);
        ports.extend(network.ports().map(|port| PortAsk {
            port: port.clone(),
            task: task.cloned(),
        }));
    }
    ports.sort_by_key(|ask| ask.port.number() == 0);
    ports
}

fn affinities(job: &Job, group: &TaskGroup) -> Vec<(Filter, f32)> {
    let all = job
        .affinities
        .iter()
        .chain(&group.affinities)
        .chain(group.tasks.iter().flat_map(|task| &task.affinities));
    let total: f32 = all
        .clone()
        .map(|affinity| f32::from(affinity.weight()).abs())
        .sum();
    all.map(|affinity| {
        let comparison = Comparison::new(&affinity.attribute, &affinity.operator, &affinity.value);
        (
            Filter::Constraint(comparison),
            f32::from(affinity.weight()) / total.max(1.0),
        )
    })
    .collect()
}
