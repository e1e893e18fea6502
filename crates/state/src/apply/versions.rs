//! Going back to a job's earlier versions, and labelling them.

use std::sync::Arc;

use muster_model::evaluation::Trigger;
use muster_model::id::JobKey;
use muster_model::queue::Membership;

use super::{Transaction, not_found};
use crate::{JobVersion, Refusal, Tag};

/// Tagged versions are never dropped, so their number needs a limit of its own.
const MAX_TAGS: usize = 256;

impl Transaction<'_> {
    pub(super) fn revert_job(
        &mut self,
        key: &JobKey,
        number: u64,
        only_from: Option<u64>,
        membership: Option<Arc<Membership>>,
    ) -> Result<(), Refusal> {
        let record = self.job(key)?;
        let current = record.job().version();
        if number == current {
            return Err(Refusal::Invalid("can't revert to current version".into()));
        }
        if let Some(expected) = only_from.filter(|expected| *expected != current) {
            return Err(Refusal::Conflict(format!(
                "Current job has version {current}; enforcing version {expected}"
            )));
        }
        let version = record
            .version(number)
            .ok_or_else(|| missing_version(key, number))?;
        self.check_home(&version.job)?;
        let record = self.add_version(key, version.job.clone(), version.source.clone());
        if let Some((membership, record)) = membership.zip(self.job_mut(key)) {
            record.membership = membership;
        }
        self.answer_with(&record);
        if !record.is_parent() {
            self.evaluate(&record.key, record.job(), Trigger::JobRegister, |_| ());
        }
        Ok(())
    }

    pub(super) fn mark_stable(
        &mut self,
        key: &JobKey,
        number: u64,
        stable: bool,
    ) -> Result<(), Refusal> {
        self.job(key)?
            .version(number)
            .ok_or_else(|| missing_version(key, number))?;
        self.edit_version(key, number, |version| version.stable = stable);
        Ok(())
    }

    pub(super) fn tag_version(
        &mut self,
        key: &JobKey,
        number: Option<u64>,
        name: String,
        description: String,
    ) -> Result<(), Refusal> {
        let record = self.job(key)?;
        let number = number.unwrap_or(record.job().version());
        record
            .version(number)
            .ok_or_else(|| missing_version(key, number))?;
        if record
            .tagged(&name)
            .is_some_and(|version| version.job.version() != number)
        {
            return Err(Refusal::Invalid(format!(
                "tag {name:?} already exists on a different version of job {:?}",
                key.id()
            )));
        }
        if record
            .versions()
            .iter()
            .filter(|version| version.tag.is_some())
            .count()
            >= MAX_TAGS
        {
            return Err(Refusal::Invalid(format!(
                "a job can have at most {MAX_TAGS} tagged versions"
            )));
        }
        let tag = Tag {
            name,
            description,
            time: self.time,
        };
        self.edit_version(key, number, |version| version.tag = Some(Box::new(tag)));
        Ok(())
    }

    pub(super) fn untag_version(&mut self, key: &JobKey, name: &str) -> Result<(), Refusal> {
        let record = self.job(key)?;
        let version = record
            .tagged(name)
            .ok_or_else(|| not_found(&format!("tag {name:?}")))?;
        self.edit_version(key, version.job.version(), |version| version.tag = None);
        Ok(())
    }

    pub(super) fn edit_version(
        &mut self,
        key: &JobKey,
        number: u64,
        edit: impl FnOnce(&mut JobVersion),
    ) {
        let index = self.index;
        let Some(record) = self.job_mut(key) else {
            return;
        };
        if let Some(version) = record
            .versions_mut()
            .iter_mut()
            .find(|version| version.job.version() == number)
        {
            edit(version);
            record.modify_index = index;
        }
    }
}

fn missing_version(key: &JobKey, number: u64) -> Refusal {
    not_found(&format!(
        "job {:?} in namespace {:?} at version {number}",
        key.id(),
        key.namespace()
    ))
}
