//! Job files in, jobs or errors out. Expected values are what Nomad gives for the same text.

use muster_model::job::{Job, Limits};
use serde_json::{Value as Json, json};

use crate::{Options, Source, parse_job};

fn parse_with(text: &str, options: &Options) -> Result<Job, String> {
    parse_job(&Source::new("job.hcl", text), options).map_err(|error| error.to_plain_text())
}

fn parse(text: &str) -> Result<Job, String> {
    parse_with(text, &Options::default())
}

fn in_task(body: &str) -> String {
    format!("job \"j\" {{\n group \"g\" {{\n task \"t\" {{\n{body}\n }}\n }}\n}}\n")
}

fn evaluate_with(expression: &str, options: &Options) -> Result<Json, String> {
    let job = parse_with(
        &in_task(&format!("config {{\n x = {expression}\n}}")),
        options,
    )?;
    Ok(job.groups[0].tasks[0].config["x"].clone())
}

fn evaluate(expression: &str) -> Result<Json, String> {
    evaluate_with(expression, &Options::default())
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, String>, expected: &str) {
    let error = result.unwrap_err();
    assert!(error.contains(expected), "{expected:?} is not in {error}");
}

/// Each line of the file is `EXPRESSION  =>  JSON` or `EXPRESSION  !!  part of the error`.
#[test]
fn expressions_give_what_nomad_gives() {
    let cases = include_str!("expressions.txt").lines();
    for case in cases.filter(|line| !line.is_empty() && !line.starts_with('#')) {
        if let Some((expression, expected)) = case.split_once("  !!  ") {
            assert_refused(evaluate(expression), expected);
        } else {
            let (expression, expected) = case.split_once("  =>  ").unwrap();
            assert_eq!(
                evaluate(expression),
                Ok(expected.parse().unwrap()),
                "{expression}"
            );
        }
    }
}

#[test]
fn heredocs_lose_only_their_shared_indentation() {
    for (heredoc, expected) in [
        ("<<E\n  a \\n $${b}\n  E", "  a \\n ${b}\n"),
        ("<<-E\n    a\n  \n      ${1}\n    E", "a\n  \n  1\n"),
        ("<<-E\nabc ${1}\n  d\n  E", "abc 1\n  d\n"),
        ("<<-E\r\n  a\r\n    b\r\n  E\r", "a\n  b\n"),
        (
            "<<E\n%{ for n in [1, 2] ~}\nv=${n}\n%{ endfor ~}\nE",
            "v=1\nv=2\n",
        ),
        ("<<E\nE", ""),
    ] {
        assert_eq!(evaluate(heredoc), Ok(json!(expected)), "{heredoc}");
    }
}

#[test]
fn shorthands_and_dynamic_blocks_reach_the_job() {
    let job = parse(
        r#"
        locals {
          ports = { for name in local.names : name => 8000 + strlen(name) }
          names = ["db", "http"]
        }
        job "shop" {
          meta = { "a.b" = 1 }
          constraint { distinct_hosts = true }
          task "alone" {
            config {
              labels = { a = "b" }
              mount "data" { size = 1 }
            }
            identity { env = true }
          }
          group "web" {
            vault { role = "r" }
            network {
              port "any" {}
              dynamic "port" {
                for_each = local.ports
                labels   = [port.key]
                content { static = port.value }
              }
            }
            task "t" { kill_timeout = "1m30s" }
          }
        }"#,
    );
    let job = serde_json::to_value(job.unwrap()).unwrap();
    for (pointer, expected) in [
        ("/Name", json!("shop")),
        ("/Meta", json!({"a.b": "1"})),
        (
            "/Constraints/0",
            json!({"LTarget": "", "Operand": "distinct_hosts", "RTarget": "true"}),
        ),
        ("/TaskGroups/0/Name", json!("alone")),
        (
            "/TaskGroups/0/Tasks/0/Config",
            json!({"labels": [{"a": "b"}], "mount": [{"data": [{"size": 1}]}]}),
        ),
        ("/TaskGroups/0/Tasks/0/Identity/Env", json!(true)),
        (
            "/TaskGroups/1/Networks/0/DynamicPorts/0/Label",
            json!("any"),
        ),
        (
            "/TaskGroups/1/Networks/0/ReservedPorts/1/Value",
            json!(8004),
        ),
        ("/TaskGroups/1/Tasks/0/Vault/Role", json!("r")),
        (
            "/TaskGroups/1/Tasks/0/KillTimeout",
            json!(90_000_000_000u64),
        ),
    ] {
        assert_eq!(job.pointer(pointer), Some(&expected), "{pointer}");
    }
}

const WITH_VARIABLES: &str = r#"
variable "zones" { type = list(string) }
variable "priority" {
  default = 10
  validation {
    condition     = var.priority < 90
    error_message = "That is too urgent."
  }
}
job "j" {
  datacenters = var.zones
  priority    = var.priority
}"#;

