//! Tests of the workspace's own structure: which modules and crates may know each other.

mod modules;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::Deserialize;

use self::modules::Crate;

/// None of these depends on another: the `muster` crate wires them together.
const PEERS: [&str; 4] = [
    "muster-server",
    "muster-kubernetes",
    "muster-hpc",
    "muster-node",
];

/// What each crate or module uses directly.
type Graph = BTreeMap<String, BTreeSet<String>>;

#[derive(Deserialize)]
struct Workspace {
    packages: Vec<Package>,
}

#[derive(Deserialize)]
struct Package {
    name: String,
    targets: Vec<Target>,
    dependencies: Vec<Dependency>,
}

#[derive(Deserialize)]
struct Target {
    kind: Vec<String>,
    src_path: PathBuf,
}

#[derive(Deserialize)]
struct Dependency {
    name: String,
    kind: Option<String>,
}

fn packages() -> Vec<Package> {
    let output = Command::new(env!("CARGO"))
        .args(["metadata", "--format-version=1", "--no-deps", "--offline"])
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let workspace: Workspace = serde_json::from_slice(&output.stdout).unwrap();
    workspace.packages
}

/// All that `start` uses, directly or not. It holds `start` only if that is in a cycle.
fn reachable<'a>(graph: &'a Graph, start: &'a str) -> BTreeSet<&'a str> {
    let (mut seen, mut pending) = (BTreeSet::new(), vec![start]);
    while let Some(next) = pending.pop() {
        let used = graph.get(next).into_iter().flatten().map(String::as_str);
        pending.extend(used.filter(|used| seen.insert(*used)));
    }
    seen
}

/// Each use of one top-level module by another that is part of a cycle.
fn uses_in_cycles(root: &Path) -> Vec<String> {
    let uses = Crate::read(root).uses_between_modules();
    let mut graph = Graph::new();
    for (user, used) in uses.keys().cloned() {
        graph.entry(user).or_default().insert(used);
    }
    uses.iter()
        .filter(|((user, used), _)| reachable(&graph, used).contains(user.as_str()))
        .map(|((user, used), place)| format!("{user} -> {used} (in {place})"))
        .collect()
}

fn forbidden_dependencies(crates: &Graph) -> Vec<String> {
    let between_peers = PEERS
        .into_iter()
        .flat_map(|user| PEERS.map(|used| (user, used)));
    between_peers
        .chain([("muster-engine", "muster-state")])
        .filter(|(user, used)| reachable(crates, user).contains(used))
        .map(|(user, used)| format!("{user} -> {used}"))
        .collect()
}

fn rust_files_below(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    paths
        .flat_map(|path| {
            if path.is_dir() {
                rust_files_below(&path)
            } else {
                vec![path]
            }
        })
        .filter(|path| path.extension().is_some_and(|extension| extension == "rs"))
        .collect()
}

/// The ways in which an end-to-end test could be written and never run, without a word from the compiler.
fn unregistered_tests(root: &Path) -> Vec<String> {
    let tests = Crate::read(root);
    let strays = rust_files_below(root.parent().unwrap())
        .into_iter()
        .filter(|file| !tests.files.contains(file))
        .map(|file| format!("no `mod` names {}", file.file_name().unwrap().display()));
    let foreign = (tests.attributes.iter())
        .filter(|attribute| attribute.ends_with("::test"))
        .map(|attribute| format!("#[{attribute}] registers nothing"));
    strays.chain(foreign).collect()
}

#[test]
fn no_crate_has_a_cycle_of_modules() {
    let mut cycles = BTreeMap::new();
    for package in packages() {
        let is_product = |target: &&Target| target.kind == ["lib"] || target.kind == ["bin"];
        let roots = package.targets.iter().filter(is_product);
        let uses = roots.flat_map(|target| uses_in_cycles(&target.src_path));
        cycles.insert(package.name.clone(), Vec::from_iter(uses));
    }
    assert!(cycles.contains_key("muster-model"));
    cycles.retain(|_, uses| !uses.is_empty());
    assert!(cycles.is_empty(), "{cycles:#?}");
}

