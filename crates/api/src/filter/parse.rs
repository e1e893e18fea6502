//! The syntax of filters. `not` binds tighter than `and`, and that tighter than `or`.

use muster_model::job::operator::compile_pattern;

use super::{Condition, FilterError, Quantified, Selector, Test};

const MAX_BYTES: usize = 16 << 10;
const MAX_NESTING: usize = 32;
const MAX_PATTERNS: usize = 32;

type Parsed<T> = Result<T, FilterError>;

pub(super) fn condition(text: &str) -> Parsed<Condition> {
    if text.len() > MAX_BYTES {
        return Err(FilterError::Syntax(format!(
            "the filter is longer than {MAX_BYTES} bytes"
        )));
    }
    let mut parser = Parser {
        text,
        rest: text,
        patterns: 0,
    };
    let condition = parser.disjunction(0)?;
    if !parser.rest.trim().is_empty() {
        return Err(parser.error("expected `and`, `or` or the end"));
    }
    Ok(condition)
}

struct Parser<'a> {
    text: &'a str,
    rest: &'a str,
    patterns: usize,
}

/// Until the operator is known, it could be a selector or a value.
enum Operand {
    Quoted(String),
    Bare(Selector),
}

impl Operand {
    fn into_value(self) -> String {
        match self {
            Self::Quoted(text) => text,
            Self::Bare(parts) => parts.join("."),
        }
    }

    /// A quoted selector is a JSON pointer.
    fn into_selector(self) -> Option<Selector> {
        match self {
            Self::Quoted(pointer) => {
                let parts = pointer.strip_prefix('/')?.split('/');
                Some(
                    parts
                        .map(|part| part.replace("~1", "/").replace("~0", "~"))
                        .collect(),
                )
            }
            Self::Bare(parts) => Some(parts),
        }
    }
}

fn is_word_character(c: char) -> bool {
    c.is_alphanumeric() || matches!(c, '_' | '/' | '-')
}

impl<'a> Parser<'a> {
    fn error(&self, message: &str) -> FilterError {
        let before = &self.text[..self.text.len() - self.rest.trim_start().len()];
        FilterError::Syntax(format!(
            "at character {}: {message}",
            before.chars().count() + 1
        ))
    }

    fn symbol(&mut self, symbol: &str) -> bool {
        let after = self.rest.trim_start().strip_prefix(symbol);
        self.rest = after.unwrap_or(self.rest);
        after.is_some()
    }

    fn expect(&mut self, symbol: &str) -> Parsed<()> {
        if self.symbol(symbol) {
            Ok(())
        } else {
            Err(self.error(&format!("expected `{symbol}`")))
        }
    }

