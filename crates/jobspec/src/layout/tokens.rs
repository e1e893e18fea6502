//! HCL cut into tokens that keep every byte, but for the blanks between them.

use crate::syntax::{Cursor, is_identifier};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Word,
    Number,
    /// An operator, a bracket or a separator.
    Symbol,
    LineEnd,
    /// With its line end.
    LineComment,
    BlockComment,
    /// A quote, or a heredoc's first line.
    TemplateStart,
    TemplateText,
    /// A quote, or a heredoc's marker.
    TemplateEnd,
    /// `${` or `%{`.
    SequenceStart,
    SequenceEnd,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Token<'a> {
    pub(super) kind: Kind,
    pub(super) text: &'a str,
}

impl Token<'_> {
    pub(super) fn is(&self, symbol: &str) -> bool {
        self.kind == Kind::Symbol && self.text == symbol
    }

    /// 1 if it opens a bracket, and -1 if it closes one.
    pub(super) fn nesting(&self) -> isize {
        match (self.kind, self.text) {
            (Kind::SequenceStart, _) | (Kind::Symbol, "(" | "[" | "{") => 1,
            (Kind::SequenceEnd, _) | (Kind::Symbol, ")" | "]" | "}") => -1,
            _ => 0,
        }
    }

    pub(super) fn ends_line(&self) -> bool {
        matches!(self.kind, Kind::LineEnd | Kind::LineComment)
    }
}

#[derive(Clone, Copy)]
enum Within<'a> {
    Braces,
    Sequence,
    Quotes,
    /// With its marker.
    Heredoc(&'a str),
}

const LONG_SYMBOLS: [&str; 9] = ["...", "==", "!=", "<=", ">=", "&&", "||", "=>", "::"];

/// For text that has been parsed. Of any other the tokens are arbitrary.
pub(super) fn split(text: &str) -> Vec<Token<'_>> {
    let (mut cursor, mut within, mut tokens) = (Cursor::new(text), Vec::new(), Vec::new());
    loop {
        let innermost = within.last().copied();
        if !matches!(innermost, Some(Within::Quotes | Within::Heredoc(_))) {
            cursor.take_while(|next| matches!(next, ' ' | '\t'));
        }
        if cursor.rest().is_empty() {
            return tokens;
        }
        let start = cursor.at;
        let kind = match innermost {
            Some(Within::Quotes) if cursor.take("\"") => Kind::TemplateEnd,
            Some(Within::Heredoc(marker))
                if text[..start].ends_with('\n') && take_marker(&mut cursor, marker) =>
            {
                Kind::TemplateEnd
            }
            Some(Within::Quotes) => template_part(&mut cursor, true),
            Some(Within::Heredoc(_)) => template_part(&mut cursor, false),
            Some(Within::Sequence) if cursor.take("~}") || cursor.take("}") => Kind::SequenceEnd,
            _ => code(&mut cursor),
        };
        let text = &text[start..cursor.at];
        match (kind, text) {
            (Kind::Symbol, "{") => within.push(Within::Braces),
            (Kind::SequenceStart, _) => within.push(Within::Sequence),
            (Kind::TemplateStart, "\"") => within.push(Within::Quotes),
            (Kind::TemplateStart, _) => {
                within.push(Within::Heredoc(
                    text.trim_start_matches(['<', '-']).trim_end(),
                ));
            }
            (Kind::Symbol, "}") | (Kind::SequenceEnd | Kind::TemplateEnd, _) => {
                within.pop();
            }
            _ => {}
        }
        tokens.push(Token { kind, text });
    }
}

fn take_marker(cursor: &mut Cursor<'_>, marker: &str) -> bool {
    let line = cursor.rest().lines().next().unwrap_or_default();
    line.trim() == marker && cursor.take(line)
}

/// The start of a sequence, or else text up to the next sequence, closing quote or line.
fn template_part(cursor: &mut Cursor<'_>, is_quoted: bool) -> Kind {
    if cursor.take("${") || cursor.take("%{") {
        cursor.take("~");
        return Kind::SequenceStart;
    }
    loop {
        if !(cursor.take("$${") || cursor.take("%%{")) {
            match cursor.next_char() {
                None | Some('\n') => return Kind::TemplateText,
                Some('\\') if is_quoted => {
                    cursor.next_char();
                }
                Some(_) => {}
            }
        }
        let rest = cursor.rest();
        if rest.starts_with("${") || rest.starts_with("%{") || (is_quoted && rest.starts_with('"'))
        {
            return Kind::TemplateText;
        }
    }
}

fn code(cursor: &mut Cursor<'_>) -> Kind {
    let rest = cursor.rest();
    let take_line = |cursor: &mut Cursor<'_>| {
        cursor.take_while(|next| next != '\n');
        cursor.take("\n");
    };
    if cursor.take("\n") || cursor.take("\r\n") {
        Kind::LineEnd
    } else if rest.starts_with('#') || rest.starts_with("//") {
        take_line(cursor);
        Kind::LineComment
    } else if let Some(length) = rest.strip_prefix("/*").and_then(|rest| rest.find("*/")) {
        cursor.at += length + "/**/".len();
        Kind::BlockComment
    } else if cursor.take("\"") {
        Kind::TemplateStart
    } else if cursor.take("<<") {
        take_line(cursor);
        Kind::TemplateStart
    } else if rest.starts_with(|first: char| first.is_ascii_digit()) {
        cursor.number();
        Kind::Number
    } else if is_identifier(&rest[..rest.ceil_char_boundary(1)]) {
        cursor.identifier();
        Kind::Word
    } else {
        if !LONG_SYMBOLS.iter().any(|symbol| cursor.take(symbol)) {
            cursor.next_char();
        }
        Kind::Symbol
    }
}
