//! Who is asking, what they may do, and the record of what they did.

mod audit;
mod caller;
mod rule;

pub(crate) use self::audit::{AuditLog, Record};
pub(crate) use self::caller::Caller;
pub(crate) use self::rule::{Denial, Rule};
