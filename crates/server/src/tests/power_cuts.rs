//! The log as a power cut leaves it: whole up to its last sync, and after that in any state.

use std::fs;
use std::path::Path;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tempfile::tempdir;

use super::storage::{crash_copy, edit, log_files, refusal, register_idle};
use super::{ids, start};
use crate::start_error::StartError;

const SECTOR: usize = 512;
const JOBS: usize = 14;

/// The number of the last file, and its length.
fn end_of_log(directory: &Path) -> (usize, usize) {
    let files = log_files(directory);
    let length = fs::metadata(files.last().unwrap()).unwrap().len();
    (files.len() - 1, length.try_into().unwrap())
}

fn name(number: usize) -> String {
    format!("job-{number:02}")
}

#[tokio::test]
async fn what_was_acknowledged_outlasts_a_cut_at_any_point() {
    let original = tempdir().unwrap();
    let server = start(original.path()).await;
    // Where the log ended, and what the watermark said, as each job was acknowledged.
    let mut moments = Vec::new();
    for number in 0..JOBS {
        // One is large enough to fill the first file.
        let padding = if number == JOBS / 2 {
            2 << 20
        } else {
            700 * number
        };
        register_idle(&server, &name(number), padding).await;
        let watermark = fs::read(original.path().join("synced")).unwrap_or_default();
        moments.push((end_of_log(original.path()), watermark));
    }
    server.shutdown().await;
    assert_eq!(log_files(original.path()).len(), 2);

    let mut dice = StdRng::seed_from_u64(1);
    for trial in 0..60 {
        let acknowledged = dice.random_range(1..JOBS);
        let ((number, synced), watermark) = &moments[acknowledged - 1];
        let directory = crash_copy(original.path());
        fs::write(directory.path().join("synced"), watermark).unwrap();
        let files = log_files(directory.path());
        // A file is made before the one in front of it is synced, and written after.
        let cut = dice.random_range(*number..files.len());
        for later in &files[cut + 1..] {
            match dice.random() {
                true => fs::remove_file(later).unwrap(),
                false => fs::write(later, "").unwrap(),
            }
        }
        let synced = if cut == *number { *synced } else { 0 };
        edit(&files[cut], |log| {
            let reach = log.len().min(synced + dice.random_range(1..20_000));
            log.truncate(dice.random_range(synced..=reach));
            for first in (synced / SECTOR * SECTOR..log.len()).step_by(SECTOR) {
                let end = log.len().min(first + SECTOR);
                if trial % 3 != 0 && dice.random_ratio(1, 4) {
                    log[first.max(synced)..end].fill(0);
                }
            }
        });

        let server = start(directory.path()).await;
        let kept = server.get("/v1/jobs").await;
        let expected: Vec<_> = (0..ids(&kept).len().max(acknowledged)).map(name).collect();
        assert_eq!(ids(&kept), expected, "trial {trial}");
        register_idle(&server, "next", 0).await;
        server.shutdown().await;
        if trial % 4 == 0 {
            let again = start(directory.path()).await.get("/v1/jobs").await;
            assert_eq!(ids(&again).len(), expected.len() + 1, "trial {trial}");
        }
    }
}

#[tokio::test]
async fn the_same_harm_to_what_had_been_synced_is_refused() {
    let original = tempdir().unwrap();
    let server = start(original.path()).await;
    for number in 0..3 {
        register_idle(&server, &name(number), 2000).await;
    }
    server.shutdown().await;
    type Harm = fn(&mut Vec<u8>);
    let harms: [Harm; 3] = [
        |log| log.truncate(log.len() - 1),
        |log| log[8 * SECTOR..9 * SECTOR].fill(0),
        |log| log.clear(),
    ];
    for harm in harms {
        let directory = crash_copy(original.path());
        edit(&log_files(directory.path())[0], harm);
        let error = refusal(directory.path()).await;
        let is_corrupt = matches!(error, StartError::Corrupt { .. });
        assert!(
            is_corrupt && error.to_string().contains("had been synced"),
            "{error}"
        );
    }
}
