//! Slurm, through `sbatch`, `squeue`, `sacct`, `scancel`, `scontrol` and `sinfo`.

pub(crate) mod hosts;
mod jobs;
mod machines;
mod options;
#[cfg(test)]
mod recorded_tests;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Amendment, Missing, OptionError, Request, Row, Sample, Setting, Submission, System, mentions,
};
use crate::directory::{JOB_OUTPUT, JOB_SCRIPT};
use crate::shell::{CommandError, Output, Query, quote, quote_all};

/// What `sbatch` says when it cannot tell whether the controller has the job.
const NO_ANSWER: [&str; 11] = [
    "timed out",
    "unable to contact",
    "connection",
    "communication",
    "zero bytes",
    "transport endpoint",
    "standby mode",
    "unexpected message",
    "unexpected missing socket",
    "authentication",
    "munge",
];
/// Of the accounts' limits, only those on submitted jobs pass. The others compare one job with the whole limit.
const NOT_NOW: [&str; 7] = [
    "maxsubmit",
    "grpsubmit",
    "temporarily",
    "inactive or drain",
    "maxjobcount",
    "submissions disabled",
    "rate limit exceeded",
];
/// What a job is told that does not fit on the nodes which it has not excluded.
const TOO_FEW_NODES: [&str; 4] = [
    "node configuration is not available",
    "node count specification invalid",
    "more processors requested than permitted",
    "invalid node name specified",
];
/// How the names of the accounts' limits start, as in `QOSGrpCpuLimit` or `MaxCpuPerAccount`.
const LIMITS: [&str; 3] = ["QOS", "Assoc", "Max"];

#[derive(Debug)]
pub(crate) struct Slurm;

impl System for Slurm {
    fn title(&self) -> &'static str {
        "Slurm"
    }

    fn read_options(&self, options: &[String]) -> Result<Vec<Setting>, OptionError> {
        options::read(options)
    }

    fn script_part(&self) -> &'static str {
        include_str!("part.bash")
    }

    fn submit(&self, request: &Request) -> String {
        let (size, directory) = (request.size, &request.directory);
        let mut words = vec![format!("--cpus-per-task={}", size.cpus)];
        // Slurm refuses two ways to ask for memory at once.
        let sets_memory = |it: &Setting| it.name.starts_with("mem-per-");
        if size.memory_mb > 0 && !request.options.iter().any(sets_memory) {
            words.push(format!("--mem={}M", size.memory_mb));
        }
        words.extend((request.seconds).map(|it| format!("--time={}", it.div_ceil(60))));
        words.extend(request.project.iter().map(|it| format!("--wckey={it}")));
        // A second `--gres` or `--exclude` would replace the first.
        let mut generic = Vec::new();
        if size.gpus > 0 {
            let kind = request.gpu_type.as_ref().map(|kind| format!("{kind}:"));
            generic.push(format!("gpu:{}{}", kind.unwrap_or_default(), size.gpus));
        }
        for Setting { name, value } in &request.options {
            match (name.as_str(), value) {
                ("gres", _) => generic.extend(value.clone()),
                ("exclude", _) => {}
                (_, Some(value)) => words.push(format!("--{name}={value}")),
                (_, None) => words.push(format!("--{name}")),
            }
        }
        // The first is for a user's option that lacks its value, and so takes the next word.
        words.extend(["--parsable", "--parsable", "--no-requeue"].map(String::from));
        if !generic.is_empty() {
            words.push(format!("--gres={}", generic.join(",")));
        }
        if !request.excluded.is_empty() {
            words.push(format!("--exclude={}", commas(&request.excluded)));
        }
        words.extend((request.nice != 0).then(|| format!("--nice={}", request.nice)));
        words.extend([
            format!("--job-name={}", request.name),
            format!("--partition={}", request.partition),
            format!("--nodes={}", request.nodes),
            "--ntasks-per-node=1".into(),
            format!("--chdir={directory}"),
            format!("--output={directory}/{JOB_OUTPUT}"),
            "--open-mode=append".into(),
            format!("{directory}/{JOB_SCRIPT}"),
        ]);
        format!("sbatch {}", quote_all(words))
    }

    fn read_submission(&self, output: &Output) -> Submission {
        if output.status == 0 {
            let unread = || Submission::Unknown("sbatch printed no job id".into());
            return job_id(&output.text()).map_or_else(unread, Submission::Accepted);
        }
        let said = output.complaint();
        // This sentence stands for any limit. The one that was hit is usually named before it.
        let is_some_limit = said.contains("job submit limit") && !names_a_limit(&said);
        // What a site's plugin says before Slurm's own verdict may hold any word.
        let lines = output.stderr.lines();
        let verdicts: String = lines
            .filter(|line| line.contains("submission failed:"))
            .collect();
        let verdict = if verdicts.is_empty() {
            &said
        } else {
            &verdicts
        };
        if output.status > 128 && output.status != 255 || mentions(verdict, &NO_ANSWER) {
            Submission::Unknown(said)
        } else if is_some_limit || mentions(&said, &NOT_NOW) {
            Submission::Deferred(said)
        } else {
            Submission::Rejected(said)
        }
    }

    fn list(&self) -> Query<Vec<Row>> {
        let divider = divider();
        Query::new(vec![jobs::squeue(&divider)], move |outputs| {
            jobs::read_queue(&outputs[0].success()?, &divider)
        })
    }

    fn list_own(&self, user: &str) -> Option<Query<Vec<Row>>> {
        let mut query = self.list();
        query.commands[0] += &format!(" -u {}", quote(user));
        Some(query)
    }

    fn recall(&self, missing: &[Missing<'_>]) -> Query<Vec<Row>> {
        let ids: Vec<_> = missing.iter().filter_map(|it| it.id).collect();
        let commands = ids.chunks(5000).map(|ids| jobs::sacct(&commas(ids)));
        Query::new(commands.collect(), |outputs| {
            // Many sites keep no accounts.
            let texts: Vec<_> = outputs.iter().filter_map(|it| it.success().ok()).collect();
            let lines = texts.iter().flat_map(|text| text.lines());
            Ok(lines.filter_map(jobs::read_account).collect())
        })
    }

    fn exclusions(&self, user: &str) -> Option<Query<BTreeMap<String, BTreeSet<String>>>> {
        let divider = divider();
        let command = jobs::squeue_exclusions(user, &divider);
        Some(Query::new(vec![command], move |outputs| {
            jobs::read_exclusions(&outputs[0].success()?, &divider)
        }))
    }

    /// The script, and then the steps. `--full` does not reach both in every release.
    fn ring(&self, id: &str) -> String {
        let scancel = format!("scancel --signal=URG {}", quote(id));
        format!("{scancel} --batch && {scancel}")
    }

    fn cancel(&self, id: &str) -> String {
        format!("scancel {}", quote(id))
    }

    fn nice(&self, level: u32, step: u32) -> i64 {
        (i64::from(level) * i64::from(step)).min(2_000_000_000)
    }

    fn amend(&self, ids: &[String], change: &Amendment) -> String {
        let change = match change {
            Amendment::Nice(nice) => format!("Nice={nice}"),
            Amendment::TimeLimit(seconds) => format!("TimeLimit={}", seconds.div_ceil(60)),
            Amendment::Exclude(machines) => format!("ExcNodeList={}", commas(machines)),
        };
        let ids = format!("JobId={}", commas(ids));
        format!("scontrol update {}", quote_all([ids, change]))
    }

    fn can_exclude(&self) -> bool {
        true
    }

    fn lacks_machines(&self, rejection: &str) -> bool {
        mentions(rejection, &TOO_FEW_NODES)
    }

    fn has_gpu_types(&self) -> bool {
        true
    }

    fn sample(&self) -> Query<Sample> {
        let divider = divider();
        let commands = vec!["scontrol ping".into(), machines::sinfo(&divider)];
        Query::new(commands, move |outputs| {
            // One controller that is up is enough, whatever `scontrol` exits with.
            if !outputs[0].text().contains(" UP") {
                return Err(CommandError::Failed(outputs[0].clone()));
            }
            machines::read(&outputs[1].success()?, &divider)
        })
    }
}

