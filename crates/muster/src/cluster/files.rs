//! The directory that `cluster init` writes.

use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};

use miette::{Result, miette};
use muster_api::transport::{Authority, Certificate, Pair};
use muster_model::text;

use crate::private_file::write;

pub(super) const AUTHORITY: &str = "authority";
pub(super) const AGENTS: &str = "agents";
pub(super) const ADMIN: &str = "admin";
pub(super) const USERS: &str = "users";
pub(super) const ROSTER: &str = "cluster.json";
pub(super) const CA: &str = "ca.pem";
pub(super) const CA_KEY: &str = "ca-key.pem";
pub(super) const CERTIFICATE: &str = "cert.pem";
pub(super) const KEY: &str = "key.pem";
pub(super) const VARIABLES_KEY: &str = "variables.key";
pub(super) const CONFIGURATION: &str = "agent.hcl";
/// The package's configuration of a cluster of one machine, and what takes its place on a machine of this cluster.
pub(super) const PACKAGED: &str = "muster.hcl";
pub(super) const INSTEAD_OF_PACKAGED: &str =
    "# agent.hcl makes this machine a part of its cluster. Further settings may go here.\n";
/// During a rotation: the certificate of the next authority, and its key.
const NEXT: &str = "next.pem";
const KEY_BEGINS: &str = "-----BEGIN PRIVATE KEY-----";

pub(super) struct AuthorityFiles {
    own: PathBuf,
    admin: PathBuf,
}

impl AuthorityFiles {
    pub(super) fn of(directory: &Path) -> Self {
        Self {
            own: directory.join(AUTHORITY),
            admin: directory.join(ADMIN),
        }
    }

    pub(super) fn read(&self, name: &str) -> Result<String> {
        let path = self.own.join(name);
        let unreadable = |error: &dyn Error| miette!("cannot read {}: {error}", path.display());
        let bytes = fs::read(&path).map_err(|error| unreadable(&error))?;
        (text::decode(&bytes).map(String::from)).map_err(|error| unreadable(&error))
    }

    fn open(&self, pair: Pair, name: &str) -> Result<(Pair, Authority)> {
        let opened = Authority::open(&pair)
            .map_err(|why| miette!("cannot use {}: {why}", self.own.join(name).display()))?;
        Ok((pair, opened))
    }

    pub(super) fn current(&self) -> Result<(Pair, Authority)> {
        self.open(
            Pair {
                certificate: self.read(CA)?,
                key: self.read(CA_KEY)?,
            },
            CA_KEY,
        )
    }

    pub(super) fn next(&self) -> Result<Option<(Pair, Authority)>> {
        if !self.own.join(NEXT).exists() {
            return Ok(None);
        }
        let both = self.read(NEXT)?;
        let (certificate, key) = both.split_at(both.find(KEY_BEGINS).unwrap_or(0));
        self.open(
            Pair {
                certificate: certificate.into(),
                key: key.into(),
            },
            NEXT,
        )
        .map(Some)
    }

    /// The certificates that a new agent has to trust.
    pub(super) fn bundle(&self) -> Result<String> {
        let next = self.next()?.map(|(pair, _)| pair.certificate);
        Ok(self.read(CA)? + &next.unwrap_or_default())
    }

    pub(super) fn save_next(&self, pair: &Pair) -> Result<()> {
        write(
            &self.own,
            NEXT,
            &format!("{}{}", pair.certificate, pair.key),
        )
    }

    /// It may be repeated after a crash.
    pub(super) fn promote(&self, next: &Pair) -> Result<()> {
        write(&self.own, CA, &next.certificate)?;
        write(&self.own, CA_KEY, &next.key)?;
        let path = self.own.join(NEXT);
        fs::remove_file(&path).map_err(|error| miette!("cannot delete {}: {error}", path.display()))
    }

    pub(super) fn admin_trusts_two(&self) -> bool {
        fs::read_to_string(self.admin.join(CA))
            .is_ok_and(|text| Certificate::all_in(&text).len() > 1)
    }

    /// Returns the file's path.
    pub(super) fn tell_admin(&self, certificates: &str) -> Result<PathBuf> {
        write(&self.admin, CA, certificates)?;
        Ok(self.admin.join(CA))
    }
}
