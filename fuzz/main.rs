//! Hands libFuzzer's inputs to the target that `TARGET` names.
#![no_main]

use std::sync::LazyLock;

static TARGET: LazyLock<gantry_fuzz::Target> = LazyLock::new(|| {
    let name = std::env::var("TARGET").unwrap_or_default();
    gantry_fuzz::target(&name).expect("TARGET must name a folder in fuzz/seeds")
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));
