//! The servers as an authority: renewing agents' certificates, and knowing which agent has what.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use muster_api::link::check_in::{Answer, Request};
use muster_api::transport::{
    Authority, AuthorityError, Certificate, Pair, Published, Role, Subject,
};
use muster_api::view::AgentCertificate;
use muster_model::time::{Span, Timestamp};
use muster_model::trust::{Rotation, Signer, Trust};
use muster_state::State;

use crate::Config;
use crate::clock::now;
use crate::locking::Lock;

const MAX_PAUSE: Span = Span::hours(1);
const MIN_PAUSE: Span = Span::seconds(1);
const PAUSE_AFTER_REFUSAL: Span = Span::minutes(1);

#[derive(Debug, thiserror::Error)]
pub(crate) enum IssueError {
    #[error("the servers have no authority: see `muster cluster adopt`")]
    NoAuthority,
    #[error(
        "the authority's key was sealed with a key that variables_key_file lacks: repeat `muster cluster adopt`"
    )]
    Sealed,
    #[error(transparent)]
    Authority(#[from] AuthorityError),
}

/// Why the cluster no longer takes a certificate that has opened a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Distrust {
    #[error("its certificate has been revoked")]
    Revoked,
    #[error("its certificate is from an authority that has been retired")]
    Retired,
}

pub(crate) fn distrust(trust: &Trust, certificate: &Certificate) -> Option<Distrust> {
    if certificate.is_revoked(&trust.revoked) {
        return Some(Distrust::Revoked);
    }
    let mut retired = trust.retired.values();
    retired
        .any(|authority| certificate.is_signed_by(authority))
        .then_some(Distrust::Retired)
}

pub(crate) fn bundle(trust: &Trust) -> String {
    trust
        .authorities()
        .map(|(_, certificate)| certificate.as_str())
        .collect()
}

/// What an agent showed when it last checked in.
struct CheckIn {
    certificate: Certificate,
    /// The id of the authority that signed that, if the cluster has it.
    authority: Option<String>,
    trusts: BTreeSet<String>,
}

pub(crate) struct Certificates {
    config: Arc<Config>,
    /// By the agent's name. Every agent checks in with a new leader, so this need not be stored.
    heard: Mutex<HashMap<String, CheckIn>>,
}

impl Certificates {
    pub(crate) fn new(config: Arc<Config>) -> Self {
        Self {
            config,
            heard: Mutex::default(),
        }
    }

    pub(crate) fn authority(&self, state: &State) -> Result<Authority, IssueError> {
        let signer = state
            .trust()
            .signer
            .as_ref()
            .ok_or(IssueError::NoAuthority)?;
        let key = self
            .config
            .keyring
            .open_authority(state, signer)
            .ok_or(IssueError::Sealed)?;
        Ok(Authority::open(&Pair {
            certificate: signer.certificate.clone(),
            key,
        })?)
    }

    pub(crate) fn issue(
        &self,
        state: &State,
        subject: &Subject,
        public_key: &str,
    ) -> Result<String, IssueError> {
        let trust = state.trust();
        // A certificate's times are whole seconds, and one for an agent that joins again must be later than its revocation.
        let after_revocation = trust
            .revoked
            .get(&subject.agent)
            .map(|until| *until + Span::seconds(1));
        let issued = now().max(after_revocation.unwrap_or_default());
        Ok(self
            .authority(state)?
            .issue(subject, public_key, issued, trust.lifetime())?)
    }

    /// The latest time that a certificate of this agent may bear as that of its issue.
    pub(crate) fn last_issue(&self, state: &State, agent: &str) -> Timestamp {
        let shown = self
            .heard
            .locked()
            .get(agent)
            .map(|heard| heard.certificate.issued);
        let after_revocation = state
            .trust()
            .revoked
            .get(agent)
            .map(|until| *until + Span::seconds(1));
        now().max(shown.max(after_revocation).unwrap_or_default())
    }

    pub(crate) fn check_in(
        &self,
        state: &State,
        servers: &[String],
        shown: Certificate,
        request: Request,
    ) -> Answer {
        let trust = state.trust();
        let mut answer = Answer {
            published: Published {
                authorities: bundle(trust),
                retired: trust.retired.keys().cloned().collect(),
                revoked: trust.revoked.clone(),
            },
            certificate: None,
            refusal: distrust(trust, &shown).map(|why| why.to_string()),
            again_in: MAX_PAUSE,
        };
        if answer.refusal.is_some() || !shown.names_one_agent() {
            return answer;
        }
        let mut signers = trust
            .authorities()
            .filter(|(_, authority)| shown.is_signed_by(authority));
        let authority = signers.next().map(|(id, _)| id.clone());
        // Another authority's certificates are renewed by whoever issued them.
        if let Some((signer, authority)) = trust.signer.as_ref().zip(authority.as_ref()) {
            let left = time_to_renewal(&shown, trust.lifetime(), now());
            answer.again_in = left.clamp(MIN_PAUSE, MAX_PAUSE);
            if *authority != signer.id && !self.is_member(state, servers, &shown.subject) {
                // The old key may have got out, which is a reason to rotate.
                (answer.refusal, answer.again_in) = (
                    Some("it is neither a server nor a registered node".into()),
                    PAUSE_AFTER_REFUSAL,
                );
            } else if left <= Span::ZERO || *authority != signer.id {
                match self.issue(state, &shown.subject, &request.public_key) {
                    Ok(certificate) => answer.certificate = Some(certificate),
                    Err(why) => {
                        (answer.refusal, answer.again_in) =
                            (Some(why.to_string()), PAUSE_AFTER_REFUSAL)
                    }
                }
            }
        }
        let agent = shown.subject.agent.clone();
        let check_in = CheckIn {
            certificate: shown,
            authority,
            trusts: request.trusts,
        };
        self.heard.locked().insert(agent, check_in);
        answer
    }

