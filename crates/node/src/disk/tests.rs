use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;

use nix::libc;
use nix::sys::stat::Mode;
use nix::unistd::{Uid, mkfifo};
use rand::rngs::StdRng;
use rand::{Rng, RngCore, SeedableRng};
use tempfile::TempDir;

use super::blocks::{BLOCK, BLOCK_BYTES};
use super::frames::{Frame, Writer};
use super::send::send;
use super::*;
use crate::files::Dir;

struct Pair {
    base: TempDir,
    staging: Staging,
}

impl Pair {
    fn new() -> Self {
        Self::within(tempfile::tempdir().unwrap())
    }

    fn within(base: TempDir) -> Self {
        fs::create_dir_all(base.path().join("source/alloc/data")).unwrap();
        Self {
            staging: Staging::open(&base.path().join("staging")).unwrap(),
            base,
        }
    }

    fn source(&self, name: impl AsRef<Path>) -> PathBuf {
        self.base.path().join("source/alloc/data").join(name)
    }

    fn copy(&self) -> PathBuf {
        self.base.path().join("staging/alloc")
    }

    fn restart(&mut self) {
        self.staging = Staging::open(&self.base.path().join("staging")).unwrap();
    }

    fn stream(&self, is_final: bool) -> Vec<u8> {
        let pass_request = PassRequest {
            tasks: vec!["absent".into()],
            inventory: &self.staging.inventory,
        };
        let pass_request =
            rmp_serde::from_slice(&rmp_serde::to_vec_named(&pass_request).unwrap()).unwrap();
        let mut stream = Vec::new();
        send(
            &Dir::open(&self.base.path().join("source")).unwrap(),
            pass_request,
            is_final,
            || true,
            &mut stream,
        )
        .unwrap();
        stream
    }

    /// Checks that the copy matches afterwards, and returns how many files were read and bytes sent.
    #[track_caller]
    fn pass(&mut self, is_final: bool) -> (u64, u64) {
        let progress = PassProgress::default();
        self.staging
            .receive(&self.stream(is_final)[..], &progress)
            .unwrap();
        assert_eq!(describe(&self.copy()), describe(&self.source("")));
        (progress.files.load(Relaxed), progress.bytes.load(Relaxed))
    }
}

/// All that has to survive the move.
fn describe(root: &Path) -> BTreeMap<PathBuf, String> {
    let (mut all, mut pending) = (BTreeMap::new(), vec![PathBuf::new()]);
    while let Some(name) = pending.pop() {
        let path = root.join(&name);
        let it = fs::symlink_metadata(&path).unwrap();
        let content = if it.is_dir() {
            pending.extend(
                fs::read_dir(&path)
                    .unwrap()
                    .map(|entry| name.join(entry.unwrap().file_name())),
            );
            String::new()
        } else if it.is_file() {
            format!(
                "{} names, {}",
                it.nlink(),
                blake3::hash(&fs::read(&path).unwrap())
            )
        } else {
            format!("{:?}", fs::read_link(&path).ok())
        };
        let facts = (it.mode(), it.uid(), it.gid(), it.mtime(), it.mtime_nsec());
        all.insert(name, format!("{facts:?} {content}"));
    }
    all
}

fn noise(seed: u8, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new()
        .update(&[seed])
        .finalize_xof()
        .fill(&mut bytes);
    // Zeros at a block's end are not sent, which would upset the counts.
    bytes
        .iter_mut()
        .skip(BLOCK_BYTES - 1)
        .step_by(BLOCK_BYTES)
        .for_each(|byte| *byte = 1);
    bytes
}

#[test]
fn every_kind_of_entry_arrives_intact() {
    let mut pair = Pair::new();
    fs::create_dir_all(pair.source("locked/empty")).unwrap();
    for name in [
        &b"locked/file"[..],
        b"-\n \\*",
        b"\xff\xfe",
        "名前".as_bytes(),
        &[b'n'; 255],
    ] {
        fs::write(pair.source(OsStr::from_bytes(name)), name).unwrap();
    }
    fs::write(pair.source("empty"), "").unwrap();
    fs::hard_link(pair.source("locked/file"), pair.source("twin")).unwrap();
    symlink("/nowhere", pair.source("absolute")).unwrap();
    symlink("locked", pair.source("relative")).unwrap();
    mkfifo(&pair.source("pipe"), Mode::S_IRWXU).unwrap();
    let sparse = File::create(pair.source("sparse")).unwrap();
    sparse.write_all_at(b"middle", 20 * BLOCK + 70_000).unwrap();
    sparse.set_len(40 * BLOCK + 1).unwrap();
    sparse
        .set_modified(std::time::UNIX_EPOCH - std::time::Duration::new(5, 5))
        .unwrap();
    if Uid::effective().is_root() {
        lchown(pair.source("twin"), Some(1234), Some(5678)).unwrap();
        lchown(pair.source("absolute"), Some(4321), None).unwrap();
    }
    fs::set_permissions(pair.source("twin"), Permissions::from_mode(0o1451)).unwrap();
    fs::set_permissions(pair.source("locked"), Permissions::from_mode(0o1550)).unwrap();
    pair.pass(false);
    assert!(fs::metadata(pair.copy().join("sparse")).unwrap().blocks() < 256);
    pair.restart();
    assert_eq!(pair.pass(true).1, 0);
    assert_eq!(pair.pass(true), (0, 0));
    crate::tree::remove_tree(pair.base.path()).unwrap();
}

