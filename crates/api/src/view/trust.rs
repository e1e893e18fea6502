//! The cluster's authorities, its agents' certificates, and joining by token. Certificates and keys are in PEM form.

use muster_model::time::{Span, Timestamp};

use super::shape::shapes;

shapes! {
    pub struct TrustStatus {
        authorities: Vec<AuthorityStatus>,
        /// Of the certificates that the servers issue.
        lifetime: Span,
        /// Why the servers cannot issue any.
        trouble: String,
        agents: Vec<AgentCertificate>,
        revoked: Vec<Revocation>,
    }

    pub struct AuthorityStatus {
        id as "ID": String,
        /// `signing`, `next` or `previous`.
        state: String,
        expiry: Timestamp,
    }

    pub struct AgentCertificate {
        name: String,
        /// `server` or `node`.
        role: String,
        /// `ok`, `unheard`, `expired`, `revoked`, `lacks the next authority` or `from another authority`.
        state: String,
        /// The id of the authority that signed it, if the cluster knows that one.
        authority: String,
        expiry: Option<Timestamp>,
    }

    pub struct Revocation {
        agent: String,
        time: Timestamp,
    }

    pub struct AuthorityBundle {
        /// Of all the authorities that agents trust.
        certificates: String,
    }

    pub struct LifetimeRequest {
        lifetime: Span,
    }

    pub struct JoinTokenRequest {
        ttl as "TTL": Span,
        uses: u32,
        pool: String,
        /// The only node that it is to admit.
        node: String,
    }

    pub struct JoinToken {
        id as "ID": String,
        /// Shown only when it is made.
        secret: String,
        /// The id of the authority that signs.
        authority: String,
        region: String,
        expiry: Timestamp,
        uses_left: u32,
        pool: String,
        node: String,
    }

    pub struct EnrolRequest {
        secret: String,
        node: String,
        /// The IP address that the node will listen on, if not loopback's.
        address: String,
        public_key: String,
    }

    pub struct Enrolment {
        certificate: String,
        authorities: String,
        pool: String,
        datacenter: String,
        /// RPC addresses.
        servers: Vec<String>,
    }
}
