use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=gantry");
    let mut sources =
        fs::read_dir("gantry/v1")?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    sources.sort();
    let files = protox::compile(sources, ["."])?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("descriptor.bin"), files.encode_to_vec())?;
    tonic_prost_build::configure().bytes(".").compile_fds(files)?;
    Ok(())
}
