//! An agent's certificate and the authorities that it trusts, which can be replaced while it runs.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, PoisonError, RwLock};
use std::time::SystemTime;
use std::{fmt, io};

use muster_model::trust::Revoked;
use rustls::client::{Resumption, WebPkiServerVerifier, danger::ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier, danger::ClientCertVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, RootCertStore, ServerConfig, version};

use serde::{Deserialize, Serialize};

use super::certificate::sha256;
use super::pem::{self, Error};
use super::{Certificate, Pair, Peer, Socket};

pub const MAX_NAME_LENGTH: usize = 63;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Server,
    Client,
}

impl Role {
    /// The name that a certificate has to hold for this role.
    pub fn certificate_name(self, region: &str) -> String {
        let role = match self {
            Self::Server => "server",
            Self::Client => "client",
        };
        format!("{role}.{region}.nomad")
    }
}

/// A certificate that holds this name too can register no node of another name.
pub fn node_certificate_name(node: &str, region: &str) -> String {
    format!("{node}.{}", Role::Client.certificate_name(region))
}

/// Whether it can stand in a certificate, and cannot be taken there for a role.
pub fn is_agent_name(text: &str) -> bool {
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && (label.chars()).all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-')
    };
    text.len() <= MAX_NAME_LENGTH && text.split('.').all(is_label) && !text.ends_with(".nomad")
}

/// Nomad's `tls` block.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TlsSettings {
    pub http: bool,
    pub rpc: bool,
    pub ca_file: PathBuf,
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
    /// Users of the HTTP port need a certificate too.
    pub verify_https_client: bool,
    pub only_tls13: bool,
}

/// What the servers tell every agent about whom to trust.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Published {
    /// In PEM form. They are trusted beside those of `ca_file`.
    pub authorities: String,
    /// The ids of authorities that are not trusted, even if `ca_file` has them.
    pub retired: BTreeSet<String>,
    pub revoked: Revoked,
}

/// What an agent has got from the servers since it was given its files.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Renewed {
    pub published: Published,
    /// Takes the place of `cert_file` and `key_file`.
    pub pair: Option<Pair>,
}

/// The `tls` block, with what its files held when they were read. A renewal goes by this, so that it takes up no files
/// which an operator is still replacing.
pub struct Configured {
    settings: TlsSettings,
    authorities: Vec<CertificateDer<'static>>,
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
}

impl Configured {
    pub fn read(settings: &TlsSettings) -> Result<Self, Error> {
        Ok(Self {
            settings: settings.clone(),
            authorities: pem::certificates(&settings.ca_file)?,
            chain: pem::certificates(&settings.cert_file)?,
            key: pem::key(&settings.key_file)?,
        })
    }

    /// The id of the certificate in `cert_file`.
    pub fn certificate_id(&self) -> String {
        sha256(&self.chain[0])
    }
}

pub struct Credentials {
    region: String,
    role: Role,
    server_name: ServerName<'static>,
    current: RwLock<Arc<Configs>>,
}

pub(super) struct Configs {
    pub(super) dialling: Arc<ClientConfig>,
    pub(super) agents: Arc<ServerConfig>,
    pub(super) users: Arc<ServerConfig>,
    own: Certificate,
    revoked: Revoked,
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Credentials(..)")
    }
}

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but builds with a C compiler alone"
)]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

impl Credentials {
    pub fn load(
        configured: &Configured,
        renewed: &Renewed,
        role: Role,
        region: &str,
    ) -> Result<Self, Error> {
        let name = Role::Server.certificate_name(region);
        let unfit = |_| {
            Error::new(
                &configured.settings.cert_file,
                format!("{name:?} cannot be its name"),
            )
        };
        Ok(Self {
            region: region.into(),
            role,
            server_name: ServerName::try_from(name.clone()).map_err(unfit)?,
            current: RwLock::new(Arc::new(Configs::load(configured, renewed, role, region)?)),
        })
    }

    /// For connections from now on. After an error the old ones stay in use.
    pub fn reload(&self, configured: &Configured, renewed: &Renewed) -> Result<(), Error> {
        let configs = Configs::load(configured, renewed, self.role, &self.region)?;
        *self.current.write().unwrap_or_else(PoisonError::into_inner) = Arc::new(configs);
        Ok(())
    }

    pub fn certificate(&self) -> Certificate {
        self.current().own.clone()
    }

    pub(super) fn unless_revoked(&self, socket: Socket) -> io::Result<Socket> {
        let revoked = &self.current().revoked;
        if !revoked.is_empty()
            && socket
                .certificate()
                .is_some_and(|shown| shown.is_revoked(revoked))
        {
            return Err(io::Error::other("its certificate has been revoked"));
        }
        Ok(socket)
    }

    pub(super) fn current(&self) -> Arc<Configs> {
        (self.current.read().unwrap_or_else(PoisonError::into_inner)).clone()
    }

