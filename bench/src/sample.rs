//! Generated repositories: source-like files of 0.5 to 8 kB, twenty to a folder.

use std::fmt::Write;

use gantry_proto::v1::{SubmitRequest, submit_request};
use gantry_testkit::Repo;
use serde_json::{Value, json};

pub const IMAGE: &str = "gantry/agent";
pub const TURN: &str = "date +%s%N > made";
pub const CHECK: &str = "test -s made";

pub fn lane(turn: &str) -> Value {
    json!({ "run": { "image": IMAGE, "command": { "argv": ["sh", "-c", turn] } }, "checks": { "made": CHECK } })
}

pub fn lanes_file(lane: &Value) -> (String, String) {
    (Repo::LANES.into(), json!({ "version": 1, "lanes": { "fix": lane } }).to_string())
}

pub fn path(file: usize) -> String {
    format!("src/area{}/part{}/file{file}.rs", file / 400, file / 20)
}

/// A bare repository whose lane `fix` is `lane`.
pub fn repository(files: usize, commits: usize, lane: &Value) -> Repo {
    let repo = Repo::new(&[]).bare_clone();
    let mut random = fastrand::Rng::with_seed(files as u64);
    let source = |file| {
        let lines = (0..random.usize(10..160)).map(|_| {
            format!("    let value_{} = compute(input, {}, options)?;\n", random.u16(..999), random.u16(..))
        });
        (path(file), lines.collect())
    };
    commit(&repo, [(0..files).map(source).chain([lanes_file(lane)]).collect()]);
    commit(
        &repo,
        (1..commits).map(|number| vec![(path(number % files), format!("// Revision {number}.\n"))]),
    );
    repo
}

/// Adds commits, each a list of paths and contents, to `main`. Nothing is stored as a delta, as is nearly so
/// for the newest files of a packed repository.
pub fn commit(repo: &Repo, commits: impl IntoIterator<Item = Vec<(String, String)>>) {
    let mut stream = "reset refs/heads/main\nfrom refs/heads/main^0\n".to_owned();
    for files in commits {
        stream += "commit refs/heads/main\ncommitter Sample <sample@example.invalid> 1700000000 +0000\ndata 7\nChange\n";
        for (path, content) in files {
            write!(stream, "M 644 inline {path}\ndata {}\n{content}\n", content.len()).unwrap();
        }
    }
    repo.write("stream", stream);
    repo.shell("git fast-import --quiet --depth=0 < stream; rm stream");
}

pub fn request(repo: &Repo) -> SubmitRequest {
    let text = submit_request::Text {
        title: "Make it".into(),
        body: "As described in the design.\n".repeat(20),
        labels: Vec::new(),
    };
    SubmitRequest {
        repository: repo.name().into(),
        ticket: Some(submit_request::Ticket::Text(text)),
        ..Default::default()
    }
}
