use std::fs;
use std::io::{Seek, Write};
use std::os::unix::fs::MetadataExt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use tar::EntryType;

use super::*;
use crate::confined::tests::sample;

/// Each entry is a name, a kind, and its content or target. The names are not checked.
fn tar(entries: &[(&str, EntryType, &str)]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, kind, text) in entries {
        let (mut header, content) = (
            tar::Header::new_gnu(),
            if kind.is_file() { *text } else { "" },
        );
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        if !kind.is_file() {
            header.as_old_mut().linkname[..text.len()].copy_from_slice(text.as_bytes());
        }
        header.set_entry_type(*kind);
        header.set_mode(0o4755);
        header.set_size(content.len() as u64);
        header.set_cksum();
        archive.append(&header, content.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap()
}

fn unpacker(files: &TaskFiles, part: &str) -> Unpacker {
    Unpacker::new(
        files.clone(),
        "web/local/app".into(),
        part.into(),
        CancellationToken::new(),
    )
}

fn unpack(mut unpacker: Unpacker, name: &str, bytes: &[u8]) -> io::Result<()> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).and_then(|()| file.rewind()).unwrap();
    let (format, stem) = Format::of(name, None).unwrap();
    unpacker.download(file, format, Some(stem))
}

#[test]
fn archives_unpack_with_their_links_but_without_special_bits() {
    let (_base, files) = sample();
    let archive = tar(&[
        ("v1/bin/run", EntryType::Regular, "text"),
        ("v1/soft", EntryType::Symlink, "../app/bin/run"),
        ("v1/hard", EntryType::Link, "v1/bin/run"),
        ("v1/device", EntryType::Char, ""),
        ("other", EntryType::Regular, "left out"),
    ]);
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(&archive).unwrap();
    unpack(unpacker(&files, "v1"), "a.tar.gz", &gzip.finish().unwrap()).unwrap();

    let mut zip = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    zip.start_file(
        "zipped",
        zip::write::SimpleFileOptions::default().unix_permissions(0o755),
    )
    .unwrap();
    zip.write_all(b"text").unwrap();
    unpack(
        unpacker(&files, ""),
        "a.zip",
        zip.finish().unwrap().get_ref(),
    )
    .unwrap();

    let app = files.dir.local("web").join("app");
    for name in ["bin/run", "soft", "hard", "zipped"] {
        assert_eq!(fs::read(app.join(name)).unwrap(), b"text");
        assert_eq!(fs::metadata(app.join(name)).unwrap().mode() & 0o7777, 0o755);
    }
    assert_eq!(fs::read_dir(app).unwrap().count(), 4);
}

#[test]
fn a_star_stands_for_the_one_top_directory_and_links_keep_their_targets() {
    let (_base, files) = sample();
    let mut entries = vec![
        ("./tool-1.2/", EntryType::Directory, ""),
        ("./tool-1.2/bin/run", EntryType::Regular, "text"),
        (
            "./tool-1.2/bin/python",
            EntryType::Symlink,
            "/usr/bin/python3",
        ),
    ];
    let app = files.dir.local("web").join("app");
    for (part, below) in [("*", "bin"), ("tool-*/bin", "")] {
        unpack(unpacker(&files, part), "a.tar", &tar(&entries)).unwrap();
        assert_eq!(fs::read(app.join(below).join("run")).unwrap(), b"text");
        let link = fs::read_link(app.join(below).join("python")).unwrap();
        assert_eq!(link, Path::new("/usr/bin/python3"));
    }
    entries.push(("other/file", EntryType::Regular, ""));
    let error = unpack(unpacker(&files, "*"), "a.tar", &tar(&entries)).unwrap_err();
    assert!(error.to_string().contains("must match one"), "{error}");
}

#[test]
fn an_archive_puts_no_link_among_the_logs() {
    let (_base, files) = sample();
    fs::create_dir(files.dir.logs()).unwrap();
    let archive = tar(&[
        ("way", EntryType::Symlink, "../../../alloc/logs"),
        ("way/x.stdout.0", EntryType::Symlink, "/etc/hostname"),
    ]);
    let error = unpack(unpacker(&files, ""), "a.tar", &archive).unwrap_err();
    assert!(error.to_string().contains("alloc/logs"), "{error}");
    assert_eq!(fs::read_dir(files.dir.logs()).unwrap().count(), 0);
}

