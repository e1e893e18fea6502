//! What has become of a dispatch, going by what the batch system and its own directory say.
//!
//! This is only asked once every query has succeeded, the batch system's before the directory's.

use crate::directory::{Claim, Traces};
use crate::system::{End, Row, Stage};

#[derive(Clone, Copy)]
pub(crate) struct Evidence<'a> {
    /// As far as it is known.
    pub(crate) job_id: Option<&'a str>,
    /// The jobs that bear its name. A submission that was repeated leaves several.
    pub(crate) rows: &'a [Row],
    pub(crate) traces: &'a Traces,
    pub(crate) is_cancelled: bool,
    /// An earlier listing said so.
    pub(crate) was_preempted: bool,
    /// It has been [`Progress::AwaitingFiles`] for as long as files may take to appear.
    pub(crate) is_overdue: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    /// There is no sign of a job. Should one turn up after all, the claim lets only one run.
    Unsubmitted,
    Live,
    /// The job is gone or has ended, and its files have yet to say how.
    AwaitingFiles,
    /// This holds only once somebody has the claim. While it is open a late job could still run.
    Ended(End),
}

impl<'a> Evidence<'a> {
    /// The job that counts: the claim's holder, or until there is one the likeliest to be.
    pub(crate) fn followed(self) -> Option<&'a Row> {
        let rows = self.rows.iter();
        if let Claim::Job(holder) = &self.traces.claim {
            return rows.into_iter().find(|row| row.id == *holder);
        }
        let is_known = |row: &Row| Some(row.id.as_str()) == self.job_id;
        // Slurm lists some submissions that it turned down, as jobs that failed.
        let was_accepted = |row: &&Row| {
            let was_refused = matches!(row.stage, Stage::Ended(End::Exited(_) | End::Killed(_)));
            is_known(row) || !row.machines.is_empty() || !was_refused
        };
        (rows.filter(was_accepted)).min_by_key(|row| (row.has_ended(), !is_known(row)))
    }

    /// Jobs that would exit at once if they started, and only hold a place in the queue.
    pub(crate) fn needless(self) -> impl Iterator<Item = &'a Row> {
        self.rows.iter().filter(move |row| {
            let cannot_claim = match &self.traces.claim {
                Claim::Open => false,
                Claim::Sealed => true,
                Claim::Job(holder) => row.id != *holder || row.requeued,
            };
            cannot_claim && row.stage == Stage::Queued
        })
    }

    /// Whether the listing and the files leave a question that the batch system's history may answer.
    pub(crate) fn needs_history(self) -> bool {
        self.followed().is_none() && !self.has_ended_by_itself()
    }

    /// Whether its job has been told to make way, or is back in the queue after its script has run.
    pub(crate) fn shows_preemption(self) -> bool {
        self.followed().is_some_and(|row| {
            row.preempted || (row.requeued && row.stage == Stage::Queued && !self.is_unclaimed())
        })
    }

    pub(crate) fn progress(self) -> Progress {
        let end = match self.followed().map(|row| (&row.stage, row)) {
            Some((Stage::Ended(end), row)) => self.listed_end(end, row),
            Some(_) => return Progress::Live,
            None if self.job_id.is_none() && self.is_unclaimed() && !self.is_cancelled => {
                return Progress::Unsubmitted;
            }
            None => self.unlisted_end(),
        };
        match end {
            None => Progress::AwaitingFiles,
            // The order came from a history that a restore has undone. The work is wanted, and not done.
            Some(_) if self.traces.was_cut_short() && !self.is_cancelled => {
                Progress::Ended(End::Preempted)
            }
            Some(_) if self.traces.claim == Claim::Sealed => {
                Progress::Ended(End::Killed("it never started".into()))
            }
            Some(_) if self.was_preempted => Progress::Ended(End::Preempted),
            Some(end) => Progress::Ended(end),
        }
    }

    fn is_unclaimed(self) -> bool {
        self.traces.claim == Claim::Open
    }

    fn has_ended_by_itself(self) -> bool {
        self.traces.exit.is_some_and(|it| !it.was_signalled)
    }

    fn awaits_files(self) -> bool {
        !self.is_overdue && !self.is_cancelled && self.traces.claim != Claim::Sealed
    }

    fn listed_end(self, end: &End, row: &Row) -> Option<End> {
        // A requeue has not cut short a script that came to its own end.
        if *end == End::Preempted && row.requeued && !row.preempted && self.has_ended_by_itself() {
            return self.unlisted_end();
        }
        let lacks_files = match end {
            End::Succeeded | End::Exited(_) => !self.traces.are_complete(),
            // Its heir has to know whether it left any data.
            End::Preempted => !row.machines.is_empty() && self.is_unclaimed(),
            _ => false,
        };
        match end {
            _ if lacks_files && self.awaits_files() => None,
            End::Succeeded | End::Exited(_) => self.written_end().or_else(|| Some(end.clone())),
            _ => Some(end.clone()),
        }
    }

    fn unlisted_end(self) -> Option<End> {
        if !self.traces.are_complete() && self.awaits_files() {
            return None;
        }
        let lost = || End::Lost("it is gone, and left no exit code".into());
        Some(self.written_end().unwrap_or_else(lost))
    }

    /// A task that is told to stop may well exit with 0, its work undone.
    fn written_end(self) -> Option<End> {
        Some(match self.traces.exit? {
            exit if exit.was_signalled => End::Killed("it was sent SIGTERM".into()),
            exit if exit.code == 0 => End::Succeeded,
            exit => End::Exited(exit.code),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::directory::Exit;
    use crate::journal::Journal;

    /// `rows` are such as `1:running 2:failed`. `facts` has `id=`, `claim=`, `exit=` and flags.
    fn judge(rows: &str, facts: &str) -> (Progress, Vec<String>) {
        let row = |text: &str| {
            let (id, state) = text.split_once(':').unwrap();
            Row {
                id: id.into(),
                stage: match state {
                    "queued" | "requeued" => Stage::Queued,
                    "running" => Stage::Running,
                    "odd" => Stage::Unrecognised,
                    "completed" => Stage::Ended(End::Succeeded),
                    "timeout" => Stage::Ended(End::TimedOut),
                    "preempted" | "restarted" => Stage::Ended(End::Preempted),
                    _ => Stage::Ended(End::Exited(75)),
                },
                machines: Vec::from_iter((state != "refused").then(|| "n1".into())),
                requeued: matches!(state, "requeued" | "restarted"),
                ..Row::default()
            }
        };
        let rows: Vec<_> = rows.split_whitespace().map(row).collect();
        let fact = |name| facts.split(' ').find_map(|it| it.strip_prefix(name));
        let exit = fact("exit=").map(|code| Exit {
            code: code.parse().unwrap(),
            was_signalled: fact("signalled").is_some(),
        });
        let is_told = exit.is_some() && fact("late-journal").is_none();
        let case = Evidence {
            job_id: fact("id="),
            rows: &rows,
            traces: &Traces {
                claim: Claim::read(fact("claim=").unwrap_or_default()),
                exit,
                has_stop_order: fact("halted").is_some(),
                journals: vec![Journal::of(match fact("halted") {
                    Some(_) => "halt asked, end",
                    None if is_told => "end",
                    None => "",
                })],
            },
            is_cancelled: fact("stop").is_some(),
            was_preempted: fact("preempted").is_some(),
            is_overdue: fact("overdue").is_some(),
        };
        (
            case.progress(),
            case.needless().map(|it| it.id.clone()).collect(),
        )
    }

    #[test]
    fn an_end_needs_evidence_and_a_success_needs_more() {
        use Progress::{AwaitingFiles, Ended, Live, Unsubmitted};
        let killed = |why: &str| Ended(End::Killed(why.into()));
        let lost = || Ended(End::Lost("it is gone, and left no exit code".into()));
        for (rows, facts, expected) in [
            ("", "", Unsubmitted),
            ("1:refused", "", Unsubmitted),
            ("1:refused 2:queued", "", Live),
            ("1:odd", "id=1 overdue", Live),
            // A wrapper's banner was taken for the id.
            ("2:running", "id=5000", Live),
            ("1:failed 2:running", "id=1 claim=2", Live),
            ("1:completed", "id=1 claim=1 exit=0", Ended(End::Succeeded)),
            ("1:completed", "id=1", AwaitingFiles),
            (
                "1:completed",
                "id=1 claim=1 exit=0 late-journal",
                AwaitingFiles,
            ),
            ("1:completed", "id=1 overdue", Ended(End::Succeeded)),
            ("1:timeout", "id=1 claim=1", Ended(End::TimedOut)),
            ("1:preempted", "id=1 claim=1 exit=0", Ended(End::Preempted)),
            ("1:preempted", "id=1", AwaitingFiles),
            ("1:restarted", "id=1 claim=1 exit=0", Ended(End::Succeeded)),
            (
                "1:restarted",
                "id=1 claim=1 exit=75",
                Ended(End::Exited(75)),
            ),
            (
                "1:restarted",
                "id=1 claim=1 exit=0 signalled",
                Ended(End::Preempted),
            ),
            ("1:restarted", "id=1 claim=1", Ended(End::Preempted)),
            // The holder was purged, and the duplicate was not.
            ("2:failed", "id=2 claim=1 exit=0", Ended(End::Succeeded)),
            ("", "claim=1 exit=7", Ended(End::Exited(7))),
            ("", "claim=1 exit=0 halted", Ended(End::Preempted)),
            ("", "claim=1", AwaitingFiles),
            ("", "id=1", AwaitingFiles),
            ("", "id=1 claim=1 overdue", lost()),
            ("", "id=1 claim=1 stop", lost()),
            (
                "",
                "claim=1 exit=0 signalled",
                killed("it was sent SIGTERM"),
            ),
            (
                "",
                "claim=1 exit=0 signalled preempted",
                Ended(End::Preempted),
            ),
            ("", "claim=cancelled", killed("it never started")),
            ("1:queued", "id=1 claim=cancelled stop", Live),
        ] {
            assert_eq!(judge(rows, facts).0, expected, "{rows} / {facts}");
        }
    }

    #[test]
    fn only_jobs_that_can_no_longer_claim_are_needless() {
        for (rows, facts, expected) in [
            ("1:queued 2:queued", "id=1", ""),
            // It started between the listing and the look at its files.
            ("1:queued 2:queued", "id=1 claim=2", "1"),
            ("1:requeued", "id=1 claim=1", "1"),
            ("1:queued", "claim=cancelled", "1"),
        ] {
            assert_eq!(judge(rows, facts).1.join(" "), expected, "{rows} / {facts}");
        }
    }

    #[test]
    fn a_requeue_is_a_preemption_only_after_the_script_has_run() {
        for (stage, holder, expected) in [
            (Stage::Queued, "", false),
            (Stage::Running, "1", false),
            (Stage::Queued, "1", true),
        ] {
            let row = Row {
                id: "1".into(),
                stage,
                requeued: true,
                ..Row::default()
            };
            let case = Evidence {
                job_id: Some("1"),
                rows: &[row],
                traces: &Traces {
                    claim: Claim::read(holder),
                    ..Traces::default()
                },
                is_cancelled: false,
                was_preempted: false,
                is_overdue: false,
            };
            assert_eq!(case.shows_preemption(), expected, "{:?}", case.rows);
        }
    }
}