    fn is_member(&self, state: &State, servers: &[String], subject: &Subject) -> bool {
        let server_name = Role::Server.certificate_name(&self.config.region);
        match subject
            .names
            .iter()
            .any(|name| name.eq_ignore_ascii_case(&server_name))
        {
            true => servers.contains(&subject.agent),
            false => state.nodes_named(&subject.agent).next().is_some(),
        }
    }

    /// The servers, and then the nodes that are not also servers.
    pub(crate) fn agents(&self, state: &State, servers: &[String]) -> Vec<AgentCertificate> {
        let machines = state
            .nodes(..)
            .filter(|node| node.fingerprint.partition.is_none());
        let nodes = machines.map(|node| (node.fingerprint.name.to_lowercase(), "node"));
        let roles: BTreeMap<_, _> = nodes
            .chain(servers.iter().map(|name| (name.to_lowercase(), "server")))
            .collect();
        let (trust, mut heard) = (state.trust(), self.heard.locked());
        heard.retain(|name, check_in| {
            roles.contains_key(name) || check_in.certificate.expiry > now()
        });
        let describe = |(name, role): (String, &str)| {
            let check_in = heard.get(&name);
            AgentCertificate {
                state: standing(trust, role == "node" && is_shut_out(state, &name), check_in)
                    .into(),
                authority: check_in
                    .and_then(|heard| heard.authority.clone())
                    .unwrap_or_default(),
                expiry: check_in.map(|heard| heard.certificate.expiry),
                role: role.into(),
                name,
            }
        };
        let mut agents: Vec<_> = roles.into_iter().map(describe).collect();
        agents.sort_by_key(|agent| agent.role != "server");
        agents
    }
}

pub(crate) const OK: &str = "ok";
pub(crate) const REVOKED: &str = "revoked";

/// A revocation takes a node's secret out of use until it registers again, which takes a new certificate.
fn is_shut_out(state: &State, name: &str) -> bool {
    state.trust().revoked.contains_key(name)
        && state
            .nodes_named(name)
            .all(|node| node.secret_hash.is_redacted())
}

fn standing(trust: &Trust, is_shut_out: bool, check_in: Option<&CheckIn>) -> &'static str {
    let Some(heard) = check_in else {
        return if is_shut_out { REVOKED } else { "unheard" };
    };
    let is_from = |signer: &Signer| heard.authority.as_ref() == Some(&signer.id);
    match &trust.rotation {
        _ if heard.certificate.is_revoked(&trust.revoked) && is_shut_out => REVOKED,
        _ if heard.certificate.is_revoked(&trust.revoked) => "unheard",
        _ if heard.certificate.expiry < now() => "expired",
        Some(Rotation::Next(next)) if !heard.trusts.contains(&next.id) => {
            "lacks the next authority"
        }
        _ if trust.signer.as_ref().is_some_and(|signer| !is_from(signer)) => {
            "from another authority"
        }
        _ => OK,
    }
}

/// Between two fifths and three fifths through its life, so that a fleet's renewals drift apart. One that was made to
/// last longer than is wanted now is due at once.
fn time_to_renewal(certificate: &Certificate, wanted: Span, now: Timestamp) -> Span {
    let life = certificate.expiry - certificate.issued;
    if life > wanted + Span::seconds(1) {
        return Span::ZERO;
    }
    let chance = i64::from_str_radix(&certificate.id()[..2], 16).unwrap_or(0);
    certificate.issued + Span(life.0 / 1280 * (512 + chance)) - now
}

#[cfg(test)]
mod tests {
    use muster_api::transport::NewKey;

    use super::*;

    fn issue(authority: &Pair, time: Timestamp, lifetime: Span) -> Certificate {
        let subject = Subject {
            agent: "n1".into(),
            names: vec!["10.0.0.1".into()],
            pool: Some("gpu_A".into()),
        };
        let key = NewKey::generate().unwrap().public;
        let pem = Authority::open(authority)
            .unwrap()
            .issue(&subject, &key, time, lifetime)
            .unwrap();
        Certificate::all_in(&pem).remove(0)
    }

    #[test]
    fn a_certificate_is_renewed_near_its_half_life_or_when_shorter_ones_are_wanted() {
        let (authority, life) = (Authority::create().unwrap(), Span::hours(100));
        let certificate = issue(&authority, now(), life);
        assert_eq!(
            certificate.subject.names,
            ["10.0.0.1", "localhost", "127.0.0.1"]
        );
        assert_eq!(certificate.subject.pool.as_deref(), Some("gpu_A"));
        let left = |wanted| time_to_renewal(&certificate, wanted, certificate.issued);
        assert!((Span::hours(40)..=Span::hours(60)).contains(&left(life)));
        assert_eq!(left(Span::hours(200)), left(life));
        assert_eq!(left(Span::hours(99)), Span::ZERO);
    }

    #[test]
    fn a_revocation_voids_earlier_certificates_and_a_retirement_those_of_one_authority() {
        let (old, new, time) = (
            Authority::create().unwrap(),
            Authority::create().unwrap(),
            now(),
        );
        let trust = Trust {
            revoked: [("n1".into(), time)].into(),
            retired: [("old".into(), old.certificate.clone())].into(),
            ..Trust::default()
        };
        let judge = |authority, at| distrust(&trust, &issue(authority, at, Span::hours(1)));
        assert_eq!(judge(&new, time), Some(Distrust::Revoked));
        assert_eq!(judge(&new, time + Span::seconds(1)), None);
        assert_eq!(
            judge(&old, time + Span::seconds(1)),
            Some(Distrust::Retired)
        );
    }
}
