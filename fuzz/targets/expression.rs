//! One HCL expression, so that mutations land in the evaluator and its functions.
#![no_main]

use muster_jobspec::{Options, Source, parse_job};

libfuzzer_sys::fuzz_target!(|expression: &str| {
    let text = format!("job \"j\" {{\n meta {{\n value = jsonencode({expression}\n)\n }}\n}}");
    if let Err(error) = parse_job(&Source::new("job", text), &Options::default()) {
        error.to_plain_text();
    }
});
