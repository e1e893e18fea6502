//! Patterns in which `*` stands for any text.

/// How much of `name` the pattern's stars stand for, if it matches.
pub(crate) fn starred_bytes(pattern: &str, name: &str) -> Option<usize> {
    let mut pieces = pattern.split('*');
    let mut rest = name.strip_prefix(pieces.next()?)?;
    match pieces.next_back() {
        None if rest.is_empty() => {}
        None => return None,
        Some(last) => rest = rest.strip_suffix(last)?,
    }
    let mut starred = rest.len();
    for piece in pieces {
        rest = rest.split_once(piece)?.1;
        starred -= piece.len();
    }
    Some(starred)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_text() {
        for (pattern, name, starred) in [
            ("web", "web", Some(0)),
            ("web", "web2", None),
            ("*", "", Some(0)),
            ("a*a", "a", None),
            ("a*b*c", "a-b-b-c", Some(4)),
            ("a*b*c", "a-c", None),
            ("*é", "café", Some(3)),
        ] {
            assert_eq!(starred_bytes(pattern, name), starred, "{pattern} {name}");
        }
    }
}
