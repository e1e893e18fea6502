//! Expressions that stand for types.

use super::{Expression, Kind};
use crate::error::Outcome;
use crate::value::{Type, Value};

impl Expression {
    /// Reads a type such as `list(string)`.
    pub(crate) fn to_type(&self, allows_any: bool) -> Outcome<Type> {
        let inner = |expression: &Self| expression.to_type(allows_any);
        let invalid = || {
            self.span.fault("this is not a type").help(
                "types are written without quotes: string, number, bool, list(T), set(T), map(T), \
                 tuple([T, ...]) or object({ name = T, ... })",
            )
        };
        let call = match &self.kind {
            Kind::Name(name) => {
                return match name.as_str() {
                    "string" => Ok(Type::Text),
                    "number" => Ok(Type::Number),
                    "bool" => Ok(Type::Bool),
                    "any" if allows_any => Ok(Type::Any),
                    _ => Err(invalid()),
                };
            }
            Kind::Call(call) if call.arguments.len() == 1 => call,
            _ => return Err(invalid()),
        };
        let argument = &call.arguments[0];
        match (call.name.text.as_str(), &argument.kind) {
            ("list", _) => Ok(Type::List(Box::new(inner(argument)?))),
            ("set", _) => Ok(Type::Set(Box::new(inner(argument)?))),
            ("map", _) => Ok(Type::Map(Box::new(inner(argument)?))),
            ("tuple", Kind::Tuple(items)) => items
                .iter()
                .map(inner)
                .collect::<Outcome<_>>()
                .map(Type::Tuple),
            ("object", Kind::Object(entries)) => entries
                .iter()
                .map(|(key, value)| match &key.kind {
                    Kind::Literal(Value::Text(name)) => Ok((name.clone(), inner(value)?)),
                    _ => Err(invalid()),
                })
                .collect::<Outcome<_>>()
                .map(Type::Object),
            _ => Err(invalid()),
        }
    }
}
