//! Compiles the shim as a static program, which the worker embeds.

use std::{env, error::Error, path::PathBuf, process::Command};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=shim");
    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc
        .args(["shim/main.rs", "--edition=2024", "--crate-name=gantry_shim"])
        .args(["--target", &env::var("TARGET")?])
        .args(["-Copt-level=s", "-Cpanic=abort", "-Cstrip=symbols", "-Ctarget-feature=+crt-static", "-o"])
        .arg(PathBuf::from(env::var("OUT_DIR")?).join("shim"));
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    if !rustc.status()?.success() {
        return Err("cannot build the shim; it needs a static C library (libc6-dev or glibc-static)".into());
    }
    Ok(())
}
