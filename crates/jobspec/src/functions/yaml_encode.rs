//! Writing YAML byte for byte as Nomad does, since the text ends up in templates, where any
//! difference replaces the job's allocations.

use crate::value::Value;

/// A quoted string is folded at its first space beyond this column.
const WIDTH: usize = 80;

pub(super) fn encode(value: &Value) -> String {
    let mut writer = Writer::default();
    writer.value(value, 0);
    writer.new_line(0);
    if matches!(value, Value::Null | Value::Bool(_) | Value::Number(_)) {
        writer.push("...\n");
    }
    writer.text
}

#[derive(Default)]
struct Writer {
    text: String,
    column: usize,
}

impl Writer {
    fn push(&mut self, text: &str) {
        self.text.push_str(text);
        self.column = match text.rsplit_once('\n') {
            Some((_, last)) => last.chars().count(),
            None => self.column + text.chars().count(),
        };
    }

    fn new_line(&mut self, indent: usize) {
        if self.column > 0 {
            self.push("\n");
        }
        self.push(&" ".repeat(indent));
    }

    /// Starts where the writer is. Further lines start at `indent`.
    fn value(&mut self, value: &Value, indent: usize) {
        match (value, value.items(), value.entries()) {
            (Value::Text(text), ..) if suits_a_block(text) => self.block(text, indent.max(2)),
            (Value::Text(text), ..) => self.quoted(text, Some(indent.max(2))),
            (_, Ok(items @ [_, ..]), _) => {
                for (position, item) in items.iter().enumerate() {
                    if position > 0 {
                        self.new_line(indent);
                    }
                    self.push("- ");
                    self.value(item, indent + 2);
                }
            }
            (.., Ok(entries)) if !entries.is_empty() => {
                for (position, (key, value)) in entries.iter().enumerate() {
                    if position > 0 {
                        self.new_line(indent);
                    }
                    self.entry(key, value, indent);
                }
            }
            _ => self.push(&value.to_json_text()),
        }
    }

    fn entry(&mut self, key: &str, value: &Value, indent: usize) {
        self.quoted(key, None);
        self.push(":");
        let is_list = value.items().is_ok_and(|items| !items.is_empty());
        let inner = if is_list { indent } else { indent + 2 };
        if is_list || value.entries().is_ok_and(|entries| !entries.is_empty()) {
            self.new_line(inner);
        } else {
            self.push(" ");
        }
        self.value(value, inner);
    }

    fn block(&mut self, text: &str, indent: usize) {
        self.push(if text.starts_with([' ', '\n']) {
            "|2"
        } else {
            "|"
        });
        self.push(match text.strip_suffix('\n') {
            None => "-\n",
            Some(rest) if rest.is_empty() || rest.ends_with('\n') => "+\n",
            Some(_) => "\n",
        });
        for line in text.split_inclusive('\n') {
            if line != "\n" {
                self.new_line(indent);
            }
            self.push(line);
        }
    }

    fn quoted(&mut self, text: &str, fold_to: Option<usize>) {
        self.push("\"");
        for (at, c) in text.char_indices() {
            let (before, after) = (&text[..at], &text[at + c.len_utf8()..]);
            let may_fold =
                c == ' ' && !before.is_empty() && !after.is_empty() && !before.ends_with(' ');
            match fold_to.filter(|_| may_fold && self.column > WIDTH) {
                Some(indent) => {
                    self.new_line(indent);
                    self.push(if after.starts_with(' ') { "\\" } else { "" });
                }
                None => self.push(&escaped(c)),
            }
        }
        self.push("\"");
    }
}

fn is_printable(c: char) -> bool {
    matches!(c, ' '..='~' | '\u{a0}'..='\u{fffd}')
        && !matches!(c, '\u{2028}' | '\u{2029}' | '\u{feff}')
}

fn suits_a_block(text: &str) -> bool {
    text.contains('\n')
        && !text.contains(" \n")
        && !text.ends_with(' ')
        && text.chars().all(|c| c == '\n' || is_printable(c))
}

fn escaped(c: char) -> String {
    const SPECIAL: &str = "\"\\\0\x07\x08\t\n\x0b\x0c\r\x1b\u{85}\u{2028}\u{2029}";
    const LETTERS: &str = "\"\\0abtnvfreNLP";
    match (
        SPECIAL
            .chars()
            .zip(LETTERS.chars())
            .find(|(special, _)| *special == c),
        u32::from(c),
    ) {
        (Some((_, letter)), _) => format!("\\{letter}"),
        _ if is_printable(c) => c.to_string(),
        (_, code @ ..=0xff) => format!("\\x{code:02X}"),
        (_, code @ ..=0xffff) => format!("\\u{code:04X}"),
        (_, code) => format!("\\U{code:08X}"),
    }
}