#[test]
fn crates_depend_only_on_the_layers_below_them() {
    let outside_tests = |package: Package| {
        let used = package.dependencies.into_iter();
        let used = used.filter(|used| used.kind.as_deref() != Some("dev"));
        (package.name, used.map(|used| used.name).collect())
    };
    let crates: Graph = packages().into_iter().map(outside_tests).collect();
    assert!(PEERS.iter().all(|peer| crates.contains_key(*peer)));
    assert_eq!(forbidden_dependencies(&crates), [""; 0]);
}

/// The engine depends on `model`, so the compiler alone would let it ask what kind of work or node it has.
#[test]
fn the_engine_names_no_job_pod_or_batch_system() {
    let engine = Path::new(env!("CARGO_MANIFEST_DIR")).join("../engine/src");
    let files = rust_files_below(&engine);
    assert!(!files.is_empty());
    for file in files {
        let text = fs::read_to_string(&file).unwrap();
        let mut words = text.split(|next: char| !next.is_alphanumeric() && next != '_');
        let is_foreign = |word: &&str| ["Job", "Allocation", "BatchPartition"].contains(word);
        let mut paths = ["external::", "dispatch::", "fingerprint.partition"].into_iter();
        let found = (words.find(is_foreign)).or_else(|| paths.find(|path| text.contains(path)));
        assert_eq!(found, None, "{}", file.display());
    }
}

#[test]
fn every_end_to_end_test_is_registered() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/e2e/main.rs");
    assert_eq!(unregistered_tests(&root), [""; 0]);
}

/// Runs a check on a made-up crate, whose root is `lib.rs`.
fn check(check: fn(&Path) -> Vec<String>, files: &[(&str, &str)]) -> Vec<String> {
    let directory = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = directory.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    check(&directory.path().join("lib.rs"))
}

#[test]
fn a_cycle_is_found_however_it_is_written() {
    let cycle = ["a -> b (in a)", "b -> c (in b)", "c -> a (in c::inner)"];
    for (inner, is_cycle) in [
        ("use crate::a::A;", true),
        ("use crate::{Root, a::{self}};", true),
        ("use crate::Renamed;", true),
        ("fn f() { super::super::a::f() }", true),
        ("fn f() { assert!(crate::a::f()) }", true),
        ("#[arg(value_parser = crate::a::f)] struct S;", true),
        ("use super::a; use crate::{Root, c::C};", false),
        ("/// [`crate::a`]\nconst S: &str = \"crate::a\";", false),
        ("#[cfg(test)] mod tests { use crate::a; }", false),
        ("#[cfg(test)] use crate::a;", false),
        ("impl S { #[cfg(test)] fn f() { crate::a::f() } }", false),
    ] {
        let files = [
            (
                "lib.rs",
                "mod a; mod b; mod c; mod d { use crate::a; } pub use a::A as Renamed;",
            ),
            ("a.rs", "use crate::b::B;"),
            ("b/mod.rs", "use super::c::C;"),
            ("c.rs", "mod inner;"),
            ("c/inner.rs", inner),
        ];
        let expected = if is_cycle { &cycle[..] } else { &[] };
        assert_eq!(check(uses_in_cycles, &files), expected, "{inner}");
    }
}

#[test]
fn a_forbidden_dependency_is_found_through_other_crates() {
    let crates = [
        ("muster-hpc", "muster-backend"),
        ("muster-backend", "muster-server"),
        ("muster-server", "muster-state"),
        ("muster-engine", "muster-state"),
    ];
    let crates = crates.map(|(user, used)| (user.to_owned(), [used.to_owned()].into()));
    assert_eq!(
        forbidden_dependencies(&crates.into()),
        [
            "muster-hpc -> muster-server",
            "muster-engine -> muster-state"
        ]
    );
}

#[test]
fn a_test_that_would_never_run_is_found() {
    let files = [
        ("lib.rs", "mod a;"),
        ("a.rs", "#[test] fn f() {} #[tokio::test] async fn g() {}"),
        ("b.rs", "#[test] fn h() {}"),
    ];
    assert_eq!(
        check(unregistered_tests, &files),
        ["no `mod` names b.rs", "#[tokio::test] registers nothing"]
    );
}