    fn word(&mut self) -> Option<&'a str> {
        let start = self.rest.trim_start();
        self.rest = start.trim_start_matches(is_word_character);
        Some(&start[..start.len() - self.rest.len()]).filter(|word| !word.is_empty())
    }

    fn name(&mut self) -> Parsed<String> {
        self.word()
            .map(str::to_owned)
            .ok_or_else(|| self.error("expected a field or a value"))
    }

    fn keyword(&mut self, keyword: &str) -> bool {
        let start = self.rest;
        let found = self.word() == Some(keyword);
        if !found {
            self.rest = start;
        }
        found
    }

    fn disjunction(&mut self, depth: usize) -> Parsed<Condition> {
        let conjunction = |parser: &mut Self| {
            parser
                .series("and", |parser| parser.term(depth))
                .map(Condition::And)
        };
        self.series("or", conjunction).map(Condition::Or)
    }

    fn series(
        &mut self,
        keyword: &str,
        part: impl Fn(&mut Self) -> Parsed<Condition>,
    ) -> Parsed<Vec<Condition>> {
        let mut parts = vec![part(self)?];
        while self.keyword(keyword) {
            parts.push(part(self)?);
        }
        Ok(parts)
    }

    fn term(&mut self, depth: usize) -> Parsed<Condition> {
        if depth > MAX_NESTING {
            return Err(self.error(&format!(
                "the filter is nested more than {MAX_NESTING} levels deep"
            )));
        }
        if self.keyword("not") {
            return Ok(Condition::Not(Box::new(self.term(depth + 1)?)));
        }
        if self.symbol("(") {
            let inner = self.disjunction(depth + 1)?;
            return self.expect(")").map(|()| inner);
        }
        match ["all", "any"].into_iter().find(|word| self.keyword(word)) {
            Some(word) => self.quantified(word == "all", depth + 1),
            None => self.test(),
        }
    }

    fn quantified(&mut self, all: bool, depth: usize) -> Parsed<Condition> {
        let collection = self.operand()?;
        let collection = self.selector(collection)?;
        if !self.keyword("as") {
            return Err(self.error("expected `as`"));
        }
        let names = (
            self.name()?,
            self.symbol(",").then(|| self.name()).transpose()?,
        );
        self.expect("{")?;
        let condition = self.disjunction(depth)?;
        self.expect("}")?;
        Ok(Condition::Each(Box::new(Quantified {
            all,
            collection,
            names,
            condition,
        })))
    }

    fn test(&mut self) -> Parsed<Condition> {
        let mut subject = self.operand()?;
        let is = self.keyword("is");
        let differs = !is && self.symbol("!=");
        let not = !differs && self.keyword("not");
        let test = if is {
            self.state()?
        } else if differs || (!not && self.symbol("==")) {
            Test::Equals(self.operand()?.into_value())
        } else if self.keyword("contains") {
            Test::Contains(self.operand()?.into_value())
        } else if self.keyword("in") {
            Test::Contains(std::mem::replace(&mut subject, self.operand()?).into_value())
        } else if self.keyword("matches") {
            self.pattern()?
        } else {
            return Err(self.error("expected ==, !=, contains, in, matches or is"));
        };
        let test = Condition::Test(self.selector(subject)?, test);
        Ok(if differs || not {
            Condition::Not(Box::new(test))
        } else {
            test
        })
    }

    fn state(&mut self) -> Parsed<Test> {
        if self.keyword("empty") {
            Ok(Test::IsEmpty)
        } else if self.keyword("nil") {
            Ok(Test::IsNil)
        } else {
            Err(self.error("expected `empty` or `nil`"))
        }
    }

    fn pattern(&mut self) -> Parsed<Test> {
        self.patterns += 1;
        if self.patterns > MAX_PATTERNS {
            return Err(self.error(&format!(
                "a filter may have at most {MAX_PATTERNS} regular expressions"
            )));
        }
        let pattern = compile_pattern(&self.operand()?.into_value());
        pattern.map(Test::Matches).map_err(FilterError::Pattern)
    }

    fn selector(&self, operand: Operand) -> Parsed<Selector> {
        operand
            .into_selector()
            .ok_or_else(|| self.error("a field's name goes without quotes"))
    }

    fn operand(&mut self) -> Parsed<Operand> {
        if let Some(text) = self.quoted()? {
            return Ok(Operand::Quoted(text));
        }
        let mut parts = vec![self.name()?];
        loop {
            if self.symbol(".") {
                parts.push(self.name()?);
            } else if self.symbol("[") {
                parts.push(
                    self.quoted()?
                        .ok_or_else(|| self.error("expected a key in quotes"))?,
                );
                self.expect("]")?;
            } else {
                return Ok(Operand::Bare(parts));
            }
        }
    }

    /// Backticks take their text as it is; double quotes have JSON's escapes.
    fn quoted(&mut self) -> Parsed<Option<String>> {
        let start = self.rest.trim_start();
        let found = match start.split_at_checked(1) {
            Some(("`", raw)) => raw
                .split_once('`')
                .map(|(text, rest)| (text.to_owned(), rest)),
            Some(("\"", _)) => {
                let mut json = serde_json::Deserializer::from_str(start).into_iter();
                json.next()
                    .and_then(Result::ok)
                    .map(|text| (text, &start[json.byte_offset()..]))
            }
            _ => return Ok(None),
        };
        let (text, rest) = found
            .ok_or_else(|| self.error("this string is never closed, or has an invalid escape"))?;
        self.rest = rest;
        Ok(Some(text))
    }
}