fn names_a_limit(said: &str) -> bool {
    let mut words = said.split(|letter: char| !letter.is_ascii_alphabetic());
    words.any(|word| {
        let mut rests = LIMITS.iter().filter_map(|start| word.strip_prefix(start));
        rests.any(|rest| rest.starts_with(char::is_uppercase))
    })
}

fn commas<T: AsRef<str>>(items: impl IntoIterator<Item = T>) -> String {
    let items: Vec<_> = items.into_iter().collect();
    let texts: Vec<_> = items.iter().map(T::as_ref).collect();
    texts.join(",")
}

/// Other people's job names may hold any fixed divider, and line breaks too.
fn divider() -> String {
    format!("|{:08x}|", rand::random::<u32>())
}

/// For `-O`. A field without a width is not cut short.
fn format_of(fields: &[&str], divider: &str) -> String {
    quote(&commas(fields.iter().map(|it| format!("{it}:{divider}"))))
}

/// The fields of each line, with Slurm's several words for "nothing" as empty text.
fn records<'a, const N: usize>(
    text: &'a str,
    divider: &str,
) -> Result<Vec<[&'a str; N]>, CommandError> {
    let mut fields: Vec<_> = (text.split(divider).map(str::trim))
        .map(|field| match field {
            "(null)" | "N/A" | "n/a" | "None" | "none" => "",
            field => field,
        })
        .collect();
    let rest = fields.pop().unwrap_or_default();
    match fields.as_chunks::<N>() {
        (records, []) if rest.is_empty() => Ok(records.to_vec()),
        _ => Err(CommandError::unreadable("Slurm", text)),
    }
}

/// Sites wrap `sbatch` in scripts that print more, or drop `--parsable`.
fn job_id(text: &str) -> Option<String> {
    let is_id = |word: &&str| !word.is_empty() && word.bytes().all(|it| it.is_ascii_digit());
    let in_sentence = text.split_once("batch job ");
    let in_sentence = in_sentence.and_then(|(_, rest)| rest.split_whitespace().next());
    let mut alone = text
        .lines()
        .rev()
        .filter_map(|it| it.trim().split(';').next());
    let id = in_sentence.filter(is_id).or_else(|| alone.find(is_id));
    id.map(String::from)
}