    pub(super) fn server_name(&self) -> ServerName<'static> {
        self.server_name.clone()
    }

    pub(super) fn client_name(&self) -> io::Result<ServerName<'static>> {
        ServerName::try_from(Role::Client.certificate_name(&self.region)).map_err(io::Error::other)
    }

    /// The role in a certificate that has been verified.
    pub(super) fn identify(&self, certificate: &CertificateDer<'_>) -> Option<Peer> {
        let certificate = webpki::EndEntityCert::try_from(certificate).ok()?;
        let names: Vec<_> = (certificate.valid_dns_names().map(str::to_lowercase)).collect();
        let region = self.region.to_lowercase();
        let holds = |role: Role| names.contains(&role.certificate_name(&region));
        if holds(Role::Server) {
            return Some(Peer::Server);
        }
        let suffix = node_certificate_name("", &region);
        let node = names.iter().find_map(|name| name.strip_suffix(&suffix));
        holds(Role::Client).then(|| Peer::Node(node.map(Into::into)))
    }
}

impl Configs {
    fn load(
        configured: &Configured,
        renewed: &Renewed,
        role: Role,
        region: &str,
    ) -> Result<Self, Error> {
        let settings = &configured.settings;
        let (published, mut roots) = (&renewed.published, RootCertStore::empty());
        let added = Certificate::all_in(&published.authorities)
            .into_iter()
            .map(|each| each.der);
        for authority in configured.authorities.iter().cloned().chain(added) {
            if !published.retired.contains(&sha256(&authority)) {
                roots
                    .add(authority)
                    .map_err(|error| Error::new(&settings.ca_file, error))?;
            }
        }
        let (roots, provider) = (Arc::new(roots), provider());
        let unreadable = || Error::new(&settings.cert_file, "its certificate cannot be read");
        let (chain, key) = match &renewed.pair {
            Some(pair) => (
                vec![
                    CertificateDer::from_pem_slice(pair.certificate.as_bytes())
                        .map_err(|_| unreadable())?,
                ],
                PrivateKeyDer::from_pem_slice(pair.key.as_bytes()).map_err(|_| unreadable())?,
            ),
            None => (configured.chain.clone(), configured.key.clone_key()),
        };
        let certificate = Certificate::read(&chain[0]).ok_or_else(unreadable)?;
        let own = CertifiedKey::from_der(chain, key, &provider);
        let own = own.map_err(|error| {
            let certificate = settings.cert_file.display();
            let problem = format!("not a usable key for {certificate}: {error}");
            Error::new(&settings.key_file, problem)
        })?;
        let unfit = |error: &dyn fmt::Display| Error::new(&settings.cert_file, error);
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
        let verifier = verifier.build().map_err(|error| unfit(&error))?;
        if settings.rpc {
            let name = role.certificate_name(region);
            check_own(&own, &name, &roots, &*verifier).map_err(|error| {
                if certificate.expiry < SystemTime::now().into() {
                    return unfit(&"it has expired: a node has to join again, and a server needs new files from `muster cluster add`");
                }
                unfit(&format_args!(
                    "other agents would not take it as {name}: {error}"
                ))
            })?;
        }
        let user_verifier = match settings.verify_https_client {
            true => verifier.clone(),
            false => WebPkiClientVerifier::no_client_auth(),
        };
        let user_versions = match settings.only_tls13 {
            true => &[&version::TLS13],
            false => rustls::ALL_VERSIONS,
        };

        let own = Arc::new(SingleCertAndKey::from(own));
        let listening = |versions: &[_], verifier| {
            let mut config = ServerConfig::builder_with_provider(provider.clone())
                .with_protocol_versions(versions)
                .map_err(|error| unfit(&error))?
                .with_client_cert_verifier(verifier)
                .with_cert_resolver(own.clone());
            // A resumed session would outlive its certificate's expiry.
            config.session_storage = Arc::new(NoServerSessionStorage {});
            config.send_tls13_tickets = 0;
            Ok(Arc::new(config))
        };
        let mut dialling = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&version::TLS13])
            .map_err(|error| unfit(&error))?
            .with_root_certificates(roots)
            .with_client_cert_resolver(own.clone());
        dialling.resumption = Resumption::disabled();
        Ok(Self {
            dialling: Arc::new(dialling),
            agents: listening(&[&version::TLS13], verifier)?,
            users: listening(user_versions, user_verifier)?,
            own: certificate,
            revoked: published.revoked.clone(),
        })
    }
}

/// Judges a certificate as other agents will, so that the error comes where the file is.
fn check_own(
    own: &CertifiedKey,
    name: &str,
    roots: &Arc<RootCertStore>,
    as_caller: &dyn ClientCertVerifier,
) -> Result<(), Box<dyn std::error::Error>> {
    let (leaf, rest) = own.cert.split_first().ok_or("it is empty")?;
    let (name, now) = (ServerName::try_from(name)?, UnixTime::now());
    let as_callee =
        WebPkiServerVerifier::builder_with_provider(roots.clone(), provider()).build()?;
    as_callee.verify_server_cert(leaf, rest, &name, &[], now)?;
    as_caller.verify_client_cert(leaf, rest, now)?;
    Ok(())
}
