//! Reading an allocation's logs and other files for the API, as the user who owns them.

use std::io;

use muster_api::view::{Date, FileInfo};
use muster_backend::{Chunk, Start, TaskPath};
use muster_model::time::{Span, Timestamp};

use crate::directory::work_dir;
use crate::shell::{Output, quote};

const MISSING: i32 = 44;
const FORBIDDEN: i32 = 43;
const WRONG_KIND: i32 = 42;
/// About 50,000 entries. A longer listing is cut short.
const MAX_LISTING_BYTES: usize = 4 << 20;

/// A command that runs `then` if `open` leads to somewhere in the allocation's directory, links and
/// all. `open` sets `real` from what it has opened, so the answer cannot change afterwards.
fn confined(file: &TaskPath, kind: char, open: &str, then: &str) -> io::Result<String> {
    let rank = file.record.rank_of(file.allocation);
    let rank = rank.filter(|_| !file.path.contains('\0'));
    let rank = rank.ok_or(io::ErrorKind::NotFound)?;
    let (directory, work) = (quote(&file.record.directory), work_dir("", rank));
    let path = quote(&format!("{work}/{}", file.path));
    Ok(format!(
        r#"(cd -P {directory} 2>/dev/null && [ -O . ] || exit {MISSING}
        root=$PWD{work} path=.{path}
        [ -e "$path" ] || exit {MISSING}
        [ -{kind} "$path" ] || exit {WRONG_KIND}
        {open} || exit
        case $real/ in "$root"/*) ;; *) exit {FORBIDDEN} ;; esac
        inside=${{real#"$root"/}}/
        case ${{inside#*/}} in secrets/*) [ "${{inside%%/*}}" = alloc ] || exit {FORBIDDEN} ;; esac
        {then})"#
    ))
}

fn checked(output: &Output) -> io::Result<&[u8]> {
    let (kind, why) = match output.status {
        0 => return Ok(&output.stdout),
        MISSING => (io::ErrorKind::NotFound, "no such file or directory"),
        FORBIDDEN => (
            io::ErrorKind::PermissionDenied,
            "the path leads out of the allocation's directory, or to its secrets",
        ),
        WRONG_KIND => (io::ErrorKind::InvalidInput, "it is another kind of file"),
        _ => return Err(io::Error::other(output.complaint())),
    };
    Err(io::Error::new(kind, why))
}

pub(crate) fn read_command(file: &TaskPath, start: Start, most: usize) -> io::Result<String> {
    // A shell counts in signed numbers.
    let offset = match start {
        Start::After(offset) => format!("{0} < size ? {0} : size", offset.min(1 << 62)),
        Start::BeforeEnd(back) => format!("{0} < size ? size - {0} : 0", back.min(1 << 62)),
    };
    let then = format!(
        "size=$(stat -L -c %s /proc/self/fd/3) || exit; offset=$(({offset})); echo $offset
        [ $offset = $size ] || tail -c +$((offset + 1)) <&3 | head -c {most}"
    );
    let open = r#"exec 3<"$path" && real=$(readlink /proc/self/fd/3)"#;
    confined(file, 'f', open, &then)
}

pub(crate) fn chunk(output: &Output) -> io::Result<Chunk> {
    let mut parts = checked(output)?.splitn(2, |byte| *byte == b'\n');
    let offset = parts
        .next()
        .and_then(|it| str::from_utf8(it).ok()?.parse().ok());
    Ok(Chunk {
        offset: offset.ok_or(io::ErrorKind::InvalidData)?,
        data: parts.next().unwrap_or_default().to_vec(),
    })
}

pub(crate) fn list_command(directory: &TaskPath) -> io::Result<String> {
    let then = format!(
        r"find . -mindepth 1 -maxdepth 1 -printf '%M %s %Ts %f\0' | head -c {MAX_LISTING_BYTES}"
    );
    confined(directory, 'd', r#"cd -P "$path" && real=$PWD"#, &then)
}

pub(crate) fn entries(output: &Output) -> io::Result<Vec<FileInfo>> {
    let text = String::from_utf8_lossy(checked(output)?);
    let entry = |line: &str| {
        let fields: Vec<_> = line.strip_suffix('\0')?.splitn(4, ' ').collect();
        let [mode, size, seconds, name] = fields[..] else {
            return None;
        };
        Some(FileInfo {
            name: name.into(),
            is_dir: mode.starts_with('d'),
            size: size.parse().ok()?,
            // As Go writes a link's.
            file_mode: mode.replace('l', "L"),
            mod_time: Date::from(Timestamp(0) + Span::seconds(seconds.parse().ok()?)),
            content_type: String::new(),
        })
    };
    Ok(text.split_inclusive('\0').filter_map(entry).collect())
}
