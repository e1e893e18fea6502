//! HCL2's syntax.
//!
//! The parser is our own because job files must mean here exactly what they mean to Nomad, and the
//! HCL crates differ from it in indented heredocs, line ends, repeated keys and numbers.

mod cursor;
mod expression;
mod structure;
mod template;
mod types;

pub(crate) use cursor::{Cursor, is_identifier};
pub(crate) use structure::{parse_body, parse_expression};

use crate::error::Span;
use crate::value::Value;

#[derive(Debug, Default)]
pub(crate) struct Body {
    pub attributes: Vec<Attribute>,
    pub blocks: Vec<Block>,
}

#[derive(Clone, Debug)]
pub(crate) struct Name {
    pub text: String,
    pub span: Span,
}

#[derive(Debug)]
pub(crate) struct Attribute {
    pub name: Name,
    pub value: Expression,
}

#[derive(Debug)]
pub(crate) struct Block {
    pub kind: Name,
    pub labels: Vec<Name>,
    pub body: Body,
}

#[derive(Debug)]
pub(crate) struct Expression {
    pub span: Span,
    pub kind: Kind,
}

#[derive(Debug)]
pub(crate) enum Kind {
    Literal(Value),
    Template(Vec<Part>),
    Tuple(Vec<Expression>),
    Object(Vec<(Expression, Expression)>),
    Name(String),
    /// In parentheses, or alone in `"${...}"`.
    Wrapped(Box<Expression>),
    Traversal(Box<Expression>, Vec<Step>),
    Call(Box<Call>),
    Negate(Box<Expression>),
    Not(Box<Expression>),
    /// Operators of one precedence, left to right. A list, so that a long sum is not a deep tree.
    Chain(Box<Expression>, Vec<(Operator, Expression)>),
    /// The condition, then the two results.
    Conditional(Box<[Expression; 3]>),
    For(Box<For>),
}

#[derive(Debug)]
pub(crate) struct Step {
    pub span: Span,
    pub kind: StepKind,
}

#[derive(Debug)]
pub(crate) enum StepKind {
    Attribute(String),
    Index(Expression),
    /// These steps, taken from each element.
    Splat(Vec<Step>),
}

#[derive(Debug)]
pub(crate) struct Call {
    pub name: Name,
    pub arguments: Vec<Expression>,
    /// The last argument is followed by `...`.
    pub expands: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operator {
    Or,
    And,
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

/// `for key, value in collection`
#[derive(Debug)]
pub(crate) struct Iteration {
    pub key: Option<String>,
    pub value: String,
    pub collection: Expression,
}

#[derive(Debug)]
pub(crate) struct For {
    pub iteration: Iteration,
    /// Set if the result is an object.
    pub key: Option<Expression>,
    pub value: Expression,
    /// Values of one key are gathered into a list.
    pub groups: bool,
    pub filter: Option<Expression>,
}

#[derive(Debug)]
pub(crate) enum Part {
    Text(String),
    Value(Expression),
    If(Expression, Vec<Part>, Vec<Part>),
    For(Iteration, Vec<Part>),
}

impl Body {
    pub(crate) fn attribute(&self, name: &str) -> Option<&Expression> {
        let found = self
            .attributes
            .iter()
            .find(|attribute| attribute.name.text == name)?;
        Some(&found.value)
    }
}
