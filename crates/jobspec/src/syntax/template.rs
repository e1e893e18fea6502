//! Quoted strings and heredocs, with their `${...}` and `%{...}`.

use super::{Cursor, Expression, Iteration, Kind, Part};
use crate::error::{Outcome, Span};
use crate::value::Value;

/// A template before its directives are paired up. No `Text` runs past the end of a line, because
/// `~` and the removal of indentation both work line by line.
enum Piece {
    Text(String),
    Value(Expression),
    If(Expression),
    For(Iteration),
    /// `else`, `endif` or `endfor`.
    Closer(&'static str, Span),
}

#[derive(Default)]
struct Pieces {
    pieces: Vec<Piece>,
    text: String,
    /// The last sequence ended in `~}`.
    strips_next: bool,
}

impl Pieces {
    fn end_text(&mut self) {
        let mut text = std::mem::take(&mut self.text);
        if text.is_empty() {
            return;
        }
        if std::mem::take(&mut self.strips_next) {
            text = text.trim_start().to_owned();
        }
        self.pieces.push(Piece::Text(text));
    }

    fn strip_previous(&mut self) {
        if let Some(Piece::Text(text)) = self.pieces.last_mut() {
            text.truncate(text.trim_end().len());
        }
    }

    /// Removes the indentation that all lines share. Blank lines do not count, and keep theirs.
    fn dedent(&mut self) {
        let (mut shared, mut at_line_start) = (usize::MAX, true);
        let mut indented = Vec::new();
        for piece in &mut self.pieces {
            let ends_line = matches!(piece, Piece::Text(text) if text.ends_with('\n'));
            match piece {
                _ if !at_line_start => {}
                Piece::Text(text) if ends_line && text.trim().is_empty() => {}
                Piece::Text(text) => {
                    shared = shared.min(text.chars().take_while(|c| c.is_whitespace()).count());
                    indented.push(text);
                }
                _ => shared = 0,
            }
            at_line_start = ends_line;
        }
        for text in indented {
            *text = text.chars().skip(shared).collect();
        }
    }
}

impl Cursor<'_> {
    pub(super) fn quoted(&mut self) -> Outcome<Expression> {
        let start = self.at;
        self.take("\"");
        let mut pieces = Pieces::default();
        loop {
            if self.sequence(&mut pieces)? {
                continue;
            }
            match self.next_char() {
                Some('"') => break,
                Some('\\') => pieces.text.push(self.escape()?),
                None | Some('\n' | '\r') => {
                    let fault = self
                        .since(start)
                        .fault("this string is not closed on its line");
                    return Err(
                        fault.help("add a quote, or use \\n or a heredoc for several lines")
                    );
                }
                Some(plain) => pieces.text.push(plain),
            }
        }
        pieces.end_text();
        let kind = self.assemble(pieces, start)?;
        Ok(Expression {
            span: self.since(start),
            kind,
        })
    }

    /// What follows `<<`.
    pub(super) fn heredoc(&mut self) -> Outcome<Kind> {
        let (marker, indented) = self.heredoc_opening()?;
        let mut pieces = Pieces::default();
        while !self.heredoc_closes(&marker)? {
            while !pieces.text.ends_with('\n') && !self.rest().is_empty() {
                if !self.sequence(&mut pieces)? {
                    pieces.text.extend(self.next_char());
                }
            }
            pieces.end_text();
        }
        if indented {
            pieces.dedent();
        }
        self.assemble(pieces, marker.span.start)
    }

    /// Reads an interpolation, a directive or an escape of either, if one starts here.
    fn sequence(&mut self, pieces: &mut Pieces) -> Outcome<bool> {
        let start = self.at;
        if !self.rest().starts_with(['$', '%']) {
            return Ok(false);
        }
        if self.take("$${") || self.take("%%{") {
            pieces.text += &self.slice(self.since(start))[1..];
            return Ok(true);
        }
        let interpolates = self.take("${");
        if !interpolates && !self.take("%{") {
            return Ok(false);
        }
        pieces.end_text();
        if self.take("~") {
            pieces.strip_previous();
        }
        self.enclosed(true, |cursor| {
            let piece = if interpolates {
                Piece::Value(cursor.expression()?)
            } else {
                cursor.directive(start)?
            };
            pieces.pieces.push(piece);
            pieces.strips_next = cursor.eat("~}");
            if pieces.strips_next || cursor.eat("}") {
                return Ok(true);
            }
            Err(cursor
                .expected("`}`")
                .help("to pass ${ or %{ on as it is, write $${ or %%{"))
        })
    }

    fn directive(&mut self, start: usize) -> Outcome<Piece> {
        if self.eat_keyword("if") {
            return Ok(Piece::If(self.expression()?));
        }
        if self.eat_keyword("for") {
            return Ok(Piece::For(self.iteration()?));
        }
        match ["else", "endif", "endfor"]
            .into_iter()
            .find(|word| self.eat_keyword(word))
        {
            Some(word) => Ok(Piece::Closer(word, self.since(start))),
            None => Err(self
                .expected("if, else, endif, for or endfor")
                .help("to pass %{ on as it is, write %%{")),
        }
    }

    fn assemble(&mut self, pieces: Pieces, start: usize) -> Outcome<Kind> {
        let lone = pieces.pieces.len() == 1;
        let (mut parts, _) = self.parts(&mut pieces.pieces.into_iter(), &[], self.since(start))?;
        Ok(match parts.pop() {
            None => Kind::Literal(Value::text("")),
            Some(Part::Text(text)) if parts.is_empty() => Kind::Literal(Value::text(&text)),
            // Alone in its string, a value keeps its type.
            Some(Part::Value(value)) if lone => Kind::Wrapped(Box::new(value)),
            Some(last) => {
                parts.push(last);
                Kind::Template(parts)
            }
        })
    }

    /// Takes pieces up to one of `closers`, which it returns too.
    fn parts(
        &mut self,
        pieces: &mut std::vec::IntoIter<Piece>,
        closers: &[&str],
        opener: Span,
    ) -> Outcome<(Vec<Part>, &'static str)> {
        let mut parts = Vec::new();
        while let Some(piece) = pieces.next() {
            match (piece, parts.last_mut()) {
                (Piece::Text(more), Some(Part::Text(text))) => text.push_str(&more),
                (Piece::Text(text), _) => parts.push(Part::Text(text)),
                (Piece::Value(value), _) => parts.push(Part::Value(value)),
                (Piece::If(condition), _) => parts.push(self.nested(|cursor| {
                    let (yes, closer) = cursor.parts(pieces, &["endif", "else"], condition.span)?;
                    let no = match closer {
                        "else" => cursor.parts(pieces, &["endif"], condition.span)?.0,
                        _ => Vec::new(),
                    };
                    Ok(Part::If(condition, yes, no))
                })?),
                (Piece::For(iteration), _) => {
                    let opener = iteration.collection.span;
                    let (body, _) =
                        self.nested(|cursor| cursor.parts(pieces, &["endfor"], opener))?;
                    parts.push(Part::For(iteration, body));
                }
                (Piece::Closer(word, _), _) if closers.contains(&word) => return Ok((parts, word)),
                (Piece::Closer(word, span), _) => {
                    return Err(span.fault(format!("this {word} matches nothing")));
                }
            }
        }
        match closers.first() {
            Some(closer) => Err(opener.fault(format!("this directive has no %{{ {closer} }}"))),
            None => Ok((parts, "")),
        }
    }
}
