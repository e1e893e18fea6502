//! What survives a crash, and what a damaged directory is told.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use futures::future::join_all;
use tempfile::{TempDir, tempdir};

use super::{config, ids, job, start, until};
use crate::{Server, StartError};

/// Every file, by its path within the directory.
fn files(directory: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let entries = [directory.to_owned(), directory.join("log")]
        .into_iter()
        .flat_map(fs::read_dir)
        .flatten();
    let paths = entries.map(|entry| entry.unwrap().path());
    let content = |path: PathBuf| {
        Some((
            path.strip_prefix(directory).ok()?.into(),
            fs::read(&path).ok()?,
        ))
    };
    paths.filter_map(content).collect()
}

pub(super) fn log_files(directory: &Path) -> Vec<PathBuf> {
    let names = files(directory).into_keys();
    let logs = names.filter(|name| name.extension().is_some_and(|it| it == "wal"));
    logs.map(|name| directory.join(name)).collect()
}

/// The directory as `kill -9` would leave it at this moment.
pub(super) fn crash_copy(directory: &Path) -> TempDir {
    let copy = tempdir().unwrap();
    fs::create_dir(copy.path().join("log")).unwrap();
    for (name, content) in files(directory) {
        fs::write(copy.path().join(name), content).unwrap();
    }
    copy
}

pub(super) fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut content = fs::read(path).unwrap();
    change(&mut content);
    fs::write(path, content).unwrap();
}

/// Jobs that never launch, so that nothing is written but what the test writes.
pub(super) async fn register_idle(server: &Server, id: &str, padding: usize) {
    let mut job = job(id);
    job["ParameterizedJob"] = serde_json::json!({});
    job["Meta"] = serde_json::json!({"padding": "x".repeat(padding)});
    server.register(job).await;
}

async fn directory_with_jobs(count: usize) -> TempDir {
    let directory = tempdir().unwrap();
    let server = start(directory.path()).await;
    for number in 0..count {
        register_idle(&server, &format!("job-{number}"), 0).await;
    }
    server.shutdown().await;
    directory
}

/// One job, rewritten until the log has been compacted, and one more after that.
async fn compacted_directory() -> TempDir {
    let directory = tempdir().unwrap();
    let mut config = config(directory.path());
    config.min_snapshot_log_bytes = 1 << 20;
    let server = Server::start(config).await.unwrap();
    let first_file = log_files(directory.path()).remove(0);
    let mut version = 0;
    until(async || {
        version += 1;
        register_idle(&server, "large", 200_000 + version).await;
        !first_file.exists()
    })
    .await;
    register_idle(&server, "late", 0).await;
    server.shutdown().await;
    directory
}

/// Why a server will not start there, having changed nothing.
pub(super) async fn refusal(directory: &Path) -> StartError {
    let before = files(directory);
    let error = Server::start(config(directory))
        .await
        .err()
        .expect("the server started");
    assert!(files(directory) == before, "files changed before: {error}");
    error
}

#[tokio::test]
async fn every_acknowledged_write_survives_a_crash() {
    let directory = tempdir().unwrap();
    let server = start(directory.path()).await;
    let names: Vec<_> = (100..200).map(|number| format!("job-{number}")).collect();
    join_all(names.iter().map(|name| server.register(job(name)))).await;

    let crashed = crash_copy(directory.path());
    let restarted = start(crashed.path()).await;
    assert_eq!(ids(&restarted.get("/v1/jobs").await), names);
    restarted.register(job("next")).await;
}

#[tokio::test]
async fn a_restart_after_compaction_has_the_same_state() {
    let directory = compacted_directory().await;
    let mut seen = Vec::new();
    for _ in 0..2 {
        let server = start(directory.path()).await;
        assert_eq!(ids(&server.get("/v1/jobs").await), ["large", "late"]);
        seen.push(server.get("/v1/job/large/versions").await);
        server.shutdown().await;
    }
    assert!(seen[0] == seen[1]);
    assert_eq!(seen[0]["Versions"].as_array().unwrap().len(), 6);
}

#[tokio::test]
async fn no_damaged_byte_passes_for_a_torn_tail() {
    let directory = directory_with_jobs(2).await;
    // Even if nothing is known of how far the log had been synced.
    fs::remove_file(directory.path().join("synced")).unwrap();
    let log = log_files(directory.path()).remove(0);
    // The first records, which are of every kind, and a sample of the rest.
    let length = fs::read(&log).unwrap().len();
    for position in (0..400).chain((400..length).step_by(23)) {
        edit(&log, |log| log[position] ^= 0x40);
        let error = refusal(directory.path()).await;
        assert!(
            matches!(error, StartError::Corrupt { .. }),
            "byte {position}: {error}"
        );
        edit(&log, |log| log[position] ^= 0x40);
    }
}

#[tokio::test]
async fn a_damaged_or_incomplete_directory_is_refused() {
    let original = compacted_directory().await;
    type Damage = fn(&Path);
    let damages: [(Damage, &str); 5] = [
        (
            |it| edit(&it.join("snapshot"), |file| file[5000] ^= 1),
            "checksum",
        ),
        (
            |it| edit(&it.join("snapshot"), |file| file.truncate(file.len() - 12)),
            "cut short",
        ),
        (
            |it| fs::remove_file(it.join("snapshot")).unwrap(),
            "the snapshot or a log file is missing",
        ),
        (
            |it| fs::remove_dir_all(it.join("log")).unwrap(),
            "missing, but the snapshot is not",
        ),
        (
            |it| fs::remove_file(it.join("server.json")).unwrap(),
            "missing, but the log is not",
        ),
    ];
    for (damage, words) in damages {
        let directory = crash_copy(original.path());
        damage(directory.path());
        let message = refusal(directory.path()).await.to_string();
        assert!(
            message.contains("is corrupt") && message.contains(words),
            "{message}"
        );
    }
}

#[tokio::test]
async fn a_newer_format_is_refused() {
    let directory = directory_with_jobs(1).await;
    fs::write(directory.path().join("server.json"), r#"{"format": 2}"#).unwrap();
    let error = refusal(directory.path()).await;
    assert!(
        matches!(error, StartError::NewerFormat { found: 2, .. }),
        "{error}"
    );
}

#[tokio::test]
async fn a_directory_has_one_server_at_a_time() {
    let directory = tempdir().unwrap();
    let first = start(directory.path()).await;
    assert!(matches!(
        refusal(directory.path()).await,
        StartError::Locked(_)
    ));
    first.shutdown().await;
    assert!(start(directory.path()).await.is_healthy());
}
