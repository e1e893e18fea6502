//! A cluster's certificate authority, and the keys that it certifies.

use std::net::Ipv4Addr;
use std::time::{Duration, SystemTime};

use muster_model::time::{Span, Timestamp};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PublicKeyData, SubjectPublicKeyInfo,
};
use serde::{Deserialize, Serialize};

use super::certificate::{BACKDATING, Certificate, POOL_UNIT, Subject};

const AUTHORITY_LIFETIME: Span = Span::hours(3650 * 24);

/// Both in PEM form.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Pair {
    pub certificate: String,
    pub key: String,
}

impl std::fmt::Debug for Pair {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Pair(..)")
    }
}

/// No message quotes a key.
#[derive(Debug, thiserror::Error, miette::Diagnostic)]
pub enum AuthorityError {
    #[error("expected a private key in PKCS #8 and PEM form, not encrypted")]
    PrivateKey,
    #[error("expected a public key in PEM form")]
    PublicKey,
    #[error("the key belongs to no authority among the certificates")]
    Mismatch,
    #[error("cannot make the certificate: {0}")]
    Signing(#[from] rcgen::Error),
}

/// Both halves in PEM form. The private one never leaves the machine that made it.
pub struct NewKey {
    pub public: String,
    pub private: String,
}

impl NewKey {
    pub fn generate() -> Result<Self, AuthorityError> {
        let key = KeyPair::generate()?;
        Ok(Self {
            public: key.public_key_pem(),
            private: key.serialize_pem(),
        })
    }
}

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    pub certificate: Certificate,
}

impl Authority {
    pub fn create() -> Result<Pair, AuthorityError> {
        let key = KeyPair::generate()?;
        // Two authorities of one name confuse some verifiers.
        let tag = super::certificate::sha256(&key.subject_public_key_info());
        let (name, now) = (
            format!("muster cluster authority {}", &tag[..8]),
            Timestamp::from(SystemTime::now()),
        );
        let mut parameters = parameters(&name, now, now + AUTHORITY_LIFETIME);
        parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Ok(Pair {
            certificate: parameters.self_signed(&key)?.pem(),
            key: key.serialize_pem(),
        })
    }

    /// `pair.certificate` may hold those of other authorities too.
    pub fn open(pair: &Pair) -> Result<Self, AuthorityError> {
        let key = KeyPair::from_pem(&pair.key).map_err(|_| AuthorityError::PrivateKey)?;
        let mut all = Certificate::all_in(&pair.certificate).into_iter();
        let own = all.find(|each| each.is_authority_with(&key.subject_public_key_info()));
        let certificate = own.ok_or(AuthorityError::Mismatch)?;
        Ok(Self {
            issuer: Issuer::from_ca_cert_der(&certificate.der, key)?,
            certificate,
        })
    }

    /// A certificate for both ends of a connection, under the subject's names and loopback's.
    pub fn issue(
        &self,
        subject: &Subject,
        public_key: &str,
        now: Timestamp,
        lifetime: Span,
    ) -> Result<String, AuthorityError> {
        let mut names = subject.names.clone();
        for name in ["localhost".to_owned(), Ipv4Addr::LOCALHOST.to_string()] {
            names.extend((!names.contains(&name)).then_some(name));
        }
        let mut parameters = parameters(
            &subject.agent,
            now,
            self.certificate.expiry.min(now + lifetime),
        );
        if let Some(pool) = &subject.pool {
            parameters
                .distinguished_name
                .push(DnType::OrganizationalUnitName, format!("{POOL_UNIT}{pool}"));
        }
        parameters.subject_alt_names = CertificateParams::new(names)?.subject_alt_names;
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        self.sign_for_caller(parameters, public_key)
    }

    /// It holds no role and no host name, so it can pass for no agent.
    pub fn issue_to_user(
        &self,
        name: &str,
        public_key: &str,
        now: Timestamp,
        lifetime: Span,
    ) -> Result<String, AuthorityError> {
        self.sign_for_caller(
            parameters(name, now, self.certificate.expiry.min(now + lifetime)),
            public_key,
        )
    }

    fn sign_for_caller(
        &self,
        mut parameters: CertificateParams,
        public_key: &str,
    ) -> Result<String, AuthorityError> {
        let key =
            SubjectPublicKeyInfo::from_pem(public_key).map_err(|_| AuthorityError::PublicKey)?;
        parameters.is_ca = IsCa::ExplicitNoCa;
        parameters.use_authority_key_identifier_extension = true;
        parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        parameters
            .extended_key_usages
            .push(ExtendedKeyUsagePurpose::ClientAuth);
        Ok(parameters.signed_by(&key, &self.issuer)?.pem())
    }
}

fn parameters(name: &str, issued: Timestamp, expiry: Timestamp) -> CertificateParams {
    let time =
        |at: Timestamp| SystemTime::UNIX_EPOCH + Duration::from_nanos(at.0.max(0).unsigned_abs());
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, name);
    parameters.not_before = (time(issued) - BACKDATING.to_duration()).into();
    parameters.not_after = time(expiry).into();
    parameters
}
