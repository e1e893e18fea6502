//! Running commands on the cluster as one of its users: here, through `sudo`, or over ssh.
//!
//! Commands travel on the standard input of a POSIX shell. So nothing in them shows in `ps`, no login
//! shell reads them, and any number of them cost one connection.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::io;
use std::process::Stdio;
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, Uid, User};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;

use crate::config::{Config, ConfigError, Ssh};

/// Of either stream. `qstat` prints about 2 kB for each job.
const MAX_OUTPUT_BYTES: u64 = 256 << 20;
const MAX_COMPLAINT_CHARS: usize = 1000;

/// All that a local command, and so a job, sees of the server's environment.
const PASSED_ON: [&str; 3] = ["PATH", "SLURM_CONF", "PBS_CONF_FILE"];
const OF_THE_LOGIN: [&str; 3] = ["HOME", "USER", "LOGNAME"];

/// A login's profile may set variables that change what a command submits, cancels or shows.
const UNSET_OVERRIDES: &str = "for name in $(env | sed -n -E \
    's/^((SLURM|SBATCH|SQUEUE|SINFO|SACCT|SCANCEL|SCONTROL|SRUN)_[A-Za-z0-9_]*)=.*/\\1/p'); do \
    [ \"$name\" = SLURM_CONF ] || unset \"$name\"; done\n";

/// One word of a shell's, whatever `text` contains, short of a NUL.
pub(crate) fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

pub(crate) fn quote_all<T: AsRef<str>>(words: impl IntoIterator<Item = T>) -> String {
    let words: Vec<_> = words.into_iter().map(|it| quote(it.as_ref())).collect();
    words.join(" ")
}

/// What one command did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Output {
    pub(crate) status: i32,
    pub(crate) stdout: Vec<u8>,
    pub(crate) stderr: String,
}

impl Output {
    pub(crate) fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }

    /// What it printed, if it succeeded.
    pub(crate) fn success(&self) -> Result<String, CommandError> {
        match self.status {
            0 => Ok(self.text()),
            _ => Err(CommandError::Failed(self.clone())),
        }
    }

    pub(crate) fn complaint(&self) -> String {
        let mut said = [one_line(&self.stderr), one_line(&self.text())].into_iter();
        said.find(|text| !text.is_empty())
            .unwrap_or_else(|| format!("a command exited with {}", self.status))
    }
}

fn one_line(text: &str) -> String {
    let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    let text = lines.collect::<Vec<_>>().join("; ");
    let printable = text.chars().filter(|each| !each.is_control());
    printable.take(MAX_COMPLAINT_CHARS).collect()
}

/// No answer came. That says nothing about what the commands did.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub(crate) struct NoAnswer {
    cause: NoAnswerCause,
    /// False only if the shell is known not to have started.
    pub(crate) may_have_run: bool,
}

#[derive(Debug, thiserror::Error)]
enum NoAnswerCause {
    #[error("cannot run {program}: {source}")]
    Spawn { program: String, source: io::Error },
    #[error("no answer within {0:?}")]
    TimedOut(Duration),
    #[error("its output is longer than {} MiB", MAX_OUTPUT_BYTES >> 20)]
    TooLong,
    #[error("{program} ended without an answer")]
    EndedSilently { program: String },
    #[error("{stderr}")]
    Ended { stderr: String },
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum CommandError {
    #[error(transparent)]
    NoAnswer(#[from] NoAnswer),
    #[error("{}", .0.complaint())]
    Failed(Output),
    #[error("cannot read what {system} printed: {start:?}")]
    Unreadable { system: &'static str, start: String },
}

impl CommandError {
    pub(crate) fn unreadable(system: &'static str, printed: &str) -> Self {
        let start = printed.chars().take(200).collect();
        Self::Unreadable { system, start }
    }
}

type Reading<T> = Box<dyn FnOnce(&[Output]) -> Result<T, CommandError> + Send>;

/// Commands, and how to read what they print. The reading gets one output for each command.
pub(crate) struct Query<T> {
    pub(crate) commands: Vec<String>,
    pub(crate) read: Reading<T>,
}

impl<T> Query<T> {
    pub(crate) fn new(
        commands: Vec<String>,
        read: impl FnOnce(&[Output]) -> Result<T, CommandError> + Send + 'static,
    ) -> Self {
        let read = Box::new(read);
        Self { commands, read }
    }
}

#[derive(Debug)]
pub(crate) struct Shell {
    ssh: Option<Ssh>,
    own_user: String,
    variables: BTreeMap<String, String>,
    timeout: Duration,
}

/// Ends a command that has timed out or is no longer awaited, with all that it started.
struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        if let Some(group) = self.0 {
            // `sudo` passes on the first signal, and cannot pass on the second.
            let _ = killpg(group, Signal::SIGTERM);
            let _ = killpg(group, Signal::SIGKILL);
        }
    }
}

fn inherited(names: [&str; 3]) -> impl Iterator<Item = (String, String)> {
    let read = |name: &str| Some((name.to_owned(), std::env::var(name).ok()?));
    names.into_iter().filter_map(read)
}

impl Shell {
    pub(crate) fn new(config: &Config) -> Result<Self, ConfigError> {
        let login = config.ssh.as_ref().and_then(|ssh| ssh.user.clone());
        let own = || Some(User::from_uid(Uid::effective()).ok()??.name);
        let own_user = login.or_else(own);
        let mut variables: BTreeMap<_, _> = match config.ssh {
            None => inherited(PASSED_ON).collect(),
            Some(_) => BTreeMap::new(),
        };
        variables.extend(config.env.clone());
        variables.insert("LC_ALL".into(), "C".into());
        Ok(Self {
            ssh: config.ssh.clone(),
            own_user: own_user.ok_or(ConfigError::NamelessUser)?,
            variables,
            timeout: config.command_timeout,
        })
    }

