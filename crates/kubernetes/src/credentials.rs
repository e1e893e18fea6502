//! Reading the address of the API server, and the credentials for it.

use std::io;
use std::path::PathBuf;

use futures::FutureExt;
use kube::Config;
use kube::config::{InClusterError, KubeConfigOptions, Kubeconfig, KubeconfigError};

use crate::settings::Settings;

#[derive(Debug, thiserror::Error)]
pub enum CredentialsError {
    #[error("there is no kubeconfig, and muster is in no pod: {0}")]
    NotInPod(#[source] InClusterError),
    #[error("{}: {source}", path.display())]
    Unreadable { path: PathBuf, source: io::Error },
    /// The parser's own error is dropped, because it quotes the file, which holds secrets.
    #[error("{} is not a kubeconfig", .0.display())]
    Malformed(PathBuf),
    #[error(transparent)]
    Context(#[from] KubeconfigError),
    #[error(transparent)]
    Client(Box<kube::Error>),
}

/// Reads the credentials, and contacts nobody.
pub fn check_credentials(settings: &Settings) -> Result<(), CredentialsError> {
    load(settings).now_or_never().transpose().map(drop)
}

pub(crate) async fn load(settings: &Settings) -> Result<Config, CredentialsError> {
    let Some(path) = settings.kubeconfig.clone() else {
        return Config::incluster().map_err(CredentialsError::NotInPod);
    };
    let file = Kubeconfig::read_from(&path).map_err(|error| match error {
        KubeconfigError::ReadConfig(source, _) => CredentialsError::Unreadable { path, source },
        _ => CredentialsError::Malformed(path),
    })?;
    let options = KubeConfigOptions {
        context: settings.context.clone(),
        ..KubeConfigOptions::default()
    };
    Ok(Config::from_custom_kubeconfig(file, &options).await?)
}
