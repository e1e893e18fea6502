//! The `${…}` references in a job that only a node can fill in, and the limit on what they stand for.

use super::{Job, Task, TaskGroup};

/// Of all the values that one environment puts in the place of references.
pub(crate) const MAX_FILLED_BYTES: usize = 4 << 20;

/// Why a reference is given no value.
#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub enum UnknownReference {
    #[error("${{{name}}} is neither a variable of the task nor a property of the node; {hint}")]
    Undefined { name: String, hint: String },
    #[error("the task's ${{...}} references stand for more than {most} bytes in all")]
    OverLimit { most: usize },
}

pub(crate) fn check_filled_size(bytes: usize) -> Result<(), UnknownReference> {
    let most = MAX_FILLED_BYTES;
    match bytes <= most {
        true => Ok(()),
        false => Err(UnknownReference::OverLimit { most }),
    }
}

/// The part of the limit that can be checked before a job has a node: the `meta` that a task's `env` refers to.
pub(super) fn check_meta_in_env(
    job: &Job,
    group: &TaskGroup,
    task: &Task,
) -> Result<(), UnknownReference> {
    let blocks = [&task.meta, &group.meta, &job.meta];
    let mut bytes = 0_usize;
    for mut rest in task.env.values().map(String::as_str) {
        while let Some((_, name, after)) = split_reference(rest) {
            let key = name.strip_prefix("NOMAD_META_");
            let value = key.and_then(|key| blocks.into_iter().find_map(|meta| meta.get(key)));
            bytes = bytes.saturating_add(value.map_or(0, String::len));
            rest = after;
        }
    }
    check_filled_size(bytes)
}

/// The text before the first `${name}`, the name, and the text after it.
pub(crate) fn split_reference(text: &str) -> Option<(&str, &str, &str)> {
    let end = text
        .find("${")
        .and_then(|open| Some(open + text[open..].find('}')?))?;
    let (before, name) = text[..end].rsplit_once("${")?;
    Some((before, name, &text[end + 1..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_innermost_complete_reference_is_found() {
        for (text, expected) in [
            ("é${a.b}c${d}", Some(("é", "a.b", "c${d}"))),
            ("} ${open ${inner}", Some(("} ${open ", "inner", ""))),
            ("$a {b} ${unclosed", None),
        ] {
            assert_eq!(split_reference(text), expected);
        }
    }
}
