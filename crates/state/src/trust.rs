//! Changes to whom the cluster trusts.

use std::sync::Arc;

use muster_model::node::Node;
use muster_model::time::{Span, Timestamp};
use muster_model::trust::{
    JoinToken, MAX_JOIN_TOKENS, MAX_RETIRED, MAX_REVOKED, Rotation, Signer, Trust,
};
use serde::{Deserialize, Serialize};
use strum::VariantNames;

use crate::{Refusal, State};

#[derive(Clone, Debug, Serialize, Deserialize, VariantNames)]
pub enum TrustCommand {
    /// Gives the servers their first authority, or the key of the present one again.
    Adopt(Signer),
    /// Has agents trust a second authority.
    Prepare(Signer),
    /// Lets an authority sign at once that has signed the servers' certificates. The one before it has still to be retired.
    Supersede(Signer),
    /// Lets the prepared authority with this id sign.
    Activate(String),
    /// Ends the trust in the authority that signed before the one with this id.
    Retire(String),
    SetLifetime(Span),
    Revoke {
        agent: String,
        until: Timestamp,
    },
    /// Also drops those that have expired by `now`.
    AddJoinToken {
        id: String,
        token: JoinToken,
        now: Timestamp,
    },
    UseJoinToken(String),
    DeleteJoinToken(String),
}

impl TrustCommand {
    pub(crate) fn concerns_agents(&self) -> bool {
        !matches!(
            self,
            Self::AddJoinToken { .. } | Self::UseJoinToken(_) | Self::DeleteJoinToken(_)
        )
    }

    /// A refusal changes nothing.
    pub(crate) fn apply(self, trust: &mut Trust) -> Result<(), Refusal> {
        let refuse = |why: &str| Err(Refusal::Invalid(why.into()));
        let unknown_token = || Refusal::NotFound("join token".into());
        let signs = |id: &str| trust.signer.as_ref().is_some_and(|signer| signer.id == id);
        match self {
            Self::Adopt(signer) | Self::Prepare(signer) | Self::Supersede(signer)
                if trust.retired.contains_key(&signer.id) =>
            {
                return refuse("that authority has been retired");
            }
            Self::Adopt(signer) if trust.signer.is_none() || signs(&signer.id) => {
                trust.signer = Some(signer)
            }
            Self::Adopt(_) => return refuse("the servers have another authority already"),
            Self::Supersede(_) if trust.rotation.is_some() => {
                return refuse("a rotation is under way");
            }
            Self::Supersede(signer) => sign_with(trust, signer),
            Self::Prepare(_) if trust.signer.is_none() => {
                return refuse("the servers have no authority yet");
            }
            Self::Prepare(signer) if signs(&signer.id) => {
                return refuse("that authority signs already");
            }
            Self::Prepare(_) if trust.retired.len() >= MAX_RETIRED => {
                return refuse(&format!("a cluster may retire {MAX_RETIRED} authorities"));
            }
            Self::Prepare(signer) => {
                match &trust.rotation {
                    Some(Rotation::Previous { .. }) => {
                        return refuse("the last rotation has not been finished");
                    }
                    Some(Rotation::Next(unused)) if unused.id != signer.id => {
                        trust
                            .retired
                            .insert(unused.id.clone(), unused.certificate.clone());
                    }
                    _ => {}
                }
                trust.rotation = Some(Rotation::Next(signer));
            }
            Self::Activate(id) if signs(&id) => {}
            Self::Activate(id) => match &trust.rotation {
                Some(Rotation::Next(next)) if next.id == id => sign_with(trust, next.clone()),
                _ => return refuse("that authority has not been prepared"),
            },
            Self::Retire(id) if !signs(&id) => return refuse("that authority does not sign"),
            Self::Retire(_) => {
                let is_previous =
                    |rotation: &mut Rotation| matches!(rotation, Rotation::Previous { .. });
                if let Some(Rotation::Previous { id, certificate }) =
                    trust.rotation.take_if(is_previous)
                {
                    trust.retired.insert(id, certificate);
                }
            }
            Self::SetLifetime(lifetime) => trust.lifetime = Some(lifetime),
            Self::Revoke { agent, .. }
                if trust.revoked.len() >= MAX_REVOKED && !trust.revoked.contains_key(&agent) =>
            {
                return refuse(&format!("a cluster may revoke {MAX_REVOKED} agents"));
            }
            Self::Revoke { agent, until } => {
                // Or whoever has stolen such a token would be back at once.
                trust
                    .join_tokens
                    .retain(|_, token| token.node.as_ref() != Some(&agent));
                let known = trust.revoked.entry(agent).or_default();
                *known = until.max(*known);
            }
            Self::AddJoinToken { id, token, now } => {
                let is_live = |token: &JoinToken| token.expiry > now;
                if trust
                    .join_tokens
                    .values()
                    .filter(|token| is_live(token))
                    .count()
                    >= MAX_JOIN_TOKENS
                {
                    return refuse(&format!("a cluster may have {MAX_JOIN_TOKENS} join tokens"));
                }
                trust.join_tokens.retain(|_, token| is_live(token));
                trust.join_tokens.insert(id, token);
            }
            Self::UseJoinToken(id) => {
                let token = trust.join_tokens.get_mut(&id).ok_or_else(unknown_token)?;
                token.uses_left = token.uses_left.saturating_sub(1);
                if token.uses_left == 0 {
                    trust.join_tokens.remove(&id);
                }
            }
            Self::DeleteJoinToken(id) => {
                drop(trust.join_tokens.remove(&id).ok_or_else(unknown_token)?)
            }
        }
        Ok(())
    }
}

fn sign_with(trust: &mut Trust, signer: Signer) {
    let previous = trust.signer.replace(signer);
    trust.rotation = previous.map(
        |Signer {
             id, certificate, ..
         }| Rotation::Previous { id, certificate },
    );
    // Each names the authority that has stopped signing.
    trust.join_tokens.clear();
}

impl State {
    pub fn trust(&self) -> &Arc<Trust> {
        &self.trust
    }

    /// In any letter case.
    pub fn nodes_named<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Arc<Node>> {
        self.nodes(..).filter(move |node| {
            node.fingerprint.partition.is_none() && node.fingerprint.name.eq_ignore_ascii_case(name)
        })
    }

    /// For a copy that is to be backed up. With an authority's key, a backup would be a way into the cluster.
    pub fn drop_authorities(&mut self) {
        let (revoked, lifetime) = (self.trust.revoked.clone(), self.trust.lifetime);
        self.trust = Arc::new(Trust {
            revoked,
            lifetime,
            ..Trust::default()
        });
    }

    /// For a backup that takes the place of `replaced`. The servers and their certificates stay, so what describes them does.
    pub fn keep_servers_of(&mut self, replaced: &Self) {
        let mut trust = Trust::clone(&replaced.trust);
        trust.lifetime = trust.lifetime.or(self.trust.lifetime);
        for (agent, until) in &self.trust.revoked {
            let known = trust.revoked.entry(agent.clone()).or_default();
            *known = (*until).max(*known);
        }
        self.trust = Arc::new(trust);
        self.autopilot.settled_size = replaced.autopilot.settled_size;
    }
}
