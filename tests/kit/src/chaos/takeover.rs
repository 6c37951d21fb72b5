//! One of two coordinators dies while it has a turn running and a push under way.

use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::json;

use super::{lane, repository};
use crate::{Redis, Site, eventually};

/// How long after the death a new item, and the item that was being pushed, were proposed.
pub async fn takeover(program: &Path) -> (Duration, Duration) {
    let redis = Redis::start().await;
    let sites = [(); 3].map(|()| Site::new(program).env("GANTRY_REDIS_URL", redis.url()));
    let config = json!({ "coordinator": { "blobs": sites[0].home().join("blobs") } });
    let [first, second, third] = sites.map(|site| site.config(&config));
    let (dying, _surviving) = (first.start(&["coordinator"]).await, second.start(&["coordinator"]).await);
    let _worker =
        third.start(&["worker", "--url", &[first.target().url, second.target().url].join(",")]).await;

    let [quick, slow] =
        ["touch made", "sleep 4; touch made"].map(|script| repository(lane(script, json!({}))));
    let pushed = quick.bare_clone();
    let hook = "#!/bin/sh\n[ -e began ] && exit\ntouch began\nwhile [ -e began -a ! -e died ]; do sleep 0.05; done; exit 1";
    pushed.write("hooks/pre-receive", hook);
    let publishing = first.run(&pushed, &["--detach"]).await.exits(0).json();
    eventually("the push", async || pushed.path().join("began").exists().then_some(())).await;
    let running = first.run(&slow, &["--detach"]).await.exits(0).json();
    eventually("the turn", async || first.log(&running, "turn_start").await.pop()).await;
    // A later job that has run shows that the worker has this one.
    first.run(&quick, &[]).await.exits(0);

    dying.kill();
    let died = Instant::now();
    pushed.write("died", "");
    second.run(&quick, &[]).await.exits(0);
    let new_work = died.elapsed();
    second.items("wait", &publishing, &[]).await.exits(0);
    let taken_over = died.elapsed();
    for (item, repo) in [(running, slow), (publishing, pushed)] {
        second.items("wait", &item, &[]).await.exits(0);
        assert_eq!((second.log(&item, "turn_start").await.len(), repo.proposals().len()), (1, 1));
    }
    (new_work, taken_over)
}
