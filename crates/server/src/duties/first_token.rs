//! Gives a new cluster the management token that its configuration names.
//!
//! Otherwise the cluster would belong to whoever asked for a bootstrap first.

use muster_model::acl::Token;
use muster_model::id::AccessorId;
use muster_state::{AccessCommand, Command};

use super::Tools;
use crate::store::now;

pub(super) async fn run(Tools { store, config, .. }: Tools) {
    if let Some(hash) = config.acl.initial_token.filter(|_| config.acl.enabled)
        && store.state().access().check_reset(None).is_ok()
    {
        let token = Token::bootstrap(AccessorId::from_bits(rand::random()), hash, now());
        let command = AccessCommand::Bootstrap { token, reset: None };
        // If this fails, it has been done already or the next leader will do it.
        store.write(Command::Access(Box::new(command))).await.ok();
    }
}
