//! A job file, through all that a server does to it before it is stored.
#![no_main]

use muster_jobspec::{Options, Source, parse_job};
use muster_model::job::{Job, Limits};

const LIMITS: Limits = Limits {
    max_count: 50_000,
    max_priority: 100,
};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let source = Source::from_reader("job", bytes);
    match source.and_then(|source| parse_job(&source, &Options::default())) {
        Err(error) => drop(error.to_plain_text()),
        Ok(mut job) => {
            job.canonicalize();
            if job.validate(&LIMITS).error_text().is_none() {
                let json = serde_json::to_string(&job).unwrap();
                serde_json::from_str::<Job>(&json).expect("a valid job can be read back");
            }
        }
    }
});
