//! The agent's certificates: loading them, and loading them again on SIGHUP.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use miette::{IntoDiagnostic, Result, WrapErr, ensure};
use muster_api::transport::{Credentials, Role, Transport};

use super::config::Settings;

const DAY: Duration = Duration::from_hours(24);
const NOTICE_DAYS: u32 = 30;

pub(super) struct Tls {
    credentials: Option<Arc<Credentials>>,
    http: bool,
    rpc: bool,
}

impl Tls {
    pub(super) fn load(settings: &Settings) -> Result<Self> {
        let tls = &settings.security.tls;
        let role = match settings.runs_server {
            true => Role::Server,
            false => Role::Client,
        };
        let load = || Credentials::load(tls, role, &settings.server.region);
        let credentials = (tls.http || tls.rpc).then(load).transpose();
        let credentials = credentials
            .into_diagnostic()
            .wrap_err("cannot set up TLS")?;
        Ok(Self {
            credentials: credentials.map(Arc::new),
            http: tls.http,
            rpc: tls.rpc,
        })
    }

    pub(super) fn http(&self) -> Transport {
        self.transport(self.http)
    }

    pub(super) fn rpc(&self) -> Transport {
        self.transport(self.rpc)
    }

    fn transport(&self, secured: bool) -> Transport {
        let credentials = self.credentials.clone().filter(|_| secured);
        credentials.map(Transport::secured).unwrap_or_default()
    }

    /// Once a day, because an expired certificate cuts the agent off at its next connection.
    pub(super) async fn warn_of_expiry(&self) -> Infallible {
        loop {
            // A certificate still holds in its last second.
            let ahead = |days| DAY * days + Duration::from_secs(1);
            let expires =
                |days: &u32| (self.credentials.iter()).any(|it| it.expires_within(ahead(*days)));
            if let Some(days) = (0..=NOTICE_DAYS).find(expires) {
                tracing::warn!(
                    "tls.cert_file expires within {days} days; replace it and send SIGHUP"
                );
            }
            tokio::time::sleep(DAY).await;
        }
    }

    /// `settings` have just been read again. A mistake in them leaves everything as it was.
    pub(super) fn reload(&self, settings: Result<Settings>) {
        match (self.replace(settings), &self.credentials) {
            (Err(error), _) => tracing::error!("nothing was reloaded: {error}"),
            (Ok(()), Some(_)) => tracing::info!("reloaded the tls block; others need a restart"),
            (Ok(()), None) => tracing::warn!("SIGHUP reloads only the tls block, which is off"),
        }
    }

    fn replace(&self, settings: Result<Settings>) -> Result<()> {
        let tls = settings?.security.tls;
        ensure!(
            (tls.http, tls.rpc) == (self.http, self.rpc),
            "changing tls.http or tls.rpc takes a restart"
        );
        let mut credentials = self.credentials.iter();
        credentials.try_for_each(|it| it.reload(&tls).into_diagnostic())
    }
}
