//! Queue files.
#![no_main]

use muster_jobspec::{Source, parse_queues};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Err(error) = Source::from_reader("queues.yaml", bytes).and_then(|it| parse_queues(&it)) {
        error.to_plain_text();
    }
});
