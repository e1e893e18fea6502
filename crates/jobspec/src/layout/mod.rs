//! HCL's canonical layout, as `nomad fmt` writes it. Only the blanks between tokens change.

mod tokens;

use unicode_segmentation::UnicodeSegmentation;

use self::tokens::{Kind, Token};
use crate::syntax::parse_body;
use crate::{Error, Source};

const INDENT: usize = 2;
/// Aligning many lines with one very long one could otherwise fill the memory.
const MAX_ALIGNED_COLUMN: usize = 1000;

/// Keeps line ends and a byte order mark. Text that is not valid HCL is an error.
pub fn format(name: &str, text: &str) -> Result<String, Error> {
    Source::new(name, text).parse(parse_body)?;
    let body = text.trim_start_matches('\u{feff}');
    let mark = &text[..text.len() - body.len()];
    let formatted = match body.contains('\n') {
        true => lay_out(body),
        false => lay_out(&body.replace('\r', "\n")).map(|text| text.replace('\n', "\r")),
    };
    let formatted = formatted.map(|body| format!("{mark}{body}"));
    formatted
        .filter(|text| Source::new(name, text).parse(parse_body).is_ok())
        .ok_or_else(|| {
            Error::new(format!(
                "{name} cannot be formatted without changing its meaning"
            ))
        })
}

/// `None` if tokens would run together, as `1 .5` would.
fn lay_out(text: &str) -> Option<String> {
    let tokens = tokens::split(text);
    let mut open = Vec::new();
    let lines = tokens.split_inclusive(Token::ends_line);
    let mut lines: Vec<_> = lines.map(|line| Line::new(line, &mut open)).collect();
    align(&mut lines, |line| &mut line.value);
    align(&mut lines, |line| &mut line.comment);
    let formatted: String = lines.into_iter().map(|line| line.text).collect();
    (tokens::split(&formatted) == tokens).then_some(formatted)
}

struct Line {
    text: String,
    /// From the `=` on, if that is aligned with its neighbours'. It has yet to be added to `text`, as has the comment.
    value: Option<String>,
    comment: Option<String>,
}