#[test]
fn no_file_arrives_with_a_set_user_id_bit() {
    let mut pair = Pair::new();
    fs::write(pair.source("tool"), "text").unwrap();
    fs::set_permissions(pair.source("tool"), Permissions::from_mode(0o6755)).unwrap();
    let (stream, progress) = (pair.stream(true), PassProgress::default());
    pair.staging.receive(&stream[..], &progress).unwrap();
    let copy = fs::metadata(pair.copy().join("tool")).unwrap();
    assert_eq!(copy.mode() & 0o7777, 0o755);
}

#[test]
fn extended_attributes_arrive_and_go() {
    let mut pair = Pair::new();
    fs::write(pair.source("file"), "content").unwrap();
    for name in ["", "file"] {
        let own = File::open(pair.source(name)).unwrap();
        let read = |file: &File| xattrs::get(file, c"user.origin").unwrap();
        xattrs::set(&own, b"user.origin", b"here").unwrap();
        assert_eq!(read(&own).unwrap(), b"here");
        pair.pass(false);
        let copy = File::open(pair.copy().join(name)).unwrap();
        assert_eq!(read(&copy), read(&own));
        xattrs::clear(&own).unwrap();
        pair.pass(false);
        assert_eq!(read(&copy), None);
    }
}

#[test]
fn a_very_deep_disk_arrives() {
    const DEPTH: usize = 5000;
    let mut pair = Pair::within(crate::tree::tests::in_memory());
    let bottom = crate::tree::tests::dig(&pair.source(""), DEPTH);
    fs::write(bottom.at("file"), "deep").unwrap();
    fs::hard_link(bottom.at("file"), pair.source("twin")).unwrap();
    for bytes_sent in [4, 0] {
        let (stream, progress) = (pair.stream(true), PassProgress::default());
        pair.staging.receive(&stream[..], &progress).unwrap();
        assert_eq!(progress.bytes.load(Relaxed), bytes_sent);
        pair.restart();
    }
    let top = Dir::open(&pair.copy()).unwrap();
    let bottom = (0..DEPTH).fold(top, |dir, _| dir.enter("d".as_ref()).unwrap());
    assert_eq!(fs::read(bottom.at("file")).unwrap(), b"deep");
    assert_eq!(fs::read(pair.copy().join("twin")).unwrap(), b"deep");
    crate::tree::remove_tree(pair.base.path()).unwrap();
}

#[test]
fn only_what_is_missing_or_has_changed_is_sent() {
    let mut pair = Pair::new();
    fs::write(pair.source("big"), noise(1, 4 * BLOCK_BYTES)).unwrap();
    let stream = pair.stream(false);
    assert!(
        pair.staging
            .receive(&stream[..5 * BLOCK_BYTES / 2], &PassProgress::default())
            .is_err()
    );
    // As after a power cut, which tore the first block.
    File::options()
        .write(true)
        .open(pair.copy().join("big"))
        .unwrap()
        .write_all_at(b"torn", 9)
        .unwrap();
    pair.restart();
    assert_eq!(pair.pass(false).1, 3 * BLOCK);

    let big = File::options()
        .write(true)
        .open(pair.source("big"))
        .unwrap();
    let before = big.metadata().unwrap().modified().unwrap();
    big.write_all_at(b"new", 2 * BLOCK).unwrap();
    big.set_modified(before).unwrap();
    assert_eq!(pair.pass(true).1, BLOCK);
}

