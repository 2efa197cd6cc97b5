//! Lets another system link plyfs for macOS, without Apple's SDK.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=packaging/macos/frameworks");
    println!("cargo::rerun-if-env-changed=SDKROOT");
    let is_for_macos = env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system == "macos");
    if is_for_macos && !cfg!(target_os = "macos") && env::var_os("SDKROOT").is_none() {
        let top = env!("CARGO_MANIFEST_DIR");
        println!("cargo::rustc-link-search=framework={top}/packaging/macos/frameworks");
    }
}
