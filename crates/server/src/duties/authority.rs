//! Gives a new cluster the authority that its servers are configured with, and keeps its key sealed with the current key.

use std::time::Duration;

use muster_api::transport::Authority;
use muster_model::trust::Signer;
use muster_model::variable::Key;
use muster_state::{Command, TrustCommand};
use tokio::time::sleep;

use super::Tools;

/// A write is refused while a server of an earlier release is a member, or the servers' keys differ.
const RETRY: Duration = Duration::from_secs(2);

pub(super) async fn run(tools: Tools) {
    while let Some(command) = next_command(&tools) {
        if tools.store.write(command).await.is_err() {
            sleep(RETRY).await;
        }
    }
}

fn next_command(Tools { store, config, .. }: &Tools) -> Option<Command> {
    let (state, keyring) = (store.state(), &config.keyring);
    let stored = state.trust().signer.as_ref();
    let (id, certificate, key) = match stored {
        Some(signer) => (
            signer.id.clone(),
            signer.certificate.clone(),
            keyring.open_authority(&state, signer)?,
        ),
        None => {
            let pair = config.initial_authority.as_ref()?;
            let own = Authority::open(pair).ok()?.certificate;
            if !config.transport.certificate()?.is_signed_by(&own.pem()) {
                tracing::warn!(
                    "server.authority_key_file is not used: it has not signed this server's certificate"
                );
                return None;
            }
            (own.id(), own.pem(), pair.key.clone())
        }
    };
    let Some(key) = keyring.seal_authority(&state, &id, &key) else {
        return Some(Command::OfferVariablesKey(Key(rand::random())));
    };
    let is_current = stored.is_some_and(|signer| signer.key.key == key.key);
    (!is_current).then(|| {
        Command::Trust(
            TrustCommand::Adopt(Signer {
                id,
                certificate,
                key,
            })
            .into(),
        )
    })
}