impl Line {
    /// `open` has, for each level of indentation, how many of the brackets that began it are still open.
    fn new(tokens: &[Token<'_>], open: &mut Vec<usize>) -> Self {
        let (code, comment) = match tokens {
            [code @ .., last] if !code.is_empty() && last.kind == Kind::LineComment => {
                (code, Some(last.text.to_owned()))
            }
            _ => (tokens, None),
        };
        let depth = indentation(nesting(code), open);
        let equals = code.iter().position(|token| token.is("="));
        let equals = equals.filter(|at| *at > 0 && nesting(&code[*at..]) == 0);
        let (start, value) = code.split_at(equals.unwrap_or(code.len()));
        let is_blank = start[0].kind == Kind::LineEnd;
        Self {
            text: " ".repeat(if is_blank { 0 } else { depth * INDENT }) + &spaced(start),
            value: equals.map(|_| spaced(value)),
            comment,
        }
    }
}

/// How many more brackets open than close, up to any heredoc.
fn nesting(tokens: &[Token<'_>]) -> isize {
    let is_heredoc = |token: &Token<'_>| token.kind == Kind::TemplateStart && token.text != "\"";
    let before_heredoc = tokens.iter().take_while(|token| !is_heredoc(token));
    before_heredoc.map(Token::nesting).sum()
}

/// A line that opens brackets indents those after it by one level, however many it opens.
fn indentation(nesting: isize, open: &mut Vec<usize>) -> usize {
    let mut count = nesting.unsigned_abs();
    if nesting > 0 {
        open.push(count);
        return open.len() - 1;
    }
    while let Some(innermost) = open.pop_if(|innermost| *innermost <= count) {
        count -= innermost;
    }
    if let Some(innermost) = open.last_mut() {
        *innermost -= count;
    }
    open.len()
}

/// Adds one cell to each line that has it. In neighbouring lines it starts in one column.
fn align(lines: &mut [Line], cell: fn(&mut Line) -> &mut Option<String>) {
    let cells = lines
        .iter_mut()
        .map(|line| (cell(line).take(), &mut line.text));
    let mut cells: Vec<_> = cells.collect();
    let width = |text: &str| text.graphemes(true).count();
    for run in cells.split_mut(|(cell, _)| cell.is_none()) {
        let widths = run.iter().map(|(_, text)| width(text));
        let column = widths.filter(|width| *width <= MAX_ALIGNED_COLUMN).max();
        for (cell, text) in run {
            let padding = column.unwrap_or(0).saturating_sub(width(text)) + 1;
            text.push_str(&" ".repeat(padding));
            text.extend(cell.take());
        }
    }
}

fn spaced(tokens: &[Token<'_>]) -> String {
    let mut text = String::new();
    for (at, token) in tokens.iter().enumerate() {
        text += token.text;
        let before = at.checked_sub(1).map(|at| &tokens[at]);
        if tokens
            .get(at + 1)
            .is_some_and(|next| has_space(before, token, next))
        {
            text.push(' ');
        }
    }
    text
}

/// Whether a space goes between `left` and `right`.
fn has_space(before: Option<&Token<'_>>, left: &Token<'_>, right: &Token<'_>) -> bool {
    let is_in_template = matches!(left.kind, Kind::TemplateStart | Kind::TemplateText)
        || matches!(
            right.kind,
            Kind::TemplateText | Kind::TemplateEnd | Kind::SequenceStart
        );
    let clings_to_left = [".", "::", ",", "..."]
        .iter()
        .any(|symbol| right.is(symbol));
    if is_in_template || clings_to_left || right.kind == Kind::LineEnd {
        return false;
    }
    let ends_operand =
        |token: &Token<'_>| matches!(token.kind, Kind::Word | Kind::Number) || token.nesting() < 0;
    match (left.kind, left.text) {
        (Kind::Symbol, "." | "::" | "!") => false,
        (Kind::Symbol, ",") => true,
        (Kind::Symbol, "-") => {
            before.is_some_and(|before| before.kind != Kind::Symbol || before.nesting() < 0)
        }
        (Kind::Word, _) if right.is("(") => false,
        (Kind::Word, "in") if before.is_some_and(|before| before.kind == Kind::Word) => true,
        _ if right.is("[") && ends_operand(left) => false,
        (Kind::Symbol, "{") => !right.is("}"),
        _ if right.is("}") => true,
        (Kind::SequenceStart, _) => right.is("{"),
        _ if right.kind == Kind::SequenceEnd => left.is("}"),
        _ => left.nesting() <= 0 && right.nesting() >= 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(text: &str, expected: &str) {
        assert_eq!(format("f", text).unwrap(), expected);
        assert_eq!(format("f", expected).unwrap(), expected);
    }

    #[test]
    fn blocks_are_indented_and_neighbours_aligned() {
        check(
            "job   \"x\"{\na=1 # one\n\tlong=[1,-2] // two\nm={\nb=3 - 1\n}\n  \ne {  }\n}",
            "job \"x\" {\n  a    = 1       # one\n  long = [1, -2] // two\n  m = {\n    b = 3 - 1\n  }\n\n  e {}\n}",
        );
    }

    #[test]
    fn the_text_of_strings_and_heredocs_is_kept() {
        check(
            "a=\"x  = \\\" ${ b } $${ c } # d\"\nh=<<-E\n   y=  ${ 1+2 } \\\n  \n   E\n",
            "a = \"x  = \\\" ${b} $${ c } # d\"\nh = <<-E\n   y=  ${1 + 2} \\\n  \n   E\n",
        );
    }

    #[test]
    fn line_ends_and_a_byte_order_mark_are_kept() {
        check(
            "\u{feff}a=1 # c\r\nh=<<E\r\n x\r\nE\r\nb=2\n",
            "\u{feff}a = 1 # c\r\nh = <<E\r\n x\r\nE\r\nb = 2\n",
        );
        check("a=1\rbb=2\r", "a  = 1\rbb = 2\r");
    }

    #[test]
    fn what_is_invalid_or_would_change_its_meaning_is_refused() {
        assert!(format("f", "a = {").is_err());
        let error = format("f", "a = 1 .5").unwrap_err();
        assert!(
            error.to_string().contains("changing its meaning"),
            "{error}"
        );
    }
}
