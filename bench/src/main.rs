//! Measures Gantry beside its baselines, and prints a Markdown table. Arguments choose sections by name.

// A fixture that cannot be set up should stop the run at once.
#![allow(clippy::unwrap_used)]

mod features;
mod fleet;
mod forge;
mod gateway;
mod interfaces;
mod measure;
mod sample;
mod scale;
mod tickets;
mod variety;

use futures::FutureExt;
use futures::future::LocalBoxFuture;

type Section = fn() -> LocalBoxFuture<'static, ()>;

const SECTIONS: [(&str, Section); 13] = [
    ("ticket", || tickets::one_at_a_time().boxed_local()),
    ("sustained", || tickets::sustained().boxed_local()),
    ("start", || tickets::time_to_process().boxed_local()),
    ("idle", || fleet::idle().boxed_local()),
    ("fleet", || fleet::throughput().boxed_local()),
    ("gate", || scale::gate().boxed_local()),
    ("scale", || scale::growth().boxed_local()),
    ("gateway", || gateway::overhead().boxed_local()),
    ("forge", || forge::calls_and_latency().boxed_local()),
    ("real", || variety::real_repositories().boxed_local()),
    ("rotation", || variety::rotation().boxed_local()),
    ("features", || features::tickets().boxed_local()),
    ("interfaces", || interfaces::reads().boxed_local()),
];

#[tokio::main]
async fn main() {
    let chosen: Vec<String> = std::env::args().skip(1).collect();
    let names = SECTIONS.map(|(name, _)| name);
    assert!(chosen.iter().all(|name| names.contains(&name.as_str())), "the sections are {names:?}");
    if let Some((_, section)) = SECTIONS.iter().find(|(name, _)| chosen == [*name]) {
        return section().await;
    }
    println!("| Work | Gantry | Baseline | Target | |\n|---|---|---|---|---|");
    // A process for each, so that no section's memory counts against the next.
    for name in
        names.into_iter().filter(|name| chosen.is_empty() || chosen.iter().any(|chosen| chosen == name))
    {
        assert!(
            std::process::Command::new(std::env::current_exe().unwrap())
                .arg(name)
                .status()
                .unwrap()
                .success()
        );
    }
}
