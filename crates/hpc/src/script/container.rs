//! The scripts of tasks that have an image, for each runtime.

use muster_model::inventory::SlotKind;
use muster_model::job::TextMap;

use super::error::TaskError;
use super::task::TaskScript;
use crate::config::{Runtime, for_user};
use crate::shell::quote;

/// How batch systems say which GPUs a job has.
const GPU_VARIABLES: &str = "CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES GPU_DEVICE_ORDINAL";
/// podman reads no longer line from a file of variables.
const MAX_LINE_BYTES: usize = 60_000;

/// Batch jobs have no login session, and so none of the directory that comes with one.
const RUNTIME_DIR: &str = r#"if [[ ! -w $XDG_RUNTIME_DIR ]]; then
  export XDG_RUNTIME_DIR=/tmp/muster-run-$UID
  mkdir -m 700 "$XDG_RUNTIME_DIR" 2>/dev/null
  [[ -O $XDG_RUNTIME_DIR && ! -L $XDG_RUNTIME_DIR ]] || { echo "$XDG_RUNTIME_DIR is another user's" >&2; exit 1; }
fi
"#;

impl TaskScript<'_> {
    pub(super) fn in_container(&self, image: &str) -> Result<String, TaskError> {
        match self.blueprint.defaults.runtime {
            Some(Runtime::Apptainer) => Ok(self.under_apptainer(image)),
            Some(Runtime::Podman) => Ok(self.under_podman(image)),
            Some(Runtime::Enroot) => Ok(self.under_enroot(image)),
            None => Err(TaskError::NoRuntime),
        }
    }

    /// `SOURCE:TARGET`, each with whether it is read-only.
    fn mounts(&self) -> Vec<(String, bool)> {
        let own = self.own_dir();
        let mut mounts = vec![(format!("{}/alloc:/alloc", self.work), false)];
        mounts.extend(["local", "secrets", "tmp"].map(|it| (format!("{own}/{it}:/{it}"), false)));
        mounts.extend(self.settings.volumes.iter().map(|volume| {
            let base = match volume.source.starts_with('/') {
                true => String::new(),
                false => format!("{own}/"),
            };
            (
                format!("{base}{}:{}", volume.source, volume.target),
                volume.read_only,
            )
        }));
        mounts
    }

    fn mount_options(&self, option: &str, writable: &str, read_only: &str) -> Vec<String> {
        let mounts = self.mounts().into_iter().flat_map(|(paths, is_read_only)| {
            [
                option.into(),
                paths + if is_read_only { read_only } else { writable },
            ]
        });
        mounts.collect()
    }

    fn gpus(&self) -> Option<SlotKind> {
        let has_any = !self.task.resources().devices.is_empty();
        has_any.then_some(self.blueprint.slot_kind)
    }

    fn name(&self) -> String {
        format!("muster-{}-{}", self.allocation.id(), self.position)
    }

    /// The line that tells a runtime, by its `variable`, where to keep images.
    fn cache(&self, variable: &str) -> String {
        let path = self.blueprint.defaults.image_cache.as_deref();
        let path = path.map(|it| quote(&for_user(it, &self.blueprint.user)));
        path.map(|it| format!("export {variable}={it}\n"))
            .unwrap_or_default()
    }

    /// The options of the pool, what is run, and its arguments.
    fn finish(&self, mut words: Vec<String>, subject: &str, entrypoint: &[String]) -> String {
        words.extend(self.blueprint.defaults.runtime_options.iter().cloned());
        words.push(subject.into());
        let rest = entrypoint.iter().chain(&self.settings.command);
        words.extend(rest.chain(&self.settings.args).cloned());
        self.late.words(words)
    }

    /// Without `--no-eval` a shell inside the container would read the variables and arguments again.
    fn under_apptainer(&self, image: &str) -> String {
        let image = match image.starts_with('/') || image.contains("://") {
            true => image.to_owned(),
            false => format!("docker://{image}"),
        };
        let entrypoint = &self.settings.entrypoint;
        // An image of apptainer's own has a run script, which would take a command for an argument.
        let replaces_script = self.settings.command.is_some() && !image.starts_with("docker://");
        let verb = if entrypoint.is_empty() && !replaces_script {
            "run"
        } else {
            "exec"
        };
        let mut words: Vec<String> = [verb, "--cleanenv", "--no-eval"].map(String::from).into();
        words.extend(self.mount_options("--bind", "", ":ro"));
        words.extend(
            self.settings
                .work_dir
                .iter()
                .map(|it| format!("--pwd={it}")),
        );
        words.extend(self.gpus().map(|kind| match kind {
            SlotKind::Rocm => "--rocm".into(),
            _ => "--nv".into(),
        }));
        let variables = self.variables.iter();
        let variables =
            variables.map(|(name, value)| (format!("APPTAINERENV_{name}"), value.clone()));
        let command = format!("apptainer {}", self.finish(words, &image, entrypoint));
        // Running anything fills the cache. For an image without a shell, pulling a copy does.
        let pull = match image.starts_with('/') {
            true => format!("ls -d -- {} >/dev/null", self.late.word(&image)),
            false => format!(
                "apptainer exec {} /bin/sh -c : || apptainer pull --force image.sif {0}",
                self.late.word(&image)
            ),
        };
        format!(
            "{}case $1 in
pull) {pull}; exit ;;
drop) exec rm -f image.sif ;;
esac
for name in {GPU_VARIABLES}; do [[ ${{!name+set}} ]] && export \"APPTAINERENV_$name=${{!name}}\"; done
{}",
            self.cache("APPTAINER_CACHEDIR"),
            self.exec(&variables.collect(), &command)
        )
    }

    /// Variables go in a file, so that they are neither in `ps` nor in podman's own environment. One
    /// that cannot be a line of it is taken from that environment.
    fn under_podman(&self, image: &str) -> String {
        let (name, image) = (
            self.name(),
            image.strip_prefix("docker://").unwrap_or(image),
        );
        let file = format!(
            "{}/{}/task.{}.env",
            self.blueprint.directory, self.rank, self.position
        );
        let (lines, exported): (TextMap, TextMap) = (self.variables.clone().into_iter())
            .partition(|(_, value)| value.len() < MAX_LINE_BYTES && !value.contains(['\n', '\r']));
        let lines = lines.iter().map(|(name, value)| format!("{name}={value}"));
        let mut words: Vec<String> = ["run", "--network=host", "--pull=never"]
            .map(String::from)
            .into();
        words.extend([format!("--name={name}"), format!("--env-file={file}")]);
        let passed = GPU_VARIABLES
            .split(' ')
            .chain(exported.keys().map(String::as_str));
        words.extend(passed.map(|name| format!("--env={name}")));
        words.extend(self.mount_options("--volume", "", ":ro"));
        words.extend(
            self.settings
                .work_dir
                .iter()
                .map(|it| format!("--workdir={it}")),
        );
        let devices: &[&str] = match self.gpus() {
            None => &[],
            Some(SlotKind::Rocm) => &["/dev/kfd", "/dev/dri"],
            Some(_) => &["nvidia.com/gpu=all"],
        };
        words.extend(devices.iter().map(|device| format!("--device={device}")));
        if !self.settings.entrypoint.is_empty() {
            let list = serde_json::Value::from(self.settings.entrypoint.clone());
            words.push(format!("--entrypoint={list}"));
        }
        let run = self.exec(
            &exported,
            &format!("podman {}", self.finish(words, image, &[])),
        );
        let (image, file) = (self.late.word(image), quote(&file));
        let is_kept = match self.settings.force_pull {
            true => "false".into(),
            false => format!("podman image exists {image}"),
        };
        // The image's user may be any, and only the job's own can reach these directories.
        format!(
            "{RUNTIME_DIR}case $1 in
pull) {is_kept} || podman pull --quiet {image}; exit ;;
signal) exec podman image inspect --format '{{{{.Config.StopSignal}}}}' {image} ;;
clean) podman rm --force --ignore --time 0 {name} >/dev/null; exit ;;
drop) exit ;;
esac
chmod 777 ../alloc ../alloc/data ../alloc/tmp local secrets tmp
(umask 077; printf '%s\\n' {} >{file}) || exit
{run}",
            self.late.words(lines)
        )
    }

    fn under_enroot(&self, image: &str) -> String {
        let name = self.name();
        let mut words: Vec<String> = ["start", "--rw"].map(String::from).into();
        let (writable, read_only) = (":none:x-create=auto,rbind", ":none:x-create=auto,rbind,ro");
        words.extend(self.mount_options("--mount", writable, read_only));
        let names = self.variables.keys();
        words.extend(names.flat_map(|name| ["--env".into(), name.clone()]));
        if self.gpus().is_some() {
            words.extend(["--env", "NVIDIA_VISIBLE_DEVICES=all"].map(String::from));
        }
        let fetch = match image.starts_with('/') {
            true => format!("enroot create --name {name} {}", self.late.word(image)),
            false => format!(
                "enroot import --output image.sqsh {} && enroot create --name {name} image.sqsh",
                self.late.word(&enroot_address(image))
            ),
        };
        let words = self.finish(words, &name, &self.settings.entrypoint);
        let words = words.replacen("'--rw'", "'--rw' \"${muster_gpus[@]}\"", 1);
        // It finds its containers by `HOME`, which the task may set to another.
        format!(
            "{RUNTIME_DIR}{}export XDG_DATA_HOME=${{XDG_DATA_HOME:-$HOME/.local/share}}
case $1 in
pull) {fetch}; code=$?; rm -f image.sqsh; exit $code ;;
drop) exec enroot remove --force {name} ;;
esac
muster_program=$(type -P enroot) muster_gpus=()
for name in {GPU_VARIABLES}; do [[ ${{!name+set}} ]] && muster_gpus+=(--env \"$name\"); done
{}",
            self.cache("ENROOT_CACHE_PATH"),
            self.exec(
                &self.variables,
                &format!("\"${{muster_program:-enroot}}\" {words}")
            )
        )
    }
}

/// enroot sets a registry apart with `#`.
fn enroot_address(image: &str) -> String {
    match image.split_once('/') {
        _ if image.contains("://") => image.into(),
        Some((host, path)) if host.contains(['.', ':']) || host == "localhost" => {
            format!("docker://{host}#{path}")
        }
        _ => format!("docker://{image}"),
    }
}