#[test]
fn what_the_compressors_wrote_is_read() {
    let (_base, files) = sample();
    for (name, encoded) in [
        (
            "a.xz",
            "/Td6WFoAAATm1rRGAgAhARYAAAB0L+WjAQADdGV4dABVzegz/0oMFwABHARvLJzBH7bzfQEAAAAABFla",
        ),
        (
            "b.bz2",
            "QlpoOTFBWSZTWcso0y0AAACBgAIABEAgACGYGYMsLuSKcKEhllGmWg==",
        ),
        ("c.zst", "KLUv/QRYIQAAdGV4dFKvzIg="),
    ] {
        let bytes = STANDARD.decode(encoded).unwrap();
        unpack(unpacker(&files, ""), name, &bytes).unwrap();
        assert_eq!(
            fs::read(files.dir.local("web").join("app").join(&name[..1])).unwrap(),
            b"text"
        );
        assert!(
            unpack(unpacker(&files, ""), name, &bytes[..bytes.len() / 2]).is_err(),
            "{name}"
        );
    }
}

#[test]
fn every_frame_of_a_zstd_file_is_read() {
    let (_base, files) = sample();
    let frame = STANDARD.decode("KLUv/QRYIQAAdGV4dFKvzIg=").unwrap();
    let skippable: &[u8] = b"\x50\x2a\x4d\x18\x02\x00\x00\x00hi";
    let bytes = [skippable, &frame[..], &frame[..], skippable].concat();
    unpack(unpacker(&files, ""), "a.zst", &bytes).unwrap();
    let unpacked = fs::read(files.dir.local("web").join("app/a")).unwrap();
    assert_eq!(unpacked, b"texttext");
    for length in [0, bytes.len() - 1] {
        assert!(unpack(unpacker(&files, ""), "a.zst", &bytes[..length]).is_err());
    }
}

#[test]
fn no_archive_reaches_outside_or_exceeds_its_limits() {
    use EntryType::{Link, Regular, Symlink};
    for (entries, problem) in [
        (&[("../../../../outside", Regular, "x")][..], "leads out"),
        (
            &[("link", Symlink, "/tmp"), ("link/outside", Regular, "x")],
            "escapes",
        ),
        (
            &[
                ("link", Symlink, "../../../.."),
                ("link/outside", Regular, "x"),
            ],
            "escapes",
        ),
        (
            &[
                ("root", Symlink, "../../.."),
                ("up", Symlink, "root/.."),
                ("up/outside", Regular, "x"),
            ],
            "escapes",
        ),
        (
            &[
                ("root", Symlink, "../../.."),
                ("root/db/secrets/key", Regular, "x"),
            ],
            "secrets",
        ),
        (&[("hard", Link, "../../../../outside")], "leads out"),
        (
            &[
                ("a/b/up", Symlink, "../../../../.."),
                ("hard", Link, "a/b/up"),
            ],
            "not a regular file",
        ),
        (
            &[("a", Regular, "123456"), ("b", Regular, "123456")],
            "unpacks to more than",
        ),
        (&[("a", Regular, ""); 4], "more than 100000 entries"),
        (&[], "holds no file"),
    ] {
        let (base, files) = sample();
        let mut unpacker = unpacker(&files, "");
        (unpacker.bytes_left, unpacker.entries_left) = (10, 3);
        let error = unpack(unpacker, "a.tar", &tar(entries))
            .unwrap_err()
            .to_string();
        assert!(error.contains(problem), "{entries:?}: {error}");
        assert_eq!(fs::read_dir(base.path()).unwrap().count(), 1);
    }
}

#[test]
fn sources_are_read_as_they_are_written_for_nomad() {
    for (written, url, is_git, part, options) in [
        (
            "https://h.test/a.zip//v1?s=a%2Fb&archive=zip",
            "https://h.test/a.zip?s=a%2Fb",
            false,
            "v1",
            1,
        ),
        (
            "git::https://h.test/r//dir?ref=v1",
            "https://h.test/r",
            true,
            "dir",
            1,
        ),
        (
            "git@h.test:team/r.git",
            "ssh://git@h.test/team/r.git",
            true,
            "",
            0,
        ),
        (
            "github.com/team/r",
            "https://github.com/team/r",
            true,
            "",
            0,
        ),
        ("http://[::1]:80/a", "http://[::1]/a", false, "", 0),
    ] {
        let source = Source::parse(&Artifact {
            source: Some(written.into()),
            ..Artifact::default()
        })
        .unwrap();
        let found = (
            source.url.as_str(),
            source.is_git,
            source.part.to_str().unwrap(),
            source.options.len(),
        );
        assert_eq!(found, (url, is_git, part, options));
    }
}
