//! A task's `template`.
#![no_main]

libfuzzer_sys::fuzz_target!(|source: &[u8]| {
    muster_node::fuzzing::render_template(source);
});
