//! The agent's certificates: those that it is configured with, and those that the servers have renewed since.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fs, io};

use miette::{IntoDiagnostic, Result, WrapErr, ensure};
use muster_api::transport::{Configured, Credentials, Renewed, Role, Transport};
use muster_model::time::Span;
use serde::{Deserialize, Serialize};

use super::config::Settings;
use crate::output::units::{now, roughly};
use crate::private_file;

/// In the data directory.
const FILE: &str = "tls.json";
const WARNING_INTERVAL: Duration = Duration::from_hours(24);
const NOTICE: Span = Span::hours(30 * 24);

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Stored {
    /// The id of the certificate in `cert_file`. An operator who replaces that file overrules all that was renewed.
    basis: String,
    renewed: Renewed,
}

pub(super) struct Tls {
    credentials: Option<Arc<Credentials>>,
    http: bool,
    rpc: bool,
    /// `None` in dev mode.
    data_dir: Option<PathBuf>,
    /// `None` without TLS.
    current: Mutex<Option<(Configured, Stored)>>,
}

/// What still counts of `stored`, with these files.
fn on_basis(configured: &Configured, stored: Stored) -> Stored {
    let basis = configured.certificate_id();
    match stored.basis == basis {
        true => stored,
        false => Stored {
            basis,
            renewed: Renewed::default(),
        },
    }
}

impl Tls {
    pub(super) fn load(settings: &Settings) -> Result<Self> {
        let tls = &settings.security.tls;
        let mut this = Self {
            credentials: None,
            http: tls.http,
            rpc: tls.rpc,
            data_dir: settings.data_dir.clone(),
            current: Mutex::default(),
        };
        if tls.http || tls.rpc {
            this.open(settings).wrap_err("cannot set up TLS")?;
        }
        Ok(this)
    }

    fn open(&mut self, settings: &Settings) -> Result<()> {
        let (tls, role) = (
            &settings.security.tls,
            if settings.runs_server {
                Role::Server
            } else {
                Role::Client
            },
        );
        let configured = Configured::read(tls).into_diagnostic()?;
        let mut stored = on_basis(&configured, self.read_stored());
        let load = |renewed: &Renewed| {
            Credentials::load(&configured, renewed, role, &settings.server.region)
        };
        let mut loaded = load(&stored.renewed);
        if loaded.is_err() && stored.renewed.pair.take().is_some() {
            tracing::warn!(
                "the certificate that was last renewed is of no more use; trying tls.cert_file"
            );
            loaded = load(&stored.renewed);
        }
        self.credentials = Some(Arc::new(loaded.into_diagnostic()?));
        self.current = Mutex::new(Some((configured, stored)));
        Ok(())
    }

    fn read_stored(&self) -> Stored {
        let Some(path) = self.data_dir.as_ref().map(|directory| directory.join(FILE)) else {
            return Stored::default();
        };
        // The parser's own message is left out, as it may quote the key.
        let parse = |text: String| {
            serde_json::from_str(&text).map_err(|_| io::Error::other("it is corrupt"))
        };
        fs::read_to_string(&path)
            .and_then(parse)
            .unwrap_or_else(|error| {
                if error.kind() != io::ErrorKind::NotFound {
                    tracing::warn!(
                        "cannot read {}, and so going by the tls block alone: {error}",
                        path.display()
                    );
                }
                Stored::default()
            })
    }

    fn current(&self) -> MutexGuard<'_, Option<(Configured, Stored)>> {
        self.current.lock().unwrap_or_else(PoisonError::into_inner)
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

    pub(super) fn renewed(&self) -> Renewed {
        (self.current().as_ref())
            .map(|(_, stored)| stored.renewed.clone())
            .unwrap_or_default()
    }

    /// After an error the agent goes on as before, so it never tells the leader of trust that a restart would lose.
    pub(super) fn adopt(&self, renewed: Renewed) -> Result<()> {
        let (Some((configured, stored)), Some(credentials)) =
            (&mut *self.current(), &self.credentials)
        else {
            return Ok(());
        };
        let new = Stored {
            renewed,
            ..stored.clone()
        };
        credentials
            .reload(configured, &new.renewed)
            .into_diagnostic()?;
        let text = serde_json::to_string_pretty(&new).into_diagnostic()?;
        let saved = (self.data_dir.iter())
            .try_for_each(|directory| private_file::write(directory, FILE, &text));
        match saved {
            Ok(()) => *stored = new,
            Err(_) => credentials
                .reload(configured, &stored.renewed)
                .into_diagnostic()?,
        }
        saved
    }

    /// Once a day, because an expired certificate cuts the agent off at its next connection.
    pub(super) async fn warn_of_expiry(&self) -> Infallible {
        loop {
            for own in self
                .credentials
                .iter()
                .map(|credentials| credentials.certificate())
            {
                // One that the servers renew never gets into the last quarter of its life.
                let (left, quarter) = (own.expiry - now(), Span((own.expiry - own.issued).0 / 4));
                let is_renewed = !self.renewed().published.authorities.is_empty();
                if left < NOTICE && (left < quarter || !is_renewed) {
                    let left = roughly(left.max(Span::ZERO));
                    tracing::warn!(
                        "the agent's certificate expires in {left}; see `muster cluster status`, or replace tls.cert_file and send SIGHUP"
                    );
                }
            }
            tokio::time::sleep(WARNING_INTERVAL).await;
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
        let Some(credentials) = &self.credentials else {
            return Ok(());
        };
        let (configured, mut current) = (Configured::read(&tls).into_diagnostic()?, self.current());
        let stored = on_basis(
            &configured,
            current
                .as_ref()
                .map(|(_, stored)| stored.clone())
                .unwrap_or_default(),
        );
        credentials
            .reload(&configured, &stored.renewed)
            .into_diagnostic()?;
        *current = Some((configured, stored));
        Ok(())
    }
}
