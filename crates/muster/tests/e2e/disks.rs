//! A server whose disk fills up or fails.

use std::fs;
use std::path::Path;

use nix::mount::{MsFlags, mount};
use nix::sys::signal::Signal;
use serde_json::json;
use tempfile::tempdir;

use crate::cluster::{Agent, until};
use crate::machine::{has, succeeds, unmount_below};

/// No real disk can be made to fail on demand. With this preloaded, syncs fail while a file exists.
const FAILING_SYNC: &str = r#"
#include <errno.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>
int fdatasync(int fd) {
    if (access(getenv("FAIL_WHILE"), F_OK) != 0) return syscall(SYS_fdatasync, fd);
    errno = EIO;
    return -1;
}
"#;

fn server(directory: &Path) -> Agent {
    let config = format!("data_dir = {:?}\n", directory.join("disk/data"));
    let mut agent = Agent::start(directory, "s1", &config, &["-server"]);
    agent.end(Signal::SIGTERM);
    agent.log_to(&directory.join("log"));
    agent
}

fn write(agent: &Agent, number: usize) -> (u16, String) {
    let body = json!({"Name": format!("n{number}"), "Meta": {"padding": "x".repeat(9000)}});
    agent.request("PUT", "/v1/namespace", &body.to_string())
}

/// Writes until that fails for `cause`. After `mend`, all that was acknowledged is there.
fn fails_and_recovers(
    agent: &mut Agent,
    directory: &Path,
    cause: &str,
    harm: impl Fn(),
    mend: impl Fn(),
) {
    agent.start_again();
    assert_eq!(write(agent, 0).0, 200);
    harm();
    let mut answers = (1..1000).map(|number| (number, write(agent, number)));
    let (count, (status, text)) = answers.find(|(_, answer)| answer.0 != 200).unwrap();
    assert!(status == 503 && text.contains(cause), "{status} {text}");
    until(
        || agent.has_exited().map(|status| status.success()),
        Some(false),
    );
    let log = fs::read_to_string(directory.join("log")).unwrap();
    assert!(
        log.contains("the server stopped") && log.contains(cause),
        "{log}"
    );

    mend();
    agent.start_again();
    for number in 0..count {
        let path = format!("/v1/namespace/n{number}");
        assert_eq!(agent.request("GET", &path, "").0, 200, "{path}");
    }
    assert_eq!(write(agent, count).0, 200);
}

#[test]
fn a_full_disk_stops_the_server_and_loses_nothing() {
    let directory = tempdir().unwrap();
    let disk = directory.path().join("disk");
    fs::create_dir(&disk).unwrap();
    let small = mount(
        Some("small"),
        &disk,
        Some("tmpfs"),
        MsFlags::empty(),
        Some("size=600k"),
    );
    if !has("the right to mount a tmpfs", small.is_ok()) {
        return;
    }
    let outcome = std::panic::catch_unwind(|| {
        let ballast = disk.join("ballast");
        let harm = || fs::write(&ballast, vec![1; 400_000]).unwrap();
        let mend = || fs::remove_file(&ballast).unwrap();
        let mut agent = server(directory.path());
        fails_and_recovers(&mut agent, directory.path(), "No space left", harm, mend);
    });
    unmount_below(directory.path());
    outcome.unwrap();
}

#[test]
fn a_failed_sync_stops_the_server_and_loses_nothing() {
    let directory = tempdir().unwrap();
    let [source, library, switch] =
        ["sync.c", "sync.so", "fail"].map(|it| directory.path().join(it));
    fs::write(&source, FAILING_SYNC).unwrap();
    let [from, to] = [&source, &library].map(|path| path.to_str().unwrap());
    if !has(
        "a C compiler",
        succeeds("cc", &["-shared", "-fPIC", from, "-o", to]),
    ) {
        return;
    }
    let mut agent = server(directory.path());
    agent.set_variable("LD_PRELOAD", &library);
    agent.set_variable("FAIL_WHILE", &switch);
    let harm = || fs::write(&switch, "").unwrap();
    let mend = || fs::remove_file(&switch).unwrap();
    fails_and_recovers(
        &mut agent,
        directory.path(),
        "Input/output error",
        harm,
        mend,
    );
}
