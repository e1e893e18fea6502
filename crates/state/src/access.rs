//! The tables of access control, and the commands that change them.

use std::sync::Arc;

use imbl::OrdMap;
use muster_model::Index;
use muster_model::acl::{Policy, Role, Terms, Token};
use muster_model::id::{AccessorId, RoleId};
use muster_model::node::SecretHash;
use serde::{Deserialize, Serialize};
use strum::VariantNames;

use crate::Refusal;

#[derive(Clone, Debug, Serialize, Deserialize, VariantNames)]
pub enum AccessCommand {
    /// Adds the first token, or another if `reset` is the index of the last bootstrap.
    Bootstrap {
        token: Token,
        reset: Option<Index>,
    },
    CreateToken(Token),
    UpdateToken {
        accessor: AccessorId,
        terms: Terms,
    },
    /// Refused if none of them exists.
    DeleteTokens(Vec<AccessorId>),
    PutPolicy(Policy),
    DeletePolicy(String),
    CreateRole(Role),
    UpdateRole(Role),
    DeleteRole(RoleId),
    /// Turns ACLs on or off. Tokens, policies and roles stay either way.
    SetEnabled(bool),
}

/// One piece of a snapshot.
#[derive(Serialize, Deserialize)]
pub(crate) enum AccessRecord {
    Header {
        index: Index,
        bootstrap: Index,
        #[serde(default)]
        enabled: Option<bool>,
    },
    Policy(Arc<Policy>),
    Role(Arc<Role>),
    Token(Arc<Token>),
}

#[derive(Clone, Default)]
pub struct Access {
    index: Index,
    /// 0 until there has been one.
    bootstrap: Index,
    /// `None` until [`AccessCommand::SetEnabled`] has been applied.
    enabled: Option<bool>,
    policies: OrdMap<String, Arc<Policy>>,
    roles: OrdMap<RoleId, Arc<Role>>,
    tokens: OrdMap<AccessorId, Arc<Token>>,
    by_secret: OrdMap<[u8; 32], AccessorId>,
}

impl Access {
    /// The index of the last change to any of the tables.
    pub fn index(&self) -> Index {
        self.index
    }

    /// Whether requests need a token. Where that was never recorded, a bootstrap shows it.
    pub fn is_enabled(&self) -> bool {
        self.enabled.unwrap_or(self.bootstrap != 0)
    }

    pub fn is_recorded_as_enabled(&self) -> bool {
        self.enabled == Some(true)
    }

    pub fn policy(&self, name: &str) -> Option<&Arc<Policy>> {
        self.policies.get(name)
    }

    pub fn policies(&self) -> impl DoubleEndedIterator<Item = &Arc<Policy>> {
        self.policies.values()
    }

    pub fn role(&self, id: RoleId) -> Option<&Arc<Role>> {
        self.roles.get(&id)
    }

    pub fn role_named(&self, name: &str) -> Option<&Arc<Role>> {
        self.roles().find(|role| role.name == name)
    }

    pub fn roles(&self) -> impl DoubleEndedIterator<Item = &Arc<Role>> {
        self.roles.values()
    }

    pub fn token(&self, accessor: AccessorId) -> Option<&Arc<Token>> {
        self.tokens.get(&accessor)
    }

    pub fn token_with_secret(&self, hash: &SecretHash) -> Option<&Arc<Token>> {
        self.token(*self.by_secret.get(&hash.0)?)
    }

    pub fn tokens(&self) -> impl DoubleEndedIterator<Item = &Arc<Token>> {
        self.tokens.values()
    }

    pub(crate) fn apply(&mut self, command: AccessCommand, index: Index) -> Result<(), Refusal> {
        match command {
            AccessCommand::Bootstrap { token, reset } => {
                self.check_reset(reset)?;
                self.create_token(token, index)?;
                self.bootstrap = index;
            }
            AccessCommand::CreateToken(token) => self.create_token(token, index)?,
            AccessCommand::UpdateToken { accessor, terms } => {
                let token = self.tokens.get_mut(&accessor);
                let token = Arc::make_mut(token.ok_or_else(|| missing("token"))?);
                (token.terms, token.modify_index) = (terms, index);
            }
            AccessCommand::DeleteTokens(accessors) => self.delete_tokens(&accessors)?,
            AccessCommand::PutPolicy(mut policy) => {
                let old = self.policy(&policy.name);
                policy.create_index = old.map_or(index, |old| old.create_index);
                policy.modify_index = index;
                self.restore(AccessRecord::Policy(Arc::new(policy)));
            }
            AccessCommand::DeletePolicy(name) => drop(self.policies.remove(&name)),
            AccessCommand::CreateRole(role) => self.put_role(role, index, index)?,
            AccessCommand::UpdateRole(role) => {
                let old = self.role(role.id).ok_or_else(|| missing("role"))?;
                self.put_role(role, old.create_index, index)?;
            }
            AccessCommand::DeleteRole(id) => {
                self.roles.remove(&id).ok_or_else(|| missing("role"))?;
            }
            AccessCommand::SetEnabled(enabled) => self.enabled = Some(enabled),
        }
        self.index = index;
        Ok(())
    }

