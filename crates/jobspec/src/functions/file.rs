//! Paths and files. Whatever would tell something about this machine needs `Options::files`.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};

use super::{Arguments, Function};
use crate::error::Outcome;
use crate::source::read_bounded;
use crate::value::Value;

/// What looking at one directory entry costs of the evaluator's budget.
const ENTRY_WEIGHT: usize = 512;
const MAX_PATTERN_BYTES: usize = 256;

pub(super) const FUNCTIONS: &[Function] = &[
    ("abspath", 1..=1, abspath),
    ("basename", 1..=1, |args| args.map_text(basename)),
    ("dirname", 1..=1, |args| {
        args.map_text(|path| clean(&path[..path.rfind('/').map_or(0, |at| at + 1)]))
    }),
    ("file", 1..=1, file),
    ("filebase64", 1..=1, |args| {
        Ok(Value::text(&BASE64_STANDARD.encode(read(args)?)))
    }),
    ("fileexists", 1..=1, |args| {
        is_file(args, &locate(args)?).map(Value::Bool)
    }),
    ("fileset", 2..=2, fileset),
    ("pathexpand", 1..=1, |args| Ok(Value::text(&expand(args)?))),
];

fn basename(path: &str) -> String {
    match path.split('/').rfind(|name| !name.is_empty()) {
        Some(name) => name.to_owned(),
        None => clean(path),
    }
}

/// The shortest path that means the same, if links are ignored.
fn clean(path: &str) -> String {
    let root = if path.starts_with('/') { "/" } else { "" };
    let mut names = Vec::new();
    for name in path.split('/') {
        match name {
            "" | "." => {}
            ".." if names.pop_if(|last| *last != "..").is_some() || !root.is_empty() => {}
            _ => names.push(name),
        }
    }
    if root.is_empty() && names.is_empty() {
        ".".to_owned()
    } else {
        format!("{root}{}", names.join("/"))
    }
}

fn base<'a>(args: &'a Arguments<'_>) -> Outcome<&'a Path> {
    args.files.ok_or_else(|| {
        args.fail("file system functions are switched off here")
            .help("pass the contents in as a variable")
    })
}

/// The first argument, with a leading `~` replaced.
fn expand(args: &Arguments<'_>) -> Outcome<String> {
    let path = args.text(0)?;
    let Some(rest) = path.strip_prefix('~') else {
        return Ok(path.to_string());
    };
    base(args)?;
    if !rest.is_empty() && !rest.starts_with('/') {
        return Err(args.reject(0, "only your own home directory can be written with ~"));
    }
    let home = std::env::home_dir().ok_or_else(|| args.fail("there is no home directory"))?;
    Ok(clean(&format!("{}{rest}", home.display())))
}

fn locate(args: &Arguments<'_>) -> Outcome<PathBuf> {
    args.charge(ENTRY_WEIGHT)?;
    Ok(base(args)?.join(expand(args)?))
}

fn abspath(args: &Arguments<'_>) -> Outcome<Value> {
    let path = Path::new(".").join(base(args)?).join(&*args.text(0)?);
    let absolute = std::path::absolute(path).map_err(|error| args.fail(error))?;
    Ok(Value::text(&clean(&absolute.to_string_lossy())))
}

/// Anything else that exists is an error: opening a pipe or a device could block for ever.
fn is_file(args: &Arguments<'_>, path: &Path) -> Outcome<bool> {
    match fs::metadata(path) {
        Ok(found) if found.is_file() => Ok(true),
        Ok(_) => Err(args.reject(0, format!("{} is not a regular file", path.display()))),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        Err(error) => Err(args.reject(0, format!("cannot read {}: {error}", path.display()))),
    }
}

fn read(args: &Arguments<'_>) -> Outcome<Vec<u8>> {
    let path = locate(args)?;
    if !is_file(args, &path)? {
        let fault = args.reject(0, format!("there is no file {}", path.display()));
        return Err(fault.help("a relative path starts from the directory that muster runs in"));
    }
    let bytes = File::open(&path).and_then(read_bounded);
    let bytes = bytes
        .map_err(|error| args.reject(0, format!("cannot read {}: {error}", path.display())))?;
    args.charge(bytes.len())?;
    Ok(bytes)
}

fn file(args: &Arguments<'_>) -> Outcome<Value> {
    let text = String::from_utf8(read(args)?);
    text.map(|text| Value::text(&text)).map_err(|_| {
        args.reject(0, "the file is not UTF-8 text")
            .help("use filebase64()")
    })
}

fn fileset(args: &Arguments<'_>) -> Outcome<Value> {
    let (root, pattern) = (Path::new(".").join(locate(args)?), clean(&args.text(1)?));
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(args.reject(
            1,
            format!("a pattern may have at most {MAX_PATTERN_BYTES} bytes"),
        ));
    }
    let glob = globset::GlobBuilder::new(&pattern)
        .literal_separator(true)
        .build();
    let matcher = glob
        .map_err(|error| args.reject(1, error))?
        .compile_matcher();
    // Look no wider and no deeper than the pattern can reach.
    let fixed = &pattern[..pattern
        .find(['*', '?', '[', '{', '\\'])
        .unwrap_or(pattern.len())];
    let start = fixed
        .rsplit_once('/')
        .map_or("", |(directory, _)| directory);
    let depth = if pattern.contains("**") {
        usize::MAX
    } else {
        pattern.matches('/').count() + 1
    };

    let (mut found, mut pending) = (Vec::new(), vec![PathBuf::from(start)]);
    while let Some(directory) = pending.pop() {
        let unreadable = |error| args.fail(format!("cannot list {}: {error}", directory.display()));
        let entries = match fs::read_dir(root.join(&directory)) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                continue;
            }
            entries => entries.map_err(unreadable)?,
        };
        for entry in entries {
            args.charge(ENTRY_WEIGHT)?;
            let entry = entry.map_err(unreadable)?;
            let path = directory.join(entry.file_name());
            if entry.path().is_dir() && path.components().count() < depth {
                pending.push(path);
            } else if matcher.is_match(&path) && entry.path().is_file() {
                found.push(Value::text(&path.to_string_lossy()));
            }
        }
    }
    Ok(Value::set(found))
}
