//! Runs the `muster` command as a user would, and checks what comes back.

use std::io::Write;
use std::process::{Command, Stdio};

/// Makes a group give up at its first failure.
pub(crate) const NO_RETRIES: &str = "restart { attempts = 0 }\nreschedule { attempts = 0 }";

/// `muster` with these space-separated words, none of the caller's settings, and no agent.
pub(crate) fn muster(line: &str) -> Command {
    let mut command = crate::cluster::muster();
    for (name, _) in std::env::vars_os() {
        if ["MUSTER_", "NOMAD_", "CLICOLOR"]
            .iter()
            .any(|prefix| name.to_string_lossy().starts_with(prefix))
        {
            command.env_remove(name);
        }
    }
    // Nothing can listen on port 0.
    command
        .args(line.split(' '))
        .env("MUSTER_ADDR", "http://127.0.0.1:0");
    command
}

/// A job with one group `g` of one task `main`, which runs a shell script.
pub(crate) fn job(id: &str, kind: &str, group_settings: &str, script: &str) -> String {
    format!(
        r#"job "{id}" {{
          type = "{kind}"
          group "g" {{
            {group_settings}
            task "main" {{
              driver = "raw_exec"
              config {{
                command = "/bin/sh"
                args = ["-c", {script:?}]
              }}
              resources {{
                cpu = 10
                memory = 16
              }}
            }}
          }}
        }}"#
    )
}

#[derive(Debug)]
pub(crate) struct Run {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Run {
    pub(crate) fn of(mut command: Command, input: &str) -> Self {
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        // A command that refuses its flags ends without reading.
        let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
        let output = child.wait_with_output().unwrap();
        Self {
            code: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }

    #[track_caller]
    pub(crate) fn exits(&self, code: i32) -> &Self {
        assert_eq!(self.code, Some(code), "{}{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub(crate) fn prints(&self, text: &str) -> &Self {
        assert!(
            self.stdout.contains(text),
            "no {text:?} in:\n{}{}",
            self.stdout,
            self.stderr
        );
        self
    }

    #[track_caller]
    pub(crate) fn complains(&self, text: &str) -> &Self {
        assert!(
            self.stderr.contains(text),
            "no {text:?} in:\n{}",
            self.stderr
        );
        self
    }
}
