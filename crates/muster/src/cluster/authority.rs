//! A cluster's certificate authority.

use std::net::Ipv4Addr;
use std::time::{Duration, SystemTime};

use miette::{IntoDiagnostic, Result};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};

const AUTHORITY_DAYS: u64 = 3650;
/// Certificates count from this long ago, for machines whose clocks are behind.
const SKEW: Duration = Duration::from_hours(1);

/// Both in PEM form.
pub(super) struct Pair {
    pub(super) certificate: String,
    pub(super) key: String,
}

pub(super) struct Authority(Issuer<'static, KeyPair>);

impl Authority {
    pub(super) fn create() -> Result<Pair> {
        let key = KeyPair::generate().into_diagnostic()?;
        let certificate = own_parameters().self_signed(&key).into_diagnostic()?;
        Ok(Pair {
            certificate: certificate.pem(),
            key: key.serialize_pem(),
        })
    }

    /// The key is enough, because the rest of an authority is always the same.
    pub(super) fn with_key(pem: &str) -> Result<Self> {
        let key = KeyPair::from_pem(pem).into_diagnostic()?;
        Ok(Self(Issuer::new(own_parameters(), key)))
    }

    /// A certificate for both ends of a connection, under `names` and loopback's.
    pub(super) fn issue(&self, subject: &str, mut names: Vec<String>, days: u64) -> Result<Pair> {
        names.push("localhost".into());
        let loopback = Ipv4Addr::LOCALHOST.to_string();
        names.extend((!names.contains(&loopback)).then_some(loopback));
        let named = CertificateParams::new(names).into_diagnostic()?;
        let mut parameters = parameters(subject, days);
        parameters.subject_alt_names = named.subject_alt_names;
        parameters.is_ca = IsCa::ExplicitNoCa;
        parameters.use_authority_key_identifier_extension = true;
        parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        parameters.extended_key_usages = vec![
            ExtendedKeyUsagePurpose::ServerAuth,
            ExtendedKeyUsagePurpose::ClientAuth,
        ];
        let key = KeyPair::generate().into_diagnostic()?;
        Ok(Pair {
            certificate: parameters.signed_by(&key, &self.0).into_diagnostic()?.pem(),
            key: key.serialize_pem(),
        })
    }
}

fn own_parameters() -> CertificateParams {
    let mut parameters = parameters("muster cluster authority", AUTHORITY_DAYS);
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    parameters
}

fn parameters(subject: &str, days: u64) -> CertificateParams {
    let (mut parameters, now) = (CertificateParams::default(), SystemTime::now());
    parameters.distinguished_name = DistinguishedName::new();
    (parameters.distinguished_name).push(DnType::CommonName, subject);
    parameters.not_before = (now - SKEW).into();
    parameters.not_after = (now + Duration::from_hours(24 * days)).into();
    parameters
}