fn pairs(pairs: &[(&str, &str)]) -> Vec<(String, String)> {
    pairs
        .iter()
        .map(|(name, value)| ((*name).to_owned(), (*value).to_owned()))
        .collect()
}

#[test]
fn flags_override_files_which_override_the_environment() {
    let read = |options: &Options| {
        let job = parse_with(WITH_VARIABLES, options).unwrap();
        (job.datacenters.join(","), job.priority())
    };
    let mut options = Options {
        environment: pairs(&[("NOMAD_VAR_zones", r#"["a", 1]"#), ("NOMAD_VAR_other", "x")]),
        strict: true,
        ..Options::default()
    };
    assert_eq!(read(&options), ("a,1".to_owned(), 10));
    options.variable_files = vec![
        Source::new("a.hcl", "zones = [\"b\"]\npriority = 20"),
        Source::new("b.json", r#"{"priority": "30"}"#),
    ];
    assert_eq!(read(&options), ("b".to_owned(), 30));
    options.variables = pairs(&[("priority", "40")]);
    assert_eq!(read(&options), ("b".to_owned(), 40));
}

#[test]
fn bad_variables_are_named() {
    for (variables, expected) in [
        (&[][..], "variable \"zones\" has no value"),
        (&[("zone", "[]")], "did you mean \"zones\"?"),
        (&[("zones", "[a")], "-var zones:1:3: expected `,` or `]`"),
        (
            &[("zones", "[]"), ("priority", "high")],
            "expected a number",
        ),
        (
            &[("zones", "[]"), ("priority", "95")],
            "That is too urgent.",
        ),
    ] {
        let options = Options {
            variables: pairs(variables),
            strict: true,
            ..Options::default()
        };
        assert_refused(parse_with(WITH_VARIABLES, &options), expected);
    }
}

#[test]
fn an_error_shows_its_line_a_caret_and_a_suggestion() {
    let source = Source::new("job.hcl", "job \"é\" {\r\n\tprority = 1\r\n}\r\n");
    let error = parse_job(&source, &Options::default()).unwrap_err();
    assert_eq!(
        error.to_plain_text(),
        "job.hcl:2:2: a job block has nothing named \"prority\"\n  |  prority = 1\n  |  ^^^^^^^\nhelp: did you mean \"priority\"?"
    );
    let mut drawn = String::new();
    let handler = miette::GraphicalReportHandler::new_themed(miette::GraphicalTheme::none());
    handler.render_report(&mut drawn, &error).unwrap();
    assert!(
        drawn.contains("[job.hcl:2:2]") && drawn.contains("2 |  prority = 1"),
        "{drawn}"
    );
}

#[test]
fn mistakes_in_the_structure_are_explained() {
    for (text, expected) in [
        (String::new(), "no job block"),
        (
            "job \"a\" {}\njob \"b\" {}".into(),
            "2:1: a file can hold only one job",
        ),
        (
            "job \"a\" {\n group \"g\" {\n}".into(),
            "1:1: this job block is never closed",
        ),
        (
            "locals {\n a = local.b\n b = local.a\n}".into(),
            "depends on itself",
        ),
        (in_task("cpu = 1"), "it belongs in a resources block"),
        (in_task("resources = { cpu = 1 }"), "resources is a block"),
        (in_task("env {}\nenv {}"), "only one env block"),
        (in_task("user = \"a\"\nuser = \"b\""), "set twice"),
        (in_task("kill_timeout = \"5\""), "\"5\" is not a duration"),
        (in_task("action {}"), "needs a label"),
        (in_task("user = <<E\na"), "this heredoc is never closed"),
        (
            r#"{"Job": {"TaskGroups": [{"Cont": 1}]}}"#.into(),
            "1:26: at TaskGroups[0]: unknown field \"Cont\"",
        ),
    ] {
        assert_refused(parse(&text), expected);
    }
}

#[test]
fn json_is_read_with_or_without_its_wrapper() {
    let job = parse(&in_task("driver = \"exec\"")).unwrap();
    for json in [json!(job), json!({ "Job": job })] {
        assert_eq!(parse(&format!("\u{feff} {json:#}")).as_ref(), Ok(&job));
    }
}

#[test]
fn files_are_read_in_the_encodings_that_people_save() {
    let read = |bytes: &[u8]| {
        let source =
            Source::from_reader("job.hcl", bytes).map_err(|error| error.to_plain_text())?;
        parse(source.text())
    };
    let text = "\u{feff}job \"é\" {}";
    let utf16: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(read(&utf16).unwrap().id(), "é");
    assert_eq!(read(text.as_bytes()).unwrap().id(), "é");
    assert_refused(read(b"job \"caf\xe9\" {}"), "1:9: this is not UTF-8");
    assert!(Source::from_reader("endless", std::io::repeat(b' ')).is_err());
}

#[test]
fn file_functions_work_only_when_allowed() {
    let directory = tempfile::tempdir().unwrap();
    std::fs::create_dir(directory.path().join("conf")).unwrap();
    std::fs::write(directory.path().join("conf/a.txt"), "${a}").unwrap();
    let options = Options {
        files: Some(directory.path().into()),
        ..Options::default()
    };
    for (expression, expected) in [
        (r#"file("conf/a.txt")"#, json!("${a}")),
        (r#"filebase64("conf/a.txt")"#, json!("JHthfQ==")),
        (r#"fileexists("b.txt")"#, json!(false)),
        (r#"fileset(".", "**/*.txt")"#, json!(["conf/a.txt"])),
        (r#"abspath("conf/..")"#, json!(directory.path())),
    ] {
        assert_eq!(evaluate_with(expression, &options), Ok(expected));
        assert_refused(evaluate(expression), "switched off");
    }
    assert_refused(evaluate(r#"pathexpand("~")"#), "switched off");
    assert_refused(
        evaluate_with(r#"file("conf")"#, &options),
        "not a regular file",
    );
}

#[test]
fn deep_nesting_is_refused_rather_than_overflowing_the_stack() {
    for opening in [
        "[",
        "(",
        "{a=",
        "-",
        "!",
        "\"${",
        "f(",
        "a[",
        "1?1:",
        "1||1&&1==1<1+1*(",
        "<<E\n${",
    ] {
        assert_refused(evaluate(&opening.repeat(10_000)), "nested more than 50");
    }
    assert_refused(
        evaluate(&format!("a{}", "[*]".repeat(10_000))),
        "nested more than 50",
    );
    assert_refused(
        evaluate(&format!("\"{}\"", "%{if true}".repeat(10_000))),
        "nested more than 50",
    );
    assert_refused(parse(&"a {\n".repeat(10_000)), "nested more than 50");
    assert_eq!(
        evaluate(&format!("0{}", "+1".repeat(10_000))),
        Ok(json!(10_000))
    );

    let chain = |link: &str| {
        let links = (0..1000).map(|n| {
            format!(
                "a{n} = {}\n",
                link.replace('@', &format!("local.a{}", n + 1))
            )
        });
        format!("locals {{\n{}a1000 = 1\n}}", links.collect::<String>())
    };
    for link in [
        "@",
        "upper(@)",
        "[for x in [1] : \"%{for y in [1]}${@}%{endfor}\"]",
    ] {
        assert_refused(parse(&chain(link)), "nest more than 150");
    }
}

#[test]
fn runaway_expansion_is_refused() {
    let doubling = |link: &str| {
        let links = (1..60).map(|n| {
            format!(
                "a{n} = {}\n",
                link.replace('@', &format!("local.a{}", n - 1))
            )
        });
        format!("locals {{\na0 = \"x\"\n{}}}", links.collect::<String>())
    };
    for link in ["[@, @]", "\"${@}${@}\"", "replace(@, \"\", @)"] {
        assert_refused(parse(&doubling(link)), "larger than the limit");
    }
    let retries = doubling("try(@, @)")
        .replace("\"x\"", "local.missing")
        .replace("a0 =", "z = local.a59\na0 =");
    assert_refused(parse(&retries), "expands beyond the limit");
    let each = |block: &str, body: &str| {
        format!(
            "dynamic \"{block}\" {{\nfor_each = range(1000)\nlabels = [\"x\"]\ncontent {{\n{body}\n}}\n}}"
        )
    };
    let nested = each("group", &each("task", ""));
    assert_refused(
        parse(&format!("job \"j\" {{\n{nested}\n}}")),
        "expands beyond the limit",
    );
}

#[test]
fn no_truncation_of_a_file_panics() {
    let text = format!(
        "{WITH_VARIABLES}\nlocals {{\n é = <<-É\n  ${{[for k, v in {{a = 1.5e1}} : \"\\u00e9%{{if v > 1}}${{k}}%{{endif}}\"][0]}}\n É\n}}"
    );
    for (end, _) in text.char_indices() {
        assert!(parse(&text[..end]).is_err());
    }
}

#[test]
fn the_examples_are_valid_and_draw_no_warning() {
    let directory = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples");
    let mut paths = vec![std::path::PathBuf::from(directory)];
    while let Some(path) = paths.pop() {
        if let Ok(entries) = std::fs::read_dir(&path) {
            paths.extend(entries.map(|entry| entry.unwrap().path()));
            continue;
        }
        let source = Source::read(&path).unwrap();
        if path.extension().is_some_and(|it| it == "yaml") {
            let (_, warnings) = crate::parse_queues(&source).unwrap();
            assert_eq!(warnings, Vec::<String>::new());
            continue;
        }
        let mut job = parse_job(&source, &Options::default()).unwrap();
        job.canonicalize();
        assert_eq!(
            job.validate(&Limits::default()),
            Default::default(),
            "{source:?}"
        );
    }
}