    /// Who asks about the cluster as a whole.
    pub(crate) fn own_user(&self) -> &str {
        &self.own_user
    }

    pub(crate) fn is_root(&self, user: &str) -> bool {
        let has_its_id = || matches!(User::from_name(user), Ok(Some(it)) if it.uid.is_root());
        user == "root" || (self.ssh.is_none() && has_its_id())
    }

    pub(crate) async fn ask<T>(&self, user: &str, query: Query<T>) -> Result<T, CommandError> {
        (query.read)(&self.run(user, &query.commands).await?)
    }

    /// Runs each command in turn, in one shell, whether or not those before it succeed.
    pub(crate) async fn run(
        &self,
        user: &str,
        commands: &[String],
    ) -> Result<Vec<Output>, NoAnswer> {
        let no_answer = |cause, may_have_run| NoAnswer {
            cause,
            may_have_run,
        };
        let mark = format!("muster-{:016x}", rand::random::<u64>());
        let words = self.words(user);
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).current_dir("/").process_group(0);
        if self.ssh.is_none() {
            command.env_clear();
            command.envs(inherited(PASSED_ON).chain(inherited(OF_THE_LOGIN)));
        }
        let command = command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = (command.stderr(Stdio::piped()).spawn()).map_err(|source| {
            no_answer(
                NoAnswerCause::Spawn {
                    program: words[0].clone(),
                    source,
                },
                false,
            )
        })?;
        let mut group = Group(child.id().map(|id| Pid::from_raw(id.cast_signed())));
        let script = self.script(user, commands, &mark);
        let (stdin, stdout, stderr) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take());
        let write = async move {
            if let Some(mut stdin) = stdin {
                // A login that fails says why on its standard error.
                let _ = stdin.write_all(script.as_bytes()).await;
            }
        };
        let finish = async {
            let ((), stdout, stderr) = tokio::join!(write, read_all(stdout), read_all(stderr));
            (child.wait().await.ok(), stdout, stderr)
        };
        let Ok((status, stdout, stderr)) = tokio::time::timeout(self.timeout, finish).await else {
            let why = NoAnswerCause::TimedOut(self.timeout);
            return Err(no_answer(why, true));
        };
        group.0 = None;
        if stdout.len().max(stderr.len()) as u64 == MAX_OUTPUT_BYTES {
            let why = NoAnswerCause::TooLong;
            return Err(no_answer(why, true));
        }
        split(&stdout, &stderr, &mark, commands.len()).ok_or_else(|| {
            let said = String::from_utf8_lossy(&stderr).replace(&mark, "");
            let said = one_line(&said);
            let has_begun = find(&stdout, mark.as_bytes()).is_some();
            // A connection may break after the script has gone out, before anything comes back.
            let never_connected = ["ssh: ", "Permission denied (", "Host key verification"];
            let was_refused = self.ssh.is_none()
                || status.is_some_and(|it| it.code() != Some(255))
                || never_connected.iter().any(|sign| said.contains(sign));
            let why = match said.is_empty() {
                true => NoAnswerCause::EndedSilently {
                    program: words[0].clone(),
                },
                false => NoAnswerCause::Ended { stderr: said },
            };
            no_answer(why, has_begun || !was_refused)
        })
    }

    fn words(&self, user: &str) -> Vec<String> {
        let mut words: Vec<String> = Vec::new();
        let mut push = |more: &[&str]| words.extend(more.iter().map(|it| (*it).to_owned()));
        let mut login = self.own_user.as_str();
        if let Some(ssh) = &self.ssh {
            login = if ssh.sudo { login } else { user };
            // Of two values for an option, ssh takes the first.
            push(&["ssh", "-T", "-o", "BatchMode=yes"]);
            ssh.options.iter().for_each(|option| push(&["-o", option]));
            push(&["-o", "LogLevel=ERROR"]);
            if let Some(port) = ssh.port {
                push(&["-p", &port.to_string()]);
            }
            if let Some(file) = &ssh.identity_file {
                push(&["-i", file]);
            }
            push(&["-l", login, "--", &ssh.host]);
        }
        if user != login {
            push(&["sudo", "-n", "-H", "-u", user, "--"]);
        }
        push(&["/bin/sh", "-s"]);
        words
    }

    /// One compound command, so that a script which is cut short does nothing at all. Marks set the
    /// commands' output apart from each other's and from a login's chatter.
    fn script(&self, user: &str, commands: &[String], mark: &str) -> String {
        let mut script = String::from("{\n");
        if self.ssh.is_some() || user != self.own_user {
            script += UNSET_OVERRIDES;
        }
        for (name, value) in &self.variables {
            let _ = writeln!(script, "export {name}={}", quote(value));
        }
        let divide = format!("printf '{mark}%03d' $?; printf {mark}000 >&2\n");
        script += &divide;
        for command in commands {
            let _ = write!(script, "{command}\n{divide}");
        }
        script + "} </dev/null\n"
    }
}

