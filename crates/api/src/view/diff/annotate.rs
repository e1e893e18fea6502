//! Saying what each change in a plan forces.

use std::collections::BTreeMap;

use super::{DiffKind, JobDiff};

const CREATE: &str = "forces create";
const DESTROY: &str = "forces destroy";
const IN_PLACE: &str = "forces in-place update";
const REPLACE: &str = "forces create/destroy update";

impl JobDiff {
    /// `updates` gives a group's counts by treatment: `ignore`, `create`, `destroy`, `migrate`,
    /// `canary`, `in-place update` and `create/destroy update`. Zeros are left out.
    pub fn annotate(&mut self, updates: impl Fn(&str) -> BTreeMap<String, u32>) {
        for group in &mut self.task_groups {
            group.updates = updates(&group.name);
            group.updates.retain(|_, count| *count > 0);
            if let Some(count) = group.fields.iter_mut().find(|field| field.name == "Count") {
                let [old, new] =
                    [&count.old, &count.new].map(|text| text.parse::<u64>().unwrap_or(0));
                if old != new {
                    count.annotations = vec![if old < new { CREATE } else { DESTROY }.to_owned()];
                }
            }
            for task in &mut group.tasks {
                let forced = match (group.kind, task.kind) {
                    (_, DiffKind::None) => continue,
                    (DiffKind::Added, _) => CREATE,
                    (DiffKind::Deleted, _) => DESTROY,
                    _ if task.is_in_place() => IN_PLACE,
                    _ => REPLACE,
                };
                task.annotations = vec![forced.to_owned()];
            }
        }
    }

    fn keeps(&self, name: &str) -> bool {
        self.fields
            .iter()
            .all(|field| field.name != name || field.kind == DiffKind::None)
    }

    /// Whether a task changes only in ways that its processes need not notice.
    fn is_in_place(&self) -> bool {
        let harmless = |object: &Self| match object.name.as_str() {
            "LogConfig" => object.keeps("Disabled"),
            "RestartPolicy" => object.keeps("RenderTemplates"),
            name => matches!(name, "Service" | "Constraint" | "Affinity"),
        };
        self.kind == DiffKind::Edited
            && self.fields.iter().all(|field| field.name == "KillTimeout")
            && self.objects.iter().all(harmless)
    }
}
