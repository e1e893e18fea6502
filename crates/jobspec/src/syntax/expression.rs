//! Expressions, but for the insides of strings.

use super::{
    Call, Cursor, Expression, For, Iteration, Kind, Name, Operator, Step, StepKind, is_identifier,
};
use crate::error::Outcome;
use crate::value::{Number, Value};

/// With their precedence. A symbol comes before any that it starts with.
const OPERATORS: [(&str, Operator, u8); 13] = [
    ("||", Operator::Or, 1),
    ("&&", Operator::And, 2),
    ("==", Operator::Equal, 3),
    ("!=", Operator::NotEqual, 3),
    ("<=", Operator::LessOrEqual, 4),
    (">=", Operator::GreaterOrEqual, 4),
    ("<", Operator::Less, 4),
    (">", Operator::Greater, 4),
    ("+", Operator::Add, 5),
    ("-", Operator::Subtract, 5),
    ("*", Operator::Multiply, 6),
    ("/", Operator::Divide, 6),
    ("%", Operator::Remainder, 6),
];

impl Cursor<'_> {
    pub(super) fn expression(&mut self) -> Outcome<Expression> {
        let condition = self.chain(0)?;
        if !self.eat("?") {
            return Ok(condition);
        }
        self.nested(|cursor| {
            let yes = cursor.expression()?;
            cursor.expect(":")?;
            let no = cursor.expression()?;
            Ok(Expression {
                span: condition.span.to(no.span),
                kind: Kind::Conditional(Box::new([condition, yes, no])),
            })
        })
    }

    /// Operands joined by operators that bind tighter than `above`.
    fn chain(&mut self, above: u8) -> Outcome<Expression> {
        let first = self.unary()?;
        let mut rest = Vec::new();
        while let Some((operator, precedence)) = self.operator(above) {
            rest.push((operator, self.chain(precedence)?));
        }
        Ok(match rest.last() {
            None => first,
            Some((_, last)) => Expression {
                span: first.span.to(last.span),
                kind: Kind::Chain(Box::new(first), rest),
            },
        })
    }

    fn operator(&mut self, above: u8) -> Option<(Operator, u8)> {
        let start = self.at;
        let rest = self.skip();
        let found = OPERATORS
            .iter()
            .find(|(symbol, ..)| rest.starts_with(symbol));
        match found.filter(|(.., precedence)| *precedence > above && !rest.starts_with("/*")) {
            Some((symbol, operator, precedence)) => {
                self.at += symbol.len();
                Some((*operator, *precedence))
            }
            None => {
                self.at = start;
                None
            }
        }
    }

    fn unary(&mut self) -> Outcome<Expression> {
        self.skip();
        let start = self.at;
        let kind = if self.take("-") {
            Kind::Negate(Box::new(self.nested(Self::unary)?))
        } else if self.take("!") {
            Kind::Not(Box::new(self.nested(Self::unary)?))
        } else {
            let (term, steps) = (self.term()?, self.steps()?);
            if steps.is_empty() {
                return Ok(term);
            }
            Kind::Traversal(Box::new(term), steps)
        };
        Ok(Expression {
            span: self.since(start),
            kind,
        })
    }

    fn term(&mut self) -> Outcome<Expression> {
        let start = self.at;
        let kind = if self.rest().starts_with('"') {
            return self.quoted();
        } else if self.take("<<") {
            self.heredoc()?
        } else if self.take("(") {
            Kind::Wrapped(Box::new(self.bracketed(")")?))
        } else if self.take("[") {
            self.enclosed(true, Self::tuple)?
        } else if self.take("{") {
            self.enclosed(false, Self::object)?
        } else if self.rest().starts_with(|c: char| c.is_ascii_digit()) {
            self.literal_number(Self::number)?.kind
        } else {
            let name = self.expect_identifier("a value")?;
            self.name_or_call(name)?
        };
        Ok(Expression {
            span: self.since(start),
            kind,
        })
    }

    fn bracketed(&mut self, closing: &str) -> Outcome<Expression> {
        self.enclosed(true, |cursor| {
            let inner = cursor.expression()?;
            cursor.expect(closing)?;
            Ok(inner)
        })
    }

    fn literal_number<T>(&mut self, read: impl FnOnce(&mut Self) -> T) -> Outcome<Expression> {
        let start = self.at;
        read(self);
        let span = self.since(start);
        let number = Number::parse(self.slice(span))
            .ok_or_else(|| span.fault("this number is out of range"))?;
        Ok(Expression {
            span,
            kind: Kind::Literal(Value::Number(number)),
        })
    }

    fn name_or_call(&mut self, name: Name) -> Outcome<Kind> {
        if self.eat("(") {
            return self.enclosed(true, |cursor| cursor.call(name));
        }
        Ok(match name.text.as_str() {
            "true" => Kind::Literal(Value::Bool(true)),
            "false" => Kind::Literal(Value::Bool(false)),
            "null" => Kind::Literal(Value::Null),
            _ => Kind::Name(name.text),
        })
    }

    fn call(&mut self, name: Name) -> Outcome<Kind> {
        let mut call = Call {
            name,
            arguments: Vec::new(),
            expands: false,
        };
        while !self.eat(")") {
            if call.expands {
                return Err(self.expected("`)`"));
            }
            call.arguments.push(self.expression()?);
            call.expands = self.eat("...");
            if !call.expands {
                self.comma_or(')')?;
            }
        }
        Ok(Kind::Call(Box::new(call)))
    }

    fn comma_or(&mut self, closing: char) -> Outcome<()> {
        if self.eat(",") || self.skip().starts_with(closing) {
            return Ok(());
        }
        Err(self.expected(&format!("`,` or `{closing}`")))
    }

    fn tuple(&mut self) -> Outcome<Kind> {
        if self.eat_keyword("for") {
            return self.comprehension("]");
        }
        let mut items = Vec::new();
        while !self.eat("]") {
            items.push(self.expression()?);
            self.comma_or(']')?;
        }
        Ok(Kind::Tuple(items))
    }

    fn object(&mut self) -> Outcome<Kind> {
        self.skip_lines();
        if self.eat_keyword("for") {
            return self.enclosed(true, |cursor| cursor.comprehension("}"));
        }
        let mut entries = Vec::new();
        while !self.skip_lines().starts_with('}') {
            let key = self.object_key()?;
            if !self.eat("=") && !self.eat(":") {
                return Err(self.expected("`=`"));
            }
            entries.push((key, self.expression()?));
            self.skip();
            if !self.take_line_end() {
                self.comma_or('}')?;
            }
        }
        self.take("}");
        Ok(Kind::Object(entries))
    }

    fn object_key(&mut self) -> Outcome<Expression> {
        let mut key = self.expression()?;
        let written = self.slice(key.span);
        if is_identifier(written) {
            key.kind = Kind::Literal(Value::text(written));
        } else if matches!(&key.kind, Kind::Traversal(root, _) if matches!(root.kind, Kind::Name(_)))
        {
            let fault = key.span.fault("this key could be a name or a reference");
            return Err(fault.help("put a name in quotes, or a reference in parentheses"));
        }
        Ok(key)
    }

    /// What follows `for`, up to the end of the collection.
    pub(super) fn iteration(&mut self) -> Outcome<Iteration> {
        let mut value = self.expect_identifier("a variable name")?.text;
        let mut key = None;
        if self.eat(",") {
            key = Some(value);
            value = self.expect_identifier("a variable name")?.text;
        }
        if !self.eat_keyword("in") {
            return Err(self.expected("`in`"));
        }
        Ok(Iteration {
            key,
            value,
            collection: self.expression()?,
        })
    }

    fn comprehension(&mut self, closing: &str) -> Outcome<Kind> {
        let iteration = self.iteration()?;
        self.expect(":")?;
        let (mut key, mut value) = (None, self.expression()?);
        if closing == "}" {
            self.expect("=>")?;
            key = Some(std::mem::replace(&mut value, self.expression()?));
        }
        let groups = key.is_some() && self.eat("...");
        let filter = self
            .eat_keyword("if")
            .then(|| self.expression())
            .transpose()?;
        self.expect(closing)?;
        Ok(Kind::For(Box::new(For {
            iteration,
            key,
            value,
            groups,
            filter,
        })))
    }

    fn steps(&mut self) -> Outcome<Vec<Step>> {
        let mut steps = Vec::new();
        loop {
            let start = self.at;
            let kind = if self.eat_dot() {
                if self.eat("*") {
                    StepKind::Splat(self.dotted_steps()?)
                } else {
                    self.after_dot()?
                }
            } else if !self.eat("[") {
                return Ok(steps);
            } else if self.eat("*") {
                self.expect("]")?;
                StepKind::Splat(self.nested(Self::steps)?)
            } else {
                StepKind::Index(self.bracketed("]")?)
            };
            steps.push(Step {
                span: self.since(start),
                kind,
            });
        }
    }

    /// The older `.*` reaches only as far as the dots go.
    fn dotted_steps(&mut self) -> Outcome<Vec<Step>> {
        let mut steps = Vec::new();
        while self.eat_dot() {
            let start = self.at;
            let kind = self.after_dot()?;
            steps.push(Step {
                span: self.since(start),
                kind,
            });
        }
        Ok(steps)
    }

    fn eat_dot(&mut self) -> bool {
        let start = self.at;
        let found = self.eat(".") && !self.rest().starts_with("..");
        if !found {
            self.at = start;
        }
        found
    }

    fn after_dot(&mut self) -> Outcome<StepKind> {
        if self.skip().starts_with(|c: char| c.is_ascii_digit()) {
            let index = self.literal_number(|cursor| cursor.take_while(|c| c.is_ascii_digit()))?;
            return Ok(StepKind::Index(index));
        }
        Ok(StepKind::Attribute(
            self.expect_identifier("an attribute name")?.text,
        ))
    }
}