    /// Whether a bootstrap would be accepted.
    pub fn check_reset(&self, reset: Option<Index>) -> Result<(), Refusal> {
        let last = self.bootstrap;
        let reason = match reset {
            _ if last == 0 || reset == Some(last) => return Ok(()),
            None => format!("ACL bootstrap already done (reset index: {last})"),
            Some(given) => {
                format!("Invalid bootstrap reset index (specified {given}, reset index: {last})")
            }
        };
        Err(Refusal::Invalid(reason))
    }

    fn create_token(&mut self, mut token: Token, index: Index) -> Result<(), Refusal> {
        if self.tokens.contains_key(&token.accessor)
            || self.by_secret.contains_key(&token.secret_hash.0)
        {
            return Err(Refusal::Conflict("that token exists already".into()));
        }
        (token.create_index, token.modify_index) = (index, index);
        self.restore(AccessRecord::Token(Arc::new(token)));
        Ok(())
    }

    fn delete_tokens(&mut self, accessors: &[AccessorId]) -> Result<(), Refusal> {
        let mut any = false;
        for token in accessors.iter().filter_map(|id| self.tokens.remove(id)) {
            self.by_secret.remove(&token.secret_hash.0);
            any = true;
        }
        any.then_some(()).ok_or_else(|| missing("token"))
    }

    fn put_role(&mut self, mut role: Role, created: Index, index: Index) -> Result<(), Refusal> {
        if (self.role_named(&role.name)).is_some_and(|other| other.id != role.id) {
            let reason = format!("role with name {} already exists", role.name);
            return Err(Refusal::Conflict(reason));
        }
        if let Some(name) = (role.policies.iter()).find(|name| self.policy(name).is_none()) {
            return Err(Refusal::Invalid(format!("cannot find policy {name}")));
        }
        (role.create_index, role.modify_index) = (created, index);
        self.restore(AccessRecord::Role(Arc::new(role)));
        Ok(())
    }

    /// What a backup's tables become when they take the place of `replaced`.
    pub(crate) fn restored_over(&self, replaced: &Self) -> Self {
        if !replaced.is_recorded_as_enabled() {
            return self.clone();
        }
        let tables = if self.bootstrap == 0 { replaced } else { self };
        Self {
            enabled: Some(true),
            ..tables.clone()
        }
    }

    pub(crate) fn records(&self) -> impl Iterator<Item = AccessRecord> {
        let (index, bootstrap, enabled) = (self.index, self.bootstrap, self.enabled);
        std::iter::once(AccessRecord::Header {
            index,
            bootstrap,
            enabled,
        })
        .chain(self.policies().cloned().map(AccessRecord::Policy))
        .chain(self.roles().cloned().map(AccessRecord::Role))
        .chain(self.tokens().cloned().map(AccessRecord::Token))
    }

    pub(crate) fn restore(&mut self, record: AccessRecord) {
        match record {
            AccessRecord::Header {
                index,
                bootstrap,
                enabled,
            } => {
                (self.index, self.bootstrap, self.enabled) = (index, bootstrap, enabled);
            }
            AccessRecord::Policy(policy) => drop(self.policies.insert(policy.name.clone(), policy)),
            AccessRecord::Role(role) => drop(self.roles.insert(role.id, role)),
            AccessRecord::Token(token) => {
                self.by_secret.insert(token.secret_hash.0, token.accessor);
                self.tokens.insert(token.accessor, token);
            }
        }
    }
}

fn missing(what: &str) -> Refusal {
    Refusal::NotFound(format!("ACL {what}"))
}
