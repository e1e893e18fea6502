//! What copies of different jobs have to share in order to fit in the same room.

use muster_model::resources::Resources;

use crate::shape::Shape;

/// It leaves out the filters, which say where a copy may go at all.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Likeness {
    demand: Resources,
    cores: Vec<usize>,
    /// Each one's number, its host network, and whether it may be shared.
    ports: Vec<(u16, String, bool)>,
    /// A count and a share. A filter says of which devices.
    devices: Option<(usize, u16)>,
}

impl Likeness {
    /// `None` if whether a copy fits depends on where other runs are, or would take more to say.
    pub(crate) fn of(shape: &Shape) -> Option<Self> {
        let is_simple =
            shape.profile.is_none() && shape.distinct.is_empty() && shape.devices.len() <= 1;
        let ports = shape.ports.iter().map(|it| &it.port);
        is_simple.then(|| Self {
            demand: shape.demand.clone(),
            cores: shape.cores.iter().map(|it| it.count).collect(),
            ports: ports
                .map(|it| (it.number(), it.host_network.clone(), it.ignore_collision))
                .collect(),
            devices: shape.devices.first().map(|it| (it.count, it.share)),
        })
    }
}
