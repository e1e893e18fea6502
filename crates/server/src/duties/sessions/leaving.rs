//! A node that drains itself before it shuts down, and comes back.

use muster_api::link::ToNode;
use muster_model::node::{DrainSpec, Node};
use muster_state::{Command, DrainRequest};

use super::{End, Session};

/// In the meta of a drain that a node has asked for.
const MARK: (&str, &str) = ("message", "shutdown");

fn has_drained_itself(node: &Node) -> bool {
    let last = node.last_drain.as_ref();
    last.is_some_and(|drain| {
        drain
            .meta
            .get(MARK.0)
            .is_some_and(|message| message == MARK.1)
    })
}

impl Session<'_> {
    /// A drain that is under way is left as it is.
    pub(super) async fn leave(&mut self, spec: DrainSpec) -> Result<ToNode, End> {
        let (store, id) = (&self.shared.tools.store, self.node());
        let node = store.state().node(id).cloned().ok_or(End::Unregistered)?;
        if self.was_eligible.is_none() && node.drain.is_none() {
            let meta = [(MARK.0.into(), MARK.1.into())].into();
            store
                .write(Command::SetDrain(DrainRequest {
                    node: id,
                    spec: Some(spec),
                    mark_eligible: false,
                    meta,
                }))
                .await?;
        }
        let state = store.state();
        let is_done = state.node(id).is_none_or(|node| node.drain.is_none())
            && state
                .allocations()
                .on_node(id)
                .all(|run| run.is_wanted() || run.has_ended());
        Ok(ToNode::Leaving {
            was_eligible: *self.was_eligible.get_or_insert(node.eligible),
            is_done,
        })
    }

    /// Unless an operator has drained the node since.
    pub(super) async fn readmit(&mut self) -> Result<ToNode, End> {
        let (store, node) = (&self.shared.tools.store, self.node());
        if store
            .state()
            .node(node)
            .is_some_and(|known| has_drained_itself(known))
        {
            let request = DrainRequest {
                node,
                spec: None,
                mark_eligible: true,
                meta: [].into(),
            };
            store.write(Command::SetDrain(request)).await?;
        }
        Ok(ToNode::Returned)
    }
}
