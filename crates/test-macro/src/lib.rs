//! The `#[test]` of the end-to-end tests. They have a harness of their own, and without the standard
//! one the compiler drops each function that has the standard `#[test]`.

use proc_macro::TokenStream;

/// Registers a `fn name()` with the calling crate's `harness` module.
#[proc_macro_attribute]
pub fn test(_: TokenStream, function: TokenStream) -> TokenStream {
    let words = function.clone().into_iter().map(|token| token.to_string());
    let name = words.skip_while(|word| word != "fn").nth(1);
    let name = name.expect("#[test] goes on a function");
    let registration = format!(
        "::inventory::submit! {{
            crate::harness::Test {{ path: concat!(module_path!(), \"::{name}\"), run: {name} }}
        }}"
    );
    let registration = registration
        .parse()
        .expect("the registration is valid Rust");
    TokenStream::from_iter([function, registration])
}
