//! Writing variables. They arrive sealed, and nothing here can read them.

use std::sync::Arc;

use muster_model::Index;
use muster_model::variable::{Sealed, Variable};

use super::{Transaction, not_found};
use crate::{Change, Delta, Refusal};

impl Transaction<'_> {
    /// Without `items` the variable is deleted, which is no error if there is none.
    pub(super) fn write_variable(
        &mut self,
        key: (String, String),
        items: Option<Sealed>,
        check_index: Option<Index>,
    ) -> Result<(), Refusal> {
        let old = self.state.variables.get(&key).cloned();
        let current = old.as_ref().map_or(0, |old| old.modify_index);
        if check_index.is_some_and(|expected| expected != current) {
            return Err(Refusal::Conflict(format!(
                "the variable is at index {current}"
            )));
        }
        let delta = match (items, old) {
            (None, None) => return Ok(()),
            (None, Some(old)) => {
                self.state.variables.remove(&key);
                Delta::Removed(old)
            }
            (Some(items), old) => {
                self.state
                    .namespace(&key.0)
                    .ok_or_else(|| not_found("namespace"))?;
                let new = Arc::new(Variable {
                    namespace: key.0.clone(),
                    path: key.1.clone(),
                    items,
                    create_index: old.as_ref().map_or(self.index, |old| old.create_index),
                    modify_index: self.index,
                    create_time: old.as_ref().map_or(self.time, |old| old.create_time),
                    modify_time: self.time,
                });
                self.state.variables.insert(key, new.clone());
                Delta::stored(old, new)
            }
        };
        self.state.indexes.variables = self.index;
        self.changes.push(Change::Variable(delta));
        Ok(())
    }
}
