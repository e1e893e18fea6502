//! Links the binary at a fixed address.
//!
//! Each task's supervisor is this whole program. At a random address the loader has to rewrite every
//! table of pointers in it, and those pages, over a megabyte, then belong to that one process.
//! The stack, the heap and shared libraries are still placed at random.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let setting = |name| env::var(name).unwrap_or_default();
    if setting("CARGO_CFG_TARGET_ENV") == "gnu"
        && !setting("CARGO_CFG_TARGET_FEATURE").contains("crt-static")
    {
        println!("cargo::rustc-link-arg-bins=-no-pie");
    }
}
