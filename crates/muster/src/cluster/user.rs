//! `cluster add-user`: a certificate for a caller of the API, where the agents have `verify_https_client`.

use std::path::PathBuf;

use clap::Args;
use miette::{IntoDiagnostic, Result};
use muster_api::transport::NewKey;
use muster_model::time::Span;

use super::files::{AuthorityFiles, CA, CERTIFICATE, KEY, USERS};
use super::member::host_name;
use crate::output::say;
use crate::output::units::now;
use crate::private_file::write;

#[derive(Args)]
pub(crate) struct AddUser {
    /// Whose it is
    #[arg(value_parser = host_name)]
    name: String,
    /// Where `cluster init` wrote the cluster's files
    directory: PathBuf,
    /// How long the certificate lasts
    #[arg(long, default_value_t = 365, value_parser = clap::value_parser!(i64).range(1..=3650))]
    days: i64,
}

impl AddUser {
    pub(super) fn run(self) -> Result<()> {
        let files = AuthorityFiles::of(&self.directory);
        // Agents trust the next authority from the start of a rotation, and only that one after it.
        let (_, authority) = files.next()?.map_or_else(|| files.current(), Ok)?;
        // Revocations go by this name, which must not be an agent's too.
        let holder = host_name(&format!("{}.user", self.name)).into_diagnostic()?;
        let key = NewKey::generate()?;
        let certificate =
            authority.issue_to_user(&holder, &key.public, now(), Span::hours(24 * self.days))?;
        let home = self.directory.join(USERS).join(&self.name);
        write(&home, CA, &files.bundle()?)?;
        write(&home, KEY, &key.private)?;
        write(&home, CERTIFICATE, &certificate)?;
        say!(
            "Wrote {}. Its user sets NOMAD_CACERT to {CA}, NOMAD_CLIENT_CERT to {CERTIFICATE} and NOMAD_CLIENT_KEY to {KEY}.",
            home.display()
        );
        Ok(())
    }
}
