//! Checking a repository out with the machine's `git`, in a directory that no task can reach.

use std::fs::{OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use percent_encoding::percent_decode_str;
use tokio::io::{AsyncReadExt, copy, sink};
use tokio::process::Command;
use url::Url;

use super::Source;
use crate::files::PRIVATE;
use crate::tree::remove_tree;

pub(super) const WORK_TREE: &str = "tree";
const KEY_FILE: &str = "key";
/// Leaves out those that read the node's own files or run commands.
const PROTOCOLS: &str = "http:https:git:ssh";
const INHERITED: [&str; 9] = [
    "PATH",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "http_proxy",
    "https_proxy",
    "no_proxy",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
];
const MAX_COMPLAINT_BYTES: u64 = 2048;

#[derive(Debug, thiserror::Error)]
pub(crate) enum GitError {
    #[error("cannot store it: {0}")]
    Store(io::Error),
    #[error("its sshkey is not base64")]
    KeyEncoding,
    #[error("cannot store its sshkey: {0}")]
    StoreKey(io::Error),
    #[error("its ref cannot start with a dash")]
    RefLikeOption,
    #[error("cannot run git: {0}")]
    Run(io::Error),
    #[error("git failed: {0}")]
    Failed(String),
}

/// Git's home directory, which is removed when this is dropped. A `TempDir` would recurse to do so.
pub(super) struct Home(PathBuf);

impl Home {
    pub(super) fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        if let Err(error) = remove_tree(&self.0) {
            tracing::warn!("{error}");
        }
    }
}

/// The checkout is at [`WORK_TREE`] in the directory that is returned.
pub(super) async fn check_out(
    source: &Source,
    insecure: bool,
    scratch: &Path,
) -> Result<Home, GitError> {
    let mut builder = tempfile::Builder::new();
    let home = builder
        .prefix(".git")
        .permissions(Permissions::from_mode(PRIVATE))
        .tempdir_in(scratch);
    let home = home.map_err(GitError::Store)?;
    let home = Home(home.keep());
    let git = Git {
        home: home.path(),
        source,
        insecure,
    };
    if let Some(key) = source.option("sshkey") {
        let key = STANDARD
            .decode(key.trim())
            .map_err(|_| GitError::KeyEncoding)?;
        let file = OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(git.home.join(KEY_FILE));
        file.and_then(|mut file| file.write_all(&key))
            .map_err(GitError::StoreKey)?;
    }
    let (reference, depth) = (
        source.option("ref"),
        source.option("depth").filter(|depth| *depth != "0"),
    );
    if reference.is_some_and(|reference| reference.starts_with('-')) {
        return Err(GitError::RefLikeOption);
    }
    let mut clone = vec!["clone", "--quiet"];
    if let Some(depth) = depth {
        clone.extend(["--depth", depth]);
        clone.extend(
            reference
                .into_iter()
                .flat_map(|reference| ["--branch", reference]),
        );
    }
    clone.extend(["--", source.url.as_str(), WORK_TREE]);
    git.run(&clone).await?;
    if let Some(reference) = reference.filter(|_| depth.is_none()) {
        git.run(&["-C", WORK_TREE, "checkout", "--quiet", reference, "--"])
            .await?;
    }
    git.run(&[
        "-C",
        WORK_TREE,
        "submodule",
        "--quiet",
        "update",
        "--init",
        "--recursive",
    ])
    .await?;
    Ok(home)
}

struct Git<'a> {
    home: &'a Path,
    source: &'a Source,
    insecure: bool,
}

/// Git's helpers outlive it if it alone is killed.
struct ProcessGroup(Option<Pid>);

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        if let Some(leader) = self.0 {
            let _ = killpg(leader, Signal::SIGKILL);
        }
    }
}

impl Git<'_> {
    async fn run(&self, arguments: &[&str]) -> Result<(), GitError> {
        let mut command = Command::new("git");
        command.args(arguments).current_dir(self.home).env_clear();
        command.envs(
            INHERITED
                .iter()
                .filter_map(|name| Some((name, std::env::var_os(name)?))),
        );
        command
            .env("HOME", self.home)
            .env("GIT_TERMINAL_PROMPT", "0")
            .env("GIT_ALLOW_PROTOCOL", PROTOCOLS);
        let identity = self
            .source
            .option("sshkey")
            .map(|_| format!(" -i \"$HOME/{KEY_FILE}\""));
        command.env(
            "GIT_SSH_COMMAND",
            format!("ssh -o BatchMode=yes{}", identity.unwrap_or_default()),
        );
        command.envs(self.insecure.then_some(("GIT_SSL_NO_VERIFY", "1")));
        command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .process_group(0);

        let mut child = command.spawn().map_err(GitError::Run)?;
        let mut group = ProcessGroup(
            child
                .id()
                .and_then(|id| id.try_into().ok())
                .map(Pid::from_raw),
        );
        let mut complaint = Vec::new();
        if let Some(mut stderr) = child.stderr.take() {
            (&mut stderr)
                .take(MAX_COMPLAINT_BYTES)
                .read_to_end(&mut complaint)
                .await
                .map_err(GitError::Run)?;
            if copy(&mut stderr, &mut sink())
                .await
                .map_err(GitError::Run)?
                > 0
            {
                // The start of a secret would not be recognised.
                let whole_words = complaint.iter().rposition(u8::is_ascii_whitespace);
                complaint.truncate(whole_words.unwrap_or(0));
            }
        }
        let status = child.wait().await.map_err(GitError::Run)?;
        group.0 = None;
        if status.success() {
            return Ok(());
        }
        let complaint = without_secrets(&String::from_utf8_lossy(&complaint), &self.source.url);
        Err(GitError::Failed(complaint.trim().into()))
    }
}

/// Git quotes `url` whole, in part or decoded, and also the URLs of submodules.
fn without_secrets(complaint: &str, url: &Url) -> String {
    let user = percent_decode_str(url.username()).decode_utf8_lossy();
    let mut text = complaint.replace(&format!("://{user}@"), "://");
    if let Some(query) = url.query() {
        text = text.replace(&format!("?{query}"), "");
    }
    let mut pieces = text.split("://");
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(first, |shown, piece| {
        let authority = piece.split(['/', ' ', '\n']).next().unwrap_or_default();
        let host = authority.rfind('@').map_or(0, |at| at + 1);
        shown + "://" + &piece[host..]
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_form_of_a_urls_secrets_is_quoted() {
        let url = Url::parse("https://to%2Fken@h.test/r?key=hush").unwrap();
        for (quoted, shown) in [
            (url.as_str(), "https://h.test/r"),
            ("https://to%2Fken@h.test", "https://h.test"),
            ("https://to/ken@h.test", "https://h.test"),
            ("https://h.test/r?key=hush/", "https://h.test/r/"),
            ("https://me:word@h.test/a@b", "https://h.test/a@b"),
        ] {
            let complaint = |url: &str| format!("could not read Password for '{url}': no");
            assert_eq!(without_secrets(&complaint(quoted), &url), complaint(shown));
        }
    }
}
