//! What copies of different workloads have to share in order to fit in the same room.

use muster_model::resources::Resources;

use crate::workload::Shape;

/// It leaves out the filters, which say where a copy may go at all.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Signature {
    demand: Resources,
    cores: Vec<usize>,
    /// Each one's number, its host network, and whether it may be shared.
    ports: Vec<(u16, String, bool)>,
    /// A count and a share. A filter says of which devices.
    devices: Option<(usize, u16)>,
}

impl Signature {
    /// `None` if whether a copy fits depends on where other runs are, or would take more to say.
    pub(crate) fn of(shape: &Shape) -> Option<Self> {
        let is_simple =
            shape.profile().is_none() && shape.distinct.is_empty() && shape.devices.len() <= 1;
        is_simple.then(|| Self {
            demand: shape.template.demand.clone(),
            cores: shape.cores.iter().map(|cores| cores.count).collect(),
            ports: (shape.ports.iter())
                .map(|port| (port.number, port.host_network.clone(), port.is_shared))
                .collect(),
            devices: (shape.devices.first()).map(|devices| (devices.count, devices.share)),
        })
    }
}
