//! The stream in which a disk arrives from another node. Whatever it says, nothing outside the
//! directory that it is for may change.
//!
//! An input is a line of JSON for each frame, which mutates more usefully than MessagePack does.
//! An empty line starts another pass over what the earlier ones left.
#![no_main]

use std::fmt::Debug;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use muster_node::fuzzing::{receive_disk, seal_frames};

/// The change time alone would miss what happens within one tick of the kernel's clock.
fn witness(root: &Path) -> [impl PartialEq + Debug + use<>; 3] {
    ["", "outside", "outside/file"].map(|name| {
        let it = fs::symlink_metadata(root.join(name)).expect("it should still be there");
        let times = [it.ctime(), it.ctime_nsec(), it.mtime(), it.mtime_nsec()];
        (times, it.mode(), it.nlink(), it.size())
    })
}

fn framed(line: &str) -> Vec<u8> {
    let frame = serde_json::from_str::<serde_json::Value>(line);
    let body = frame.map_or_else(|_| line.into(), |frame| rmp_serde::to_vec(&frame).unwrap());
    u8::try_from(body.len()).map_or(Vec::new(), |length| [vec![length], body].concat())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let root = tempfile::tempdir().unwrap();
    let (staging, outside) = (root.path().join("staging"), root.path().join("outside"));
    fs::create_dir(&staging).unwrap();
    fs::create_dir(&outside).unwrap();
    fs::write(outside.join("file"), "x").unwrap();
    let before = witness(root.path());
    let text = String::from_utf8_lossy(bytes).replace('@', outside.to_str().unwrap());
    for pass in text.split("\n\n") {
        let frames: Vec<_> = pass.lines().flat_map(framed).collect();
        receive_disk(&seal_frames(&frames), &staging).ok();
    }
    receive_disk(bytes, &staging).ok();
    assert_eq!(witness(root.path()), before);
});
