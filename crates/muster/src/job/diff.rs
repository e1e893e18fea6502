//! Prints the difference between two versions of a job.

use console::Style;
use muster_api::view::{DiffKind, FieldDiff, JobDiff};

use crate::output::say_in;

type DiffLine = (DiffKind, String);

/// What is new or gone as a whole is only named, unless `verbose`.
pub(super) fn print(job: &JobDiff, verbose: bool) {
    for (kind, text) in lines(job, verbose) {
        let style = match kind {
            DiffKind::None => Style::new(),
            DiffKind::Added => Style::new().green(),
            DiffKind::Deleted => Style::new().red(),
            DiffKind::Edited => Style::new().yellow(),
        };
        say_in(&style, &text);
    }
}

fn lines(job: &JobDiff, verbose: bool) -> Vec<DiffLine> {
    let mut lines = Vec::new();
    let mut section = |diff: &JobDiff, title: String, indent: usize, inner: usize| {
        lines.push((
            diff.kind,
            format!("{:indent$}{}{title}", "", marker(diff.kind)),
        ));
        if diff.kind == DiffKind::Edited || (verbose && diff.kind != DiffKind::None) {
            contents(diff, inner, &mut lines);
        }
    };
    section(job, format!("Job: {:?}", job.id), 0, 0);
    for group in &job.task_groups {
        let updates = group
            .updates
            .iter()
            .map(|(what, count)| format!("{count} {what}"));
        let updates = remarks(&updates.collect::<Vec<_>>());
        section(
            group,
            format!("Task Group: {:?}{updates}", group.name),
            0,
            2,
        );
        for task in &group.tasks {
            section(
                task,
                format!("Task: {:?}{}", task.name, remarks(&task.annotations)),
                2,
                4,
            );
        }
    }
    lines
}

/// The fields and blocks of one level, with their names and values lined up.
fn contents(diff: &JobDiff, indent: usize, lines: &mut Vec<DiffLine>) {
    let kinds = diff.fields.iter().map(|field| field.kind);
    let kinds = kinds.chain(diff.objects.iter().map(|object| object.kind));
    let margin = indent + kinds.map(|kind| marker(kind).len()).max().unwrap_or(0);
    let names = diff.fields.iter().map(|field| field.name.chars().count());
    let width = names.max().unwrap_or(0);
    for field in &diff.fields {
        let gap = " ".repeat(width - field.name.chars().count());
        let (marker, name, remarks) =
            (marker(field.kind), &field.name, remarks(&field.annotations));
        lines.push((
            field.kind,
            format!("{marker:>margin$}{name}: {gap}{}{remarks}", value(field)),
        ));
    }
    for object in &diff.objects {
        lines.push((
            object.kind,
            format!("{:>margin$}{} {{", marker(object.kind), object.name),
        ));
        contents(object, indent + 2, lines);
        lines.push((object.kind, format!("{:margin$}}}", "")));
    }
}

fn value(field: &FieldDiff) -> String {
    match field.kind {
        DiffKind::Edited => format!("{:?} => {:?}", field.old, field.new),
        DiffKind::Deleted => format!("{:?}", field.old),
        DiffKind::Added | DiffKind::None => format!("{:?}", field.new),
    }
}

fn marker(kind: DiffKind) -> &'static str {
    match kind {
        DiffKind::None => "",
        DiffKind::Added => "+ ",
        DiffKind::Deleted => "- ",
        DiffKind::Edited => "+/- ",
    }
}

fn remarks(remarks: &[String]) -> String {
    if remarks.is_empty() {
        return String::new();
    }
    format!(" ({})", remarks.join(", "))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn edits_are_spelled_out_and_additions_only_named() {
        let diff = json!({"Type": "Edited", "ID": "web", "TaskGroups": [{
            "Type": "Edited", "Name": "g", "Updates": {"create": 1, "ignore": 2},
            "Fields": [{"Type": "Edited", "Name": "Count", "Old": "2", "New": "3", "Annotations": ["forces create"]}],
            "Objects": [{"Type": "Edited", "Name": "Update", "Fields": [
                {"Type": "None", "Name": "MaxParallel", "Old": "1", "New": "1"},
                {"Type": "Edited", "Name": "Canary", "Old": "0", "New": "1"}]}],
            "Tasks": [{"Type": "Added", "Name": "t", "Fields": [{"Type": "Added", "Name": "Driver", "New": "exec"}]}],
        }]});
        let lines = lines(&serde_json::from_value(diff).unwrap(), false);
        let text: Vec<_> = lines.into_iter().map(|(_, text)| text).collect();
        let expected = r#"+/- Job: "web"
+/- Task Group: "g" (1 create, 2 ignore)
  +/- Count: "2" => "3" (forces create)
  +/- Update {
        MaxParallel: "1"
    +/- Canary:      "0" => "1"
      }
  + Task: "t""#;
        assert_eq!(text.join("\n"), expected);
    }
}
