//! The `KEY=value` lines of a template with `env = true`. Errors do not quote them: they hold secrets.

use std::str::Chars;

use muster_model::job::TextMap;
use muster_model::text::without_bom;

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("line {line} of its output: {problem}")]
pub(crate) struct BadLine {
    line: usize,
    problem: &'static str,
}

pub(super) fn parse(text: &str) -> Result<TextMap, BadLine> {
    let text = without_bom(text);
    let lines = text.lines().map(str::trim).zip(1..);
    lines
        .filter(|(line, _)| !line.is_empty() && !line.starts_with('#'))
        .map(|(line, number)| {
            assignment(line).map_err(|problem| BadLine {
                line: number,
                problem,
            })
        })
        .collect()
}

fn assignment(line: &str) -> Result<(String, String), &'static str> {
    let (key, value) = line.split_once('=').ok_or("there is no \"=\"")?;
    let key = key.strip_prefix("export ").unwrap_or(key).trim();
    let is_name = key.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && key
            .chars()
            .all(|each| each.is_ascii_alphanumeric() || "_./".contains(each));
    if !is_name {
        return Err("a name has letters, digits and \"_./\", and starts with a letter or \"_\"");
    }
    let value = unquote(value.trim_start())?;
    if value.contains('\0') {
        return Err("a value cannot hold a NUL");
    }
    Ok((key.into(), value))
}

/// Quoted and bare pieces may follow each other. A bare `#` starts a comment.
fn unquote(text: &str) -> Result<String, &'static str> {
    let (mut value, mut rest, mut quote) = (String::new(), text.chars(), None);
    // How much of `value` is not bare space at its end.
    let mut length = 0;
    while let Some(character) = rest.next() {
        match (quote, character) {
            (None, '#') => break,
            (None, '"' | '\'') => quote = Some(character),
            (Some(open), _) if open == character => quote = None,
            (Some('"'), '\\') => {
                value.push(escape(&mut rest).ok_or("an escape is not one of JSON's")?)
            }
            _ => value.push(character),
        }
        if quote.is_some() || !character.is_whitespace() {
            length = value.len();
        }
    }
    value.truncate(length);
    quote.map_or(Ok(value), |_| Err("a quotation mark is not closed"))
}

fn escape(rest: &mut Chars<'_>) -> Option<char> {
    let unit =
        |rest: &mut Chars<'_>| u16::from_str_radix(&rest.take(4).collect::<String>(), 16).ok();
    match rest.next()? {
        itself @ ('"' | '\\' | '/') => Some(itself),
        'b' => Some('\u{8}'),
        'f' => Some('\u{c}'),
        'n' => Some('\n'),
        'r' => Some('\r'),
        't' => Some('\t'),
        'u' => {
            let first = unit(rest)?;
            char::from_u32(first.into()).or_else(|| {
                *rest = rest.as_str().strip_prefix("\\u")?.chars();
                char::decode_utf16([first, unit(rest)?]).next()?.ok()
            })
        }
        _ => None,
    }
}
