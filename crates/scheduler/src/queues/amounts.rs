//! Quantities in the queues' units.

use std::ops::{Add, AddAssign, Index, IndexMut, Mul, Sub};

use muster_model::guest::Guest;
use muster_model::job::{TaskGroup, WHOLE_DEVICE};
use muster_model::node::Fingerprint;
use muster_model::queue::Quota;
use muster_model::resources::{GPU_KIND, Resource, Resources};

use super::{Measure, Names, Queues};

const MEBIBYTE: i128 = 1 << 20;
const MILLI: i128 = 1000;

/// Something for each measure.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Each<T>([T; Measure::ALL.len()]);

/// Wide enough that no sum of valid requests overflows.
pub(crate) type Amounts = Each<i128>;
pub(crate) type Bounds = Each<Option<i128>>;

impl<T: Copy> Each<T> {
    pub(crate) fn from_fn(value: impl FnMut(Measure) -> T) -> Self {
        Self(Measure::ALL.map(value))
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Measure, T)> + use<T> {
        Measure::ALL.into_iter().zip(self.0)
    }
}

impl Bounds {
    pub(crate) fn of(quota: &Quota, names: &Names) -> Self {
        Self::from_fn(|measure| quota.get(names.resource(measure)?).copied().map(i128::from))
    }

    pub(crate) fn set(&self) -> impl Iterator<Item = (Measure, i128)> + use<> {
        self.iter().filter_map(|(it, bound)| Some((it, bound?)))
    }
}

impl Amounts {
    /// What one copy of a group counts as, given its demand on a node.
    pub(crate) fn of_copy(group: &TaskGroup, demand: &Resources, mhz_per_core: i64) -> Self {
        let mut amounts = Self::of_resources(|resource| demand.get(resource), mhz_per_core);
        for resources in group.tasks.iter().map(|task| task.resources()) {
            amounts[Measure::Vcore] += i128::from(resources.cores()) * MILLI;
            for device in resources.devices.iter().filter(|it| it.is_for_gpus()) {
                amounts[Measure::Gpu] += i128::from(device.count()) * i128::from(device.share());
            }
        }
        amounts[Measure::Pods] = 1;
        amounts
    }

    /// Guests and their nodes count in the queues' own units.
    pub(crate) fn of_guest(amounts: &Resources, names: &Names) -> Self {
        let mut sum = Self::default();
        for (resource, amount) in amounts.iter() {
            if let Some(measure) = names.measure(resource) {
                sum[measure] += i128::from(amount.max(0));
            }
        }
        sum
    }

    /// What one copy counts as. A foreign run is in no queue.
    pub(crate) fn of_shape(
        (group, demand): (&TaskGroup, &Resources),
        guest: Option<&Guest>,
        queues: &Queues,
    ) -> Self {
        match guest {
            None => Self::of_copy(group, demand, queues.settings().mhz_per_core),
            Some(Guest { app: None, .. }) => Self::default(),
            Some(guest) => Self::of_guest(&guest.request, &queues.names),
        }
    }

    /// What a node adds to its partition.
    pub(crate) fn of_node(node: &Fingerprint, slack: i64, mhz_per_core: i64) -> Self {
        let usable = |resource: &Resource| match *resource == Resource::SLACK {
            true => slack,
            false => node.usable(resource),
        };
        let mut amounts = Self::of_resources(usable, mhz_per_core);
        let gpus = node.devices.iter().filter(|it| it.model.kind == GPU_KIND);
        let healthy = gpus.flat_map(|it| &it.instances).filter(|it| it.healthy);
        amounts[Measure::Gpu] = healthy.map(|_| i128::from(WHOLE_DEVICE)).sum();
        if let Some(capacity) = node.partition.as_ref().map(|it| it.capacity) {
            amounts[Measure::Vcore] = i128::from(capacity.cpus) * MILLI;
            amounts[Measure::Memory] = i128::from(capacity.memory_mb) * MEBIBYTE;
            amounts[Measure::Gpu] = i128::from(capacity.gpus) * i128::from(WHOLE_DEVICE);
        }
        // Nodes set no limit on their number of runs.
        amounts[Measure::Pods] = u32::MAX.into();
        amounts
    }

    /// Rounds down, so that runs never count for more than the node that they fill.
    pub(crate) fn of_resources(amount: impl Fn(&Resource) -> i64, mhz_per_core: i64) -> Self {
        let cores =
            |resource| i128::from(amount(resource)) * MILLI / i128::from(mhz_per_core.max(1));
        Self::from_fn(|measure| match measure {
            Measure::Vcore => cores(&Resource::CPU),
            Measure::Slack => cores(&Resource::SLACK),
            Measure::Memory => i128::from(amount(&Resource::MEMORY)) * MEBIBYTE,
            Measure::Disk => i128::from(amount(&Resource::DISK)) * MEBIBYTE,
            _ => 0,
        })
    }

    /// The measures of which there is some.
    pub(crate) fn positive(&self) -> impl Iterator<Item = (Measure, i128)> + use<> {
        self.iter().filter(|(_, amount)| *amount > 0)
    }

    /// The largest fraction that any amount is of `whole`'s.
    pub(crate) fn dominant(&self, whole: &Self) -> f64 {
        let fractions = (self.positive()).map(|(it, amount)| amount as f64 / whole[it] as f64);
        fractions.fold(0.0, f64::max)
    }

    /// How many times `size` fits in.
    pub(crate) fn copies_of(&self, size: &Self) -> i128 {
        let counts = size.positive().map(|(it, amount)| self[it].max(0) / amount);
        counts.min().unwrap_or(i128::MAX)
    }
}

impl<T> Index<Measure> for Each<T> {
    type Output = T;

    fn index(&self, measure: Measure) -> &T {
        &self.0[measure as usize]
    }
}

impl<T> IndexMut<Measure> for Each<T> {
    fn index_mut(&mut self, measure: Measure) -> &mut T {
        &mut self.0[measure as usize]
    }
}

impl AddAssign for Amounts {
    fn add_assign(&mut self, other: Self) {
        for (own, added) in self.0.iter_mut().zip(other.0) {
            *own += added;
        }
    }
}

impl Add for Amounts {
    type Output = Self;

    fn add(mut self, other: Self) -> Self {
        self += other;
        self
    }
}

impl Sub for Amounts {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self::from_fn(|measure| self[measure] - other[measure])
    }
}

impl Mul<i128> for Amounts {
    type Output = Self;

    fn mul(self, times: i128) -> Self {
        Self(self.0.map(|amount| amount * times))
    }
}
