//! Runs the tests as the standard harness does, but reports one that lacks a program as ignored.
//!
//! Output is not captured. An async test is written `#[test] #[tokio::main] async fn`: `#[tokio::test]`
//! would leave it out of the run, so the `tidy` test refuses that.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::process::ExitCode;
use std::sync::{Arc, Mutex};
use std::{env, panic, thread};

use clap::Parser;
use libtest_mimic::{Arguments, Completion, Trial};

/// What `#[test]` registers.
pub(crate) struct Test {
    /// With the crate's name.
    pub(crate) path: &'static str,
    pub(crate) run: fn(),
}

inventory::collect!(Test);

/// What one test has found missing on this machine.
type Missing = Arc<Mutex<BTreeSet<String>>>;

thread_local! {
    static MISSING: OnceCell<Missing> = const { OnceCell::new() };
}

fn missing_in_this_test() -> Missing {
    let missing = MISSING.with(|missing| missing.get().cloned());
    missing.expect("this thread belongs to no test: start it with `in_this_test`")
}

/// Says whether a test can go on. If not, the test counts as ignored; where everything is meant to
/// be installed, it fails instead.
pub(crate) fn has(what: &str, present: bool) -> bool {
    let missing = missing_in_this_test();
    if !present {
        let required = env::var_os("MUSTER_TEST_REQUIRE_ALL").is_some();
        assert!(!required, "this test needs {what}");
        missing.lock().unwrap().insert(what.to_owned());
    }
    present
}

/// Wraps the work of a new thread, so that it can call [`has`] for the test that starts it.
pub(crate) fn in_this_test<T>(work: impl FnOnce() -> T) -> impl FnOnce() -> T {
    reporting_to(missing_in_this_test(), work)
}

fn reporting_to<T>(missing: Missing, work: impl FnOnce() -> T) -> impl FnOnce() -> T {
    move || {
        MISSING
            .with(|own| own.set(missing))
            .expect("the thread is new");
        work()
    }
}

/// Each test gets a new thread, because many move theirs to another network or mount namespace.
fn complete(name: &str, test: fn()) -> Completion {
    let missing = Missing::default();
    let thread = thread::Builder::new().name(name.into());
    let running = thread.spawn(reporting_to(missing.clone(), test)).unwrap();
    running
        .join()
        .unwrap_or_else(|failure| panic::resume_unwind(failure));
    let missing = Vec::from_iter(missing.lock().unwrap().clone());
    match missing.is_empty() {
        true => Completion::Completed,
        false => Completion::ignored_with(format!("needs {}", missing.join("; "))),
    }
}

fn trial(test: &'static Test) -> Trial {
    let (_, name) = test.path.split_once("::").unwrap();
    Trial::ignorable_test(name, || Ok(complete(name, test.run)))
}

#[derive(Parser)]
struct CommandLine {
    #[command(flatten)]
    arguments: Arguments,
    /// More filters: a test runs if it matches any
    more_filters: Vec<String>,
}

impl CommandLine {
    /// `libtest-mimic` takes one filter, so the tests that match none of several are skipped by name.
    fn selecting(mut self, trials: &[Trial]) -> Arguments {
        let Some(first) = self.arguments.filter.take() else {
            return self.arguments;
        };
        let with_filter = |filter| Arguments {
            filter: Some(filter),
            ..self.arguments.clone()
        };
        let filters = self.more_filters.into_iter().chain([first]);
        let filters: Vec<_> = filters.map(with_filter).collect();
        let is_unwanted =
            |trial: &&Trial| filters.iter().all(|filter| filter.is_filtered_out(trial));
        let unwanted = trials.iter().filter(is_unwanted);
        Arguments {
            skip: unwanted.map(|trial| trial.name().to_owned()).collect(),
            exact: true,
            ..self.arguments
        }
    }
}

pub(crate) fn run() -> ExitCode {
    let mut trials: Vec<_> = inventory::iter::<Test>().map(trial).collect();
    trials.sort_by(|a, b| a.name().cmp(b.name()));
    let mut arguments = CommandLine::parse().selecting(&trials);
    if let (None, Ok(threads)) = (arguments.test_threads, env::var("RUST_TEST_THREADS")) {
        let threads: std::num::NonZeroUsize =
            threads.parse().expect("RUST_TEST_THREADS is above 0");
        arguments.test_threads = Some(threads.get());
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}

#[test]
fn what_a_test_lacks_is_found_on_its_other_threads_too() {
    let lacking = || {
        let other = in_this_test(|| has("a unicorn", false));
        thread::spawn(other)
            .join()
            .unwrap_or_else(|failure| panic::resume_unwind(failure));
    };
    let outcome = panic::catch_unwind(|| complete("expected to lack a unicorn", lacking));
    match (outcome, env::var_os("MUSTER_TEST_REQUIRE_ALL")) {
        (Ok(Completion::Ignored { reason }), None) => {
            assert_eq!(reason.unwrap(), "needs a unicorn")
        }
        (Err(_), Some(_)) => {}
        _ => panic!("it was neither ignored nor failed as it should be"),
    }
}

#[test]
fn a_test_runs_if_it_matches_any_filter_and_is_not_skipped() {
    let trials = ["a::one", "a::two", "b::one", "c::one"].map(|name| Trial::test(name, || Ok(())));
    let arguments =
        CommandLine::parse_from(["e2e", "a::", "b::", "--skip", "two"]).selecting(&trials);
    let runs = trials.map(|trial| !arguments.is_filtered_out(&trial));
    assert_eq!(runs, [true, false, true, false]);
}
