//! The options that users and pools add to `sbatch`, in every spelling that it takes.

use crate::system::{OptionError, Setting, option_words};

/// Each group of options, and what to do instead.
const FORBIDDEN: [(&str, &str); 8] = [
    (
        "nodes ntasks ntasks-per-node tasks-per-node array",
        "use a group's count, and a gang block for several nodes",
    ),
    (
        "gpus gpus-per-node gpus-per-socket gpus-per-task",
        ASK_FOR_GPUS,
    ),
    ("partition clusters", "use node_pool"),
    (
        "chdir workdir output error job-name wrap",
        "muster finds the job and its files by it",
    ),
    (
        "requeue no-requeue",
        "muster requeues by the reschedule block",
    ),
    ("nice priority", "use the job's priority"),
    (
        "uid gid export export-file",
        "muster sets the job's user and environment",
    ),
    (
        "wait test-only help usage version",
        "sbatch has to submit the job and return",
    ),
];
const ASK_FOR_GPUS: &str = "ask for GPUs with a device block";

/// These take a value: the rest of their word, or the next word.
const SHORT: &str = "a=array A=account b=begin B=extra-node-info c=cpus-per-task C=constraint \
    d=dependency D=chdir e=error F=nodefile G=gpus i=input J=job-name L=licenses m=distribution \
    M=clusters n=ntasks N=nodes o=output p=partition q=qos S=core-spec t=time w=nodelist x=exclude";
/// These take none, so several may share a dash.
const SHORT_FLAGS: &str = "h=help H=hold k=no-kill O=overcommit Q=quiet s=oversubscribe u=usage v=verbose V=version W=wait";

fn long_name(table: &'static str, letter: char) -> Option<&'static str> {
    let mut entries = table.split(' ');
    entries.find_map(|entry| entry.strip_prefix(letter)?.strip_prefix('='))
}

/// Each comes out as one word, `--name=value`, so that no value can pass for the script's name.
pub(super) fn read(options: &[String]) -> Result<Vec<Setting>, OptionError> {
    let mut words = option_words(options)?.into_iter().peekable();
    let mut settings = Vec::new();
    while let Some(word) = words.next() {
        let mut next_value = || words.next_if(|next| !next.starts_with('-'));
        if let Some(long) = word.strip_prefix("--") {
            let (name, value) = match long.split_once('=') {
                Some((name, value)) => (name, Some(value)),
                None => (long, next_value()),
            };
            settings.push(judge(word, name, value)?);
            continue;
        }
        let letters = word.strip_prefix('-').filter(|it| !it.is_empty());
        let mut letters = (letters.ok_or_else(|| OptionError::NotAnOption(word.into()))?).chars();
        while let Some(letter) = letters.next() {
            if let Some(name) = long_name(SHORT_FLAGS, letter) {
                settings.push(judge(word, name, None)?);
                continue;
            }
            let name = long_name(SHORT, letter).ok_or_else(|| OptionError::UnknownToSlurm {
                written: word.into(),
                letter,
            })?;
            let attached = Some(letters.as_str()).filter(|it| !it.is_empty());
            let setting = judge(word, name, attached.or_else(&mut next_value))?;
            if setting.value.is_none() {
                return Err(OptionError::NoValue(word.into()));
            }
            settings.push(setting);
            break;
        }
    }
    Ok(settings)
}

fn judge(written: &str, name: &str, value: Option<&str>) -> Result<Setting, OptionError> {
    if name.is_empty() {
        return Err(OptionError::NotAnOption(written.into()));
    }
    let refuse = |name: &str, advice| {
        Err(OptionError::ForbiddenInSlurm {
            written: written.into(),
            name: name.into(),
            advice,
        })
    };
    for (names, why) in FORBIDDEN {
        // sbatch takes any start of a name that no other shares.
        if let Some(full) = names.split(' ').find(|full| full.starts_with(name)) {
            return refuse(full, why);
        }
    }
    let merged = ["gres", "exclude", "tres-per-task"];
    let full = merged.into_iter().find(|full| full.starts_with(name));
    let name = full.filter(|_| name.len() > 2).unwrap_or(name);
    let mut resources = value.into_iter().flat_map(|list| list.split(','));
    let is_gpu = |it: &str| it.split([':', '/', '=']).take(2).any(|it| it == "gpu");
    if ["gres", "tres-per-task"].contains(&name) && resources.any(is_gpu) {
        return refuse(name, ASK_FOR_GPUS);
    }
    Ok(Setting {
        name: name.into(),
        value: value.map(String::from),
    })
}