/// Only the first write to a page that is dirty already shows in a file's times.
#[test]
fn a_write_through_a_memory_map_is_not_missed() {
    let mut pair = Pair::new();
    fs::write(pair.source("mapped"), "old").unwrap();
    let file = File::options()
        .read(true)
        .write(true)
        .open(pair.source("mapped"))
        .unwrap();
    // SAFETY: a new mapping, of a file that keeps its length.
    let page = unsafe {
        libc::mmap(
            null_mut(),
            3,
            libc::PROT_WRITE,
            libc::MAP_SHARED,
            file.as_raw_fd(),
            0,
        )
    };
    assert_ne!(page, libc::MAP_FAILED);
    // SAFETY: the mapping is never undone, and nothing else refers to it.
    let write = |byte| unsafe { page.cast::<u8>().write_volatile(byte) };
    write(b'1');
    // A file gets a stamp only once it has been still for a while.
    while file.metadata().unwrap().ctime() + 3 > crate::now().0 / 1_000_000_000 {
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    pair.pass(false);
    write(b'2');
    assert_eq!(pair.pass(true).1, 3);
}

#[test]
fn the_copy_converges_whatever_changes_between_broken_passes() {
    for seed in 0..6 {
        let (mut pair, mut random) = (Pair::new(), StdRng::seed_from_u64(seed));
        for _ in 0..12 {
            for _ in 0..8 {
                change_something(&pair, &mut random);
            }
            let stream = pair.stream(false);
            let cut = &stream[..random.random_range(0..stream.len())];
            assert!(pair.staging.receive(cut, &PassProgress::default()).is_err());
            match random.random_range(0..3) {
                0 => pair.restart(),
                1 => drop(pair.pass(false)),
                _ => {}
            }
        }
        pair.pass(true);
    }
}

/// There are few names, so that each is in turn a file, a directory and a link. Many changes fail, which is fine.
fn change_something(pair: &Pair, random: &mut StdRng) {
    let [path, other] = [(); 2]
        .map(|()| pair.source(["a", "b", "c", "a/a", "a/b", "b/a"][random.random_range(0..6)]));
    let offset = random.random_range(0..3) * (BLOCK - 2);
    let open = || {
        File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .open(&path)
    };
    let _ = match random.random_range(0..9) {
        0 => fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)),
        1 => fs::create_dir(&path),
        2 => symlink("missing/target", &path),
        3 if other.is_file() => fs::hard_link(&other, &path),
        4 => fs::rename(&other, &path),
        5 => open().and_then(|file| file.set_len(offset)),
        6 => open().and_then(|file| file.write_all_at(&[0; 8], offset)),
        _ => open().and_then(|file| file.write_all_at(&random.next_u64().to_le_bytes(), offset)),
    };
}

#[test]
fn a_damaged_stream_is_never_taken_for_whole() {
    let mut pair = Pair::new();
    fs::write(pair.source("file"), "content").unwrap();
    let stream = pair.stream(true);
    for position in 0..stream.len() {
        let mut damaged = stream.clone();
        damaged[position] ^= 0x10;
        assert!(
            pair.staging
                .receive(&damaged[..], &PassProgress::default())
                .is_err(),
            "byte {position}"
        );
    }
    pair.pass(true);
}

#[test]
fn no_stream_reaches_outside_the_staging_directory() {
    let mut pair = Pair::new();
    fs::write(pair.source("victim"), "kept").unwrap();
    let (before, attributes) = (
        describe(&pair.source("")),
        (&fs::metadata(pair.source("")).unwrap()).into(),
    );
    let bytes = |text: &str| Bytes::copy_from_slice(text.as_bytes());
    let link = |to: &str| Frame::Link {
        name: bytes("link"),
        target: bytes(pair.source(to).to_str().unwrap()),
        attributes,
    };
    let close = || Frame::Close {
        size: 0,
        attributes,
        stamp: None,
    };
    let streams = [
        vec![Frame::Enter(bytes(".."))],
        vec![Frame::Leave(attributes), Frame::Leave(attributes)],
        vec![
            Frame::Open(bytes("../../source/alloc/data/victim")),
            close(),
        ],
        vec![Frame::Alias {
            name: bytes("mine"),
            path: bytes("/../source/alloc/data/victim"),
        }],
        vec![
            link(""),
            Frame::Alias {
                name: bytes("mine"),
                path: bytes("/alloc/link/victim"),
            },
        ],
        // The link stays from each of these to the next.
        vec![link(""), Frame::Enter(bytes("link"))],
        vec![
            Frame::Enter(bytes("link")),
            Frame::Open(bytes("victim")),
            close(),
        ],
        vec![link("victim")],
        vec![Frame::Open(bytes("link")), close()],
    ];
    for frames in streams {
        let mut writer = Writer::new(Vec::new());
        let start = [
            Frame::Begin { is_final: true },
            Frame::Enter(bytes("alloc")),
        ];
        start
            .iter()
            .chain(&frames)
            .for_each(|frame| writer.frame(frame).unwrap());
        assert!(
            pair.staging
                .receive(&writer.stream[..], &PassProgress::default())
                .is_err()
        );
        assert_eq!(describe(&pair.source("")), before, "{frames:?}");
    }
}
