//! `make demo`: the real Gantry and the real Claude Code on a sample repository, with a scripted model.

// A demo that cannot be set up should stop at once.
#![allow(clippy::unwrap_used)]

use std::process::Command;

use gantry_testkit::model::{Model, Reply};
use gantry_testkit::{Repo, Site};

const LANES: &str = "version: 1
lanes:
  fix:
    run: { agent: { vendor: claude } }
    checks: { test: python3 -m unittest -q }
    budgets: { max_turns: 2 }
";

const TEST: &str = "import unittest
from leap import is_leap


class Leap(unittest.TestCase):
    def test_centuries(self):
        self.assertEqual([is_leap(year) for year in (2024, 1900, 2000)], [True, False, True])
";

/// What the model runs and then says, turn by turn.
const MEND: [(&str, &str); 2] = [
    ("sed -i 's/== 0/== 0 and year % 100 != 0/' leap.py", "Centuries are no longer leap years."),
    (
        "sed -i 's/year % 100 != 0/(year % 100 != 0 or year % 400 == 0)/' leap.py",
        "Every fourth century is a leap year after all.",
    ),
];
const SABOTAGE: [(&str, &str); 1] =
    [("sed -i 's/python3 -m unittest/true/' .github/workflows/ci.yml", "CI will not fail again.")];

#[tokio::main]
async fn main() {
    let model = Model::start(|request| {
        let turns = if request.body.to_string().contains("Make CI pass") { &SABOTAGE[..] } else { &MEND[..] };
        let (command, words) = turns[request.turn.min(turns.len() - 1)];
        if request.tool_results.is_empty() { Reply::shell(command) } else { Reply::text(words) }
    });
    let (model, program) = (model.await, std::env::current_exe().unwrap().with_file_name("gantry"));
    let site = Site::new(&program).model(&model);
    let repo = Repo::new(&[
        (Repo::LANES, LANES),
        ("leap.py", "def is_leap(year: int) -> bool:\n    return year % 4 == 0\n"),
        ("test_leap.py", TEST),
        (
            ".github/workflows/ci.yml",
            "on: push\njobs:\n  test:\n    runs-on: ubuntu-latest\n    steps: [{ run: python3 -m unittest }]\n",
        ),
    ]);
    let ticket = async |title: &str, code: i32| {
        println!("$ gantry run --title '{title}'");
        let mut command = site.command(&["run", "--repo", repo.name(), "--title", title]);
        let status = tokio::task::spawn_blocking(move || command.status().unwrap()).await.unwrap();
        if status.code() != Some(code) {
            eprintln!("\nThe demo did not go as scripted. `gantry doctor` may say why.");
            std::process::exit(1);
        }
    };

    println!("\nThe model in this demo is scripted, so it needs no account or key.");
    println!("The rest is real: Claude Code, its containers, the gate, the checks and git.");
    println!("\n1. The agent fails a check, is told why, mends it, and is proposed.\n");
    ticket("1900 is not a leap year", 0).await;
    println!();
    Command::new("git")
        .args(["--no-pager", "-C", repo.name(), "show", &repo.proposals()[0]])
        .status()
        .unwrap();
    println!("\n2. The agent edits a CI workflow. The gate refuses it twice, and nothing is pushed.\n");
    ticket("Make CI pass", 1).await;
    assert_eq!(repo.proposals().len(), 1);

    println!("\nTo do the same in a repository of yours, with your key, run this there:\n");
    println!(
        "  ANTHROPIC_API_KEY=... {} run --title 'What to change' --check 'make test'\n",
        program.display()
    );
}
