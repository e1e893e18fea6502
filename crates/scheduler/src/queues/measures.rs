//! What queues count: six resources always, and a few more that limits may name.

use muster_model::queue::{MAX_EXTENDED_RESOURCES, QueueConfig, Quota};
use muster_model::resources::Resource;

use super::Amounts;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Measure {
    Vcore,
    Memory,
    Gpu,
    Disk,
    Slack,
    Pods,
    /// Only guests ask for these. [`Names`] says what they are.
    Extended1,
    Extended2,
    Extended3,
    Extended4,
}

const STANDARD: [Resource; 6] = [
    Resource::VCORE,
    Resource::MEMORY,
    Resource::GPU,
    Resource::DISK,
    Resource::SLACK,
    Resource::PODS,
];

impl Measure {
    pub(crate) const ALL: [Self; STANDARD.len() + MAX_EXTENDED_RESOURCES] = [
        Self::Vcore,
        Self::Memory,
        Self::Gpu,
        Self::Disk,
        Self::Slack,
        Self::Pods,
        Self::Extended1,
        Self::Extended2,
        Self::Extended3,
        Self::Extended4,
    ];
}

/// The resource that each measure in use stands for. By default, only the six.
#[derive(Clone)]
pub(crate) struct Names(Vec<Resource>);

impl Default for Names {
    fn default() -> Self {
        Self(STANDARD.into())
    }
}

impl Names {
    /// Those of a file's limits, and then as many of `earlier` as there is room for.
    pub(super) fn of(config: &QueueConfig, earlier: &Self) -> Self {
        let written = config.partitions.iter().flat_map(|it| it.queues.values());
        let queues = written.flat_map(|it| [it].into_iter().chain(it.child_template.as_deref()));
        let quotas = queues.flat_map(|it| {
            let limits = it.limits.iter().map(|limit| &limit.max);
            [&it.max, &it.guaranteed].into_iter().chain(limits)
        });
        let mut names = Self::default();
        names.adopt(quotas.flat_map(Quota::keys).chain(&earlier.0));
        names
    }

    /// Says whether any was new, and there was room for it.
    pub(super) fn adopt<'a>(&mut self, resources: impl Iterator<Item = &'a Resource>) -> bool {
        let before = self.0.len();
        for resource in resources {
            if self.0.len() < Measure::ALL.len() && self.measure(resource).is_none() {
                self.0.push(resource.clone());
            }
        }
        self.0.len() > before
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Measure, &Resource)> {
        Measure::ALL.into_iter().zip(&self.0)
    }

    /// `None` for a measure that is not in use.
    pub(crate) fn resource(&self, measure: Measure) -> Option<&Resource> {
        self.0.get(measure as usize)
    }

    /// What a resource of a queue or of a node counts as.
    pub(crate) fn measure(&self, resource: &Resource) -> Option<Measure> {
        let found = self.iter().find(|(_, it)| *it == resource);
        (found.map(|(measure, _)| measure))
            .or((*resource == Resource::CPU).then_some(Measure::Vcore))
    }

    pub(crate) fn quota(&self, amounts: impl Iterator<Item = (Measure, i128)>) -> Quota {
        let each = amounts.filter_map(|(measure, amount)| {
            let amount = amount.try_into().unwrap_or(i64::MAX);
            Some((self.resource(measure)?.clone(), amount))
        });
        each.collect()
    }

    /// Leaves out the count of runs, which is of interest only where a queue limits it.
    pub(crate) fn usage(&self, amounts: Amounts) -> Quota {
        self.quota(amounts.positive().filter(|(it, _)| *it != Measure::Pods))
    }

    /// Such as `1.5Gi memory`.
    pub(crate) fn show(&self, measure: Measure, amount: i128) -> String {
        muster_model::queue::quantity::show_all(&self.quota([(measure, amount)].into_iter()))
    }
}
