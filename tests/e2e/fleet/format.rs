//! What an earlier Gantry stored can still be read and worked on.
//!
//! `make fixture` records today's format in `tests/formats/FORMAT-full`, and never replaces a recording.
//! `GANTRY_RECORD_WITH` names another `gantry` program to record with. `1-full` was written by aa58f55.

mod migration;
mod record;
mod restore;
mod scene;
mod verify;

use std::path::PathBuf;

use self::restore::{copy_blobs, load_redis, restore, unbundle};
use self::verify::verify;
use super::access::attend;
use super::*;

/// Stands for the sample repository's path or name.
const REPOSITORY: &str = "@REPOSITORY@";

const FULL: &str = "-full";

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/formats")
}

/// The folder for a recording of the format that this Redis holds.
fn fixture_for(redis: &Redis) -> PathBuf {
    fixtures().join(redis.call(&["get", "gantry:format"]) + FULL)
}

#[tokio::test]
async fn every_recorded_format_is_read_and_its_work_goes_on() {
    if std::env::var_os("GANTRY_RECORD_FORMAT").is_some() {
        record::record(&std::env::var("GANTRY_RECORD_WITH").unwrap_or(PROGRAM.into())).await;
    }
    let folders = std::fs::read_dir(fixtures()).unwrap().map(|entry| entry.unwrap().path());
    let folders: Vec<_> = folders.filter(|folder| folder.to_str().unwrap().ends_with(FULL)).collect();
    assert!(!folders.is_empty());
    for folder in folders {
        verify(restore(&folder).await).await;
    }
}

/// One item on plain git in each of four states, an operator's token, and a worker that has joined.
#[tokio::test]
async fn the_first_recording_is_read_and_its_work_goes_on() {
    let (folder, copy) = (fixtures().join("1"), site());
    let read = |name| std::fs::read_to_string(folder.join(name)).unwrap();
    let repo = unbundle(&folder);
    let redis = load_redis(&read("redis.jsonl").replace(REPOSITORY, repo.name())).await;
    let fleet = Fleet::on(redis, json!({ "blobs": copy_blobs(&folder, &copy.home()) })).await;
    let is_recording = std::env::var_os("GANTRY_RECORD_FORMAT").is_some();
    assert!(is_recording || fixture_for(&fleet.redis).exists(), "run `make fixture`");

    let client = fleet.client(&read("made-up-token"));
    let items = client.list().await;
    let states: Vec<_> = items.iter().map(|item| text(&item["state"])).collect();
    assert_eq!(states, ["ready", "running", "escalated", "proposed"]);
    client.gantry(&["items", "diff", text(&items[2]["id"])]).await.exits(0).says("+by the turn");
    assert_eq!(client.log(&items[3], "turn_end").await.len(), 1);

    let mut worker = attend(&fleet.target("token-of-w"), "w").await.unwrap();
    for _ in 0..2 {
        let job = in_time("a grant", worker.next_job()).await;
        worker.report(&job, &[("made", "today")]).await.unwrap();
        worker.credit();
    }
    for item in &items[..2] {
        client.items("wait", item, &[]).await.exits(0);
    }
}
