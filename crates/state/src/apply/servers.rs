//! What the state holds about the servers themselves.

use std::sync::Arc;

use muster_model::Index;
use muster_model::autopilot::AutopilotConfig;
use muster_model::node::Node;

use super::Transaction;
use crate::{Change, Refusal, TrustCommand};

impl Transaction<'_> {
    pub(super) fn change_trust(&mut self, command: TrustCommand) -> Result<(), Refusal> {
        let is_news = command.concerns_agents();
        let shut_out: Vec<_> = match &command {
            TrustCommand::Revoke { agent, .. } => self
                .state
                .nodes_named(agent)
                .map(|node| Node::clone(node))
                .collect(),
            _ => Vec::new(),
        };
        command.apply(Arc::make_mut(&mut self.state.trust))?;
        for mut node in shut_out {
            // So that it can no longer sign its tasks' tokens.
            node.secret_hash = node.secret_hash.redacted();
            self.put_node(node);
        }
        self.changes.extend(is_news.then_some(Change::Trust));
        Ok(())
    }

    pub(super) fn set_autopilot_config(
        &mut self,
        config: AutopilotConfig,
        check_index: Option<Index>,
    ) -> Result<(), Refusal> {
        let present = self
            .state
            .autopilot
            .config
            .map_or(0, |config| config.modify_index);
        if check_index.is_some_and(|index| index != present) {
            return Err(Refusal::Invalid(format!("its modify index is {present}")));
        }
        let modify_index = self.state.index;
        self.state.autopilot.config = Some(AutopilotConfig {
            modify_index,
            ..config
        });
        Ok(())
    }
}
