//! Attributes and blocks.

use std::collections::BTreeSet;

use super::{Attribute, Block, Body, Cursor, Expression, Kind, Name};
use crate::error::Outcome;
use crate::value::Value;

/// In a driver's `config`, each label is one more level of nesting.
const MAX_LABELS: usize = 4;

pub(crate) fn parse_body(text: &str) -> Outcome<Body> {
    let mut cursor = Cursor::new(text);
    let body = cursor.body()?;
    if !cursor.rest().is_empty() {
        return Err(cursor.here().fault("this brace closes nothing"));
    }
    Ok(body)
}

pub(crate) fn parse_expression(text: &str) -> Outcome<Expression> {
    Cursor::new(text).enclosed(true, |cursor| {
        let expression = cursor.expression()?;
        match cursor.skip() {
            "" => Ok(expression),
            _ => Err(cursor.expected("the end of the value")),
        }
    })
}

impl Cursor<'_> {
    /// Stops before a closing brace, or at the end of the text.
    fn body(&mut self) -> Outcome<Body> {
        let mut body = Body::default();
        let mut names = BTreeSet::new();
        while !matches!(self.skip_lines().chars().next(), None | Some('}')) {
            let name = self.item_name()?;
            if self.eat("=") {
                if !names.insert(self.slice(name.span)) {
                    return Err(name
                        .span
                        .fault(format!("{:?} is set twice in this block", name.text)));
                }
                body.attributes.push(Attribute {
                    name,
                    value: self.expression()?,
                });
            } else {
                body.blocks.push(self.block(name)?);
            }
            self.end_of_item()?;
        }
        Ok(body)
    }

    fn item_name(&mut self) -> Outcome<Name> {
        if self.skip().starts_with('"') {
            let fault = self.here().fault("the name of a setting cannot be quoted");
            return Err(fault.help(
                "for keys with dots or spaces use an object, as in meta = { \"a.b\" = \"c\" }",
            ));
        }
        self.expect_identifier("a setting or a block")
    }

    fn end_of_item(&mut self) -> Outcome<()> {
        if self.skip().is_empty() || self.take_line_end() {
            return Ok(());
        }
        let fault = self.expected("the end of the line");
        Err(match self.rest().chars().next() {
            Some(',' | '}') => fault.help(
                "each setting, and each closing brace, goes on a line of its own, without commas",
            ),
            _ => fault,
        })
    }

    fn block(&mut self, kind: Name) -> Outcome<Block> {
        let mut labels = Vec::new();
        while !self.eat("{") {
            if labels.len() == MAX_LABELS {
                return Err(self.expected("`{`"));
            }
            labels.push(self.label(labels.is_empty())?);
        }
        let body = self.nested(|cursor| {
            cursor.skip();
            if cursor.take_line_end() {
                cursor.body()
            } else {
                cursor.one_line_body()
            }
        })?;
        if self.eat("}") {
            Ok(Block { kind, labels, body })
        } else if self.skip().is_empty() {
            Err(kind
                .span
                .fault(format!("this {} block is never closed", kind.text)))
        } else {
            Err(self.expected("`}`").help(ONE_LINE))
        }
    }

    fn one_line_body(&mut self) -> Outcome<Body> {
        let mut body = Body::default();
        if !matches!(self.skip().chars().next(), None | Some('}')) {
            let name = self.item_name()?;
            self.expect("=").map_err(|fault| fault.help(ONE_LINE))?;
            body.attributes.push(Attribute {
                name,
                value: self.expression()?,
            });
        }
        Ok(body)
    }

    fn label(&mut self, first: bool) -> Outcome<Name> {
        if !self.skip().starts_with('"') {
            return self.expect_identifier(if first { "`=` or `{`" } else { "`{`" });
        }
        let Expression { span, kind } = self.quoted()?;
        match kind {
            Kind::Literal(Value::Text(text)) => Ok(Name {
                text: text.to_string(),
                span,
            }),
            _ => Err(span
                .fault("a block's label cannot be computed")
                .help("use a dynamic block with `labels`, or a job's `id` and `name` settings")),
        }
    }
}

const ONE_LINE: &str = "a block on one line holds at most one setting; start a new line after `{`";
