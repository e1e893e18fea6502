//! `dynamic` blocks, which stand for one block per element of a collection.

use super::{allow_only, labels};
use crate::error::Outcome;
use crate::eval::{Evaluator, Scope};
use crate::syntax::{Block, Body, Expression, Kind, Name};
use crate::value::{Entries, Value};

/// A block as written, or one of those that a `dynamic` block stands for.
pub(super) struct Instance<'a> {
    pub kind: &'a Name,
    pub labels: &'a [Name],
    pub body: &'a Body,
    pub scope: &'a Scope<'a>,
}

/// The kind of block that this one is, or stands for.
pub(super) fn kind_of(block: &Block) -> Outcome<&Name> {
    if block.kind.text != "dynamic" {
        return Ok(&block.kind);
    }
    labels(&block.kind, &block.labels).map(|[kind]| kind)
}

pub(super) fn expand(
    evaluator: &Evaluator<'_>,
    block: &Block,
    scope: &Scope<'_>,
    mut visit: impl FnMut(&Instance<'_>) -> Outcome<()>,
) -> Outcome<()> {
    let (kind, body) = (kind_of(block)?, &block.body);
    if block.kind.text != "dynamic" {
        return visit(&Instance {
            kind,
            labels: &block.labels,
            body,
            scope,
        });
    }
    allow_only(body, &["for_each", "iterator", "labels"], &["content"])?;
    let (Some(collection), [content]) = (body.attribute("for_each"), &body.blocks[..]) else {
        return Err(block
            .kind
            .span
            .fault("a dynamic block needs for_each and exactly one content block"));
    };
    labels::<0>(&content.kind, &content.labels)?;
    let iterator = match body.attribute("iterator") {
        None => &kind.text,
        Some(Expression {
            kind: Kind::Name(name),
            ..
        }) => name,
        Some(other) => return Err(other.span.fault("iterator must be a name, without quotes")),
    };
    let label_expressions = match body.attribute("labels") {
        None => &[][..],
        Some(Expression {
            kind: Kind::Tuple(items),
            ..
        }) => items,
        Some(other) => {
            return Err(other
                .span
                .fault("labels must be written as a list, in brackets"));
        }
    };
    for (key, value) in evaluator.evaluate_as(collection, scope, Value::pairs)? {
        let element = Entries::from([("key".into(), key), ("value".into(), value)]);
        let scope = &scope.with(iterator, Value::object(element));
        let label = |label: &Expression| {
            let text = evaluator
                .evaluate_as(label, scope, Value::to_text)?
                .to_string();
            Ok(Name {
                text,
                span: label.span,
            })
        };
        let labels = &label_expressions
            .iter()
            .map(label)
            .collect::<Outcome<Vec<_>>>()?;
        visit(&Instance {
            kind,
            labels,
            body: &content.body,
            scope,
        })?;
    }
    Ok(())
}
