//! `gantry-chaos [SEED [ITEMS [ROUNDS]]]`, `gantry-chaos takeover` or `gantry-chaos soak [JOBS]`, on the `gantry` that
//! is beside it.

use std::process::ExitCode;

use gantry_testkit::chaos::{self, Plan};

#[tokio::main]
async fn main() -> anyhow::Result<ExitCode> {
    // Dropping the run removes its containers and its network.
    tokio::select! {
        ended = run() => ended,
        _ = tokio::signal::ctrl_c() => Ok(130.into()),
    }
}

async fn run() -> anyhow::Result<ExitCode> {
    let program = std::env::current_exe()?.with_file_name("gantry");
    let args: Vec<_> = std::env::args().skip(1).collect();
    let number = |at: usize, default| args.get(at).map_or(Ok(default), |text| text.parse::<usize>());
    let found = match args.first().map(String::as_str) {
        Some("soak") => chaos::soak(&program, number(1, 10_000)?).await,
        Some("takeover") => {
            let (new_work, taken_over) = chaos::takeover(&program).await;
            println!(
                "after the death: a new item in {new_work:.2?}, the interrupted push in {taken_over:.2?}"
            );
            return Ok(ExitCode::SUCCESS);
        }
        _ => {
            let seed = number(0, fastrand::usize(..1_000_000))? as u64;
            println!("seed {seed}");
            chaos::run(&program, Plan { seed, items: number(1, 1000)?, rounds: number(2, 3)? }).await
        }
    };
    found.iter().for_each(|finding| println!("{finding}"));
    println!("the checker found {} faults", found.len());
    Ok(u8::from(!found.is_empty()).into())
}
