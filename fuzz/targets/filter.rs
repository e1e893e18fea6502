//! The expressions of `filter=`.
#![no_main]

use muster_api::filter::Filter;
use serde_json::json;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let row = json!({
        "ID": "é1", "Priority": 50, "Score": 0.5, "Stop": false, "Parent": null,
        "Meta": {"a": "b"}, "Tags": ["x", "y"], "Groups": [{"Name": "g", "Tasks": [{"Name": "t"}]}],
    });
    if let Err(error) = Filter::parse(text).and_then(|filter| filter.matches(&row)) {
        drop(error.to_string());
    }
});