async fn read_all(stream: Option<impl AsyncRead + Unpin>) -> Vec<u8> {
    let mut bytes = Vec::new();
    if let Some(stream) = stream {
        // What is cut short lacks its last mark.
        let _ = stream.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes).await;
    }
    bytes
}

fn find(bytes: &[u8], wanted: &[u8]) -> Option<usize> {
    memchr::memmem::find(bytes, wanted)
}

/// What comes before each mark, with the status that comes after it.
fn pieces<'a>(mut bytes: &'a [u8], mark: &'a str) -> impl Iterator<Item = (&'a [u8], i32)> {
    std::iter::from_fn(move || {
        let (piece, rest) = bytes.split_at(find(bytes, mark.as_bytes())?);
        let (status, rest) = rest[mark.len()..].split_at_checked(3)?;
        bytes = rest;
        Some((piece, str::from_utf8(status).ok()?.parse().ok()?))
    })
}

/// `None` unless all `count` commands have ended.
fn split(stdout: &[u8], stderr: &[u8], mark: &str, count: usize) -> Option<Vec<Output>> {
    let both = pieces(stdout, mark).zip(pieces(stderr, mark));
    let outputs: Vec<_> = both
        .map(|((stdout, status), (stderr, _))| Output {
            status,
            stdout: stdout.to_vec(),
            stderr: String::from_utf8_lossy(stderr).into_owned(),
        })
        .collect();
    (outputs.len() == count + 1).then(|| outputs.into_iter().skip(1).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Kind;

    async fn run(timeout: Duration, commands: &[&str]) -> Result<Vec<Output>, NoAnswer> {
        let mut config = Config::new(Kind::Slurm, "hpc");
        config.command_timeout = timeout;
        config.env.insert("GIVEN".into(), "it's $here".into());
        let shell = Shell::new(&config).unwrap();
        let commands: Vec<_> = commands.iter().map(|it| (*it).to_owned()).collect();
        shell.run(shell.own_user(), &commands).await
    }

    #[tokio::test]
    async fn each_command_has_its_own_output_and_a_clean_environment() {
        let commands = [
            "printf %s \"$GIVEN $LC_ALL ${CARGO_PKG_NAME-unset}\"",
            "cat; echo no >&2; (exit 7)",
        ];
        let outputs = run(Duration::from_mins(1), &commands).await.unwrap();
        assert_eq!(outputs[0].success().unwrap(), "it's $here C unset");
        assert_eq!((outputs[1].status, &*outputs[1].complaint()), (7, "no"));
    }

    #[tokio::test]
    async fn a_shell_that_hangs_or_dies_gives_no_answer() {
        let hung = run(Duration::from_millis(50), &["sleep 600"]).await;
        let died = run(Duration::from_mins(1), &["echo 12", "kill -9 $$"]).await;
        assert!(hung.unwrap_err().may_have_run && died.unwrap_err().may_have_run);
    }

    #[test]
    fn a_logins_chatter_is_not_output() {
        let outputs = split(b"Welcome\nM00012\nM000bye", b"motd M000M000", "M", 1);
        assert_eq!(outputs.unwrap()[0].text(), "12\n");
    }
}
