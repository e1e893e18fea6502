//! What muster reads in a certificate.

use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use muster_model::time::{Span, Timestamp};
use muster_model::trust::Revoked;
use ring::digest::{SHA256, digest};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use x509_parser::prelude::{AttributeTypeAndValue, FromDer, GeneralName, X509Certificate};
use x509_parser::time::ASN1Time;

/// muster's certificates count from this long before they were issued, for machines whose clocks are behind.
pub(super) const BACKDATING: Span = Span::hours(1);
/// Begins the organizational unit that names a pool.
pub(super) const POOL_UNIT: &str = "node pool ";
const PEM_LINE: usize = 64;

/// Whose a certificate is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Subject {
    /// The agent's name, which is the common name.
    pub agent: String,
    /// Host names and IP addresses.
    pub names: Vec<String>,
    /// The only pool that the node may enter.
    pub pool: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Certificate {
    pub subject: Subject,
    /// In whole seconds.
    pub issued: Timestamp,
    pub expiry: Timestamp,
    pub(super) der: CertificateDer<'static>,
}

pub(super) fn sha256(bytes: &[u8]) -> String {
    let hash = digest(&SHA256, bytes);
    hash.as_ref()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

fn parse(der: &[u8]) -> Option<X509Certificate<'_>> {
    Some(X509Certificate::from_der(der).ok()?.1)
}

fn name_of(name: &GeneralName<'_>) -> Option<String> {
    match name {
        GeneralName::DNSName(name) => Some((*name).to_owned()),
        GeneralName::IPAddress(bytes) => {
            let v4 = <[u8; 4]>::try_from(*bytes).map(IpAddr::from);
            Some(
                v4.or(<[u8; 16]>::try_from(*bytes).map(IpAddr::from))
                    .ok()?
                    .to_string(),
            )
        }
        _ => None,
    }
}

impl Certificate {
    pub(super) fn read(der: &CertificateDer<'_>) -> Option<Self> {
        let parsed = parse(der)?;
        let text = |field: &AttributeTypeAndValue<'_>| field.as_str().ok().map(String::from);
        let time = |at: ASN1Time| Timestamp(at.timestamp().saturating_mul(Span::seconds(1).0));
        let agent = parsed
            .subject()
            .iter_common_name()
            .find_map(text)
            .unwrap_or_default();
        let pool = (parsed.subject().iter_organizational_unit())
            .find_map(|unit| text(unit)?.strip_prefix(POOL_UNIT).map(String::from));
        let names = parsed.subject_alternative_name().ok()?;
        let names = names
            .iter()
            .flat_map(|all| &all.value.general_names)
            .filter_map(name_of);
        let subject = Subject {
            agent: agent.to_lowercase(),
            names: names.collect(),
            pool,
        };
        Some(Self {
            subject,
            issued: time(parsed.validity().not_before) + BACKDATING,
            expiry: time(parsed.validity().not_after),
            der: der.clone().into_owned(),
        })
    }

    /// Those that can be read in a text in PEM form.
    pub fn all_in(pem: &str) -> Vec<Self> {
        let all = CertificateDer::pem_slice_iter(pem.as_bytes());
        all.filter_map(|der| Self::read(&der.ok()?)).collect()
    }

    /// The SHA-256 of the whole certificate, in hex.
    pub fn id(&self) -> String {
        sha256(&self.der)
    }

    pub fn pem(&self) -> String {
        let lines = self
            .der
            .chunks(PEM_LINE / 4 * 3)
            .map(|line| BASE64_STANDARD.encode(line) + "\n");
        format!(
            "-----BEGIN CERTIFICATE-----\n{}-----END CERTIFICATE-----\n",
            lines.collect::<String>()
        )
    }

    /// Those of `nomad tls cert create` name only a role, and many agents share one.
    pub fn names_one_agent(&self) -> bool {
        !self.subject.agent.is_empty() && !self.subject.agent.ends_with(".nomad")
    }

    pub fn is_revoked(&self, revoked: &Revoked) -> bool {
        revoked
            .get(&self.subject.agent)
            .is_some_and(|until| self.issued <= *until)
    }

    /// `authority` is in PEM form.
    pub fn is_signed_by(&self, authority: &str) -> bool {
        Self::all_in(authority).iter().any(|authority| {
            parse(&self.der)
                .zip(parse(&authority.der))
                .is_some_and(|(own, signer)| {
                    own.issuer() == signer.subject()
                        && own.verify_signature(Some(signer.public_key())).is_ok()
                })
        })
    }

    pub(super) fn is_authority_with(&self, public_key: &[u8]) -> bool {
        parse(&self.der).is_some_and(|own| own.is_ca() && own.public_key().raw == public_key)
    }
}
