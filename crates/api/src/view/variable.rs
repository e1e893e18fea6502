//! Variables, as users see them.

use muster_model::Index;
use muster_model::job::TextMap;
use muster_model::time::Timestamp;
use muster_model::variable as model;

use super::shape::shapes;

shapes! {
    pub struct Variable {
        namespace: String,
        path: String,
        create_index: Index,
        modify_index: Index,
        create_time: Timestamp,
        modify_time: Timestamp,
        /// Left out of lists.
        #[serde(skip_serializing_if = "TextMap::is_empty")]
        items: TextMap,
    }
}

/// Without its items.
impl From<&model::Variable> for Variable {
    fn from(variable: &model::Variable) -> Self {
        Self {
            namespace: variable.namespace.clone(),
            path: variable.path.clone(),
            create_index: variable.create_index,
            modify_index: variable.modify_index,
            create_time: variable.create_time,
            modify_time: variable.modify_time,
            items: TextMap::new(),
        }
    }
}
