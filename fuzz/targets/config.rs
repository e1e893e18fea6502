//! The language of agents' configuration, and ACL policies, which are written in it.
#![no_main]

use muster_jobspec::{Source, parse_policy};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Err(error) = Source::from_reader("policy", bytes).and_then(|it| parse_policy(&it)) {
        error.to_plain_text();
    }
});
