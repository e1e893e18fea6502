//! Sets up access control as a term begins, before any request is answered.

use muster_model::acl::Token;
use muster_model::id::AccessorId;
use muster_state::{AccessCommand, Command};

use super::Tools;
use crate::clock::now;

/// If a write fails, so does the term, and the next leader makes it.
pub(super) async fn run(Tools { store, config, .. }: Tools) {
    config.learn_acls(&store);
    if !config.has_acls(&store.state()) {
        return;
    }
    if !store.state().access().is_recorded_as_enabled() {
        let command = AccessCommand::SetEnabled(true);
        store.write(Command::Access(Box::new(command))).await.ok();
    }
    // Without this token, a new cluster belongs to whoever asks for a bootstrap first.
    if let Some(hash) = config.acl.initial_token
        && store.state().access().check_reset(None).is_ok()
    {
        let token = Token::bootstrap(AccessorId::from_bits(rand::random()), hash, now());
        let command = AccessCommand::Bootstrap { token, reset: None };
        store.write(Command::Access(Box::new(command))).await.ok();
    }
}
