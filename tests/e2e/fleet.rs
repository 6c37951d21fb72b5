//! Gantry on many machines.

mod access;
mod deploy;
mod format;
mod limits;
mod outbound;
mod stores;
mod workers;

use std::path::Path;

use gantry_proto::Target;
use gantry_testkit::chaos::{self, Plan};

use crate::fixture::*;

const PROGRAM: &str = env!("CARGO_BIN_EXE_gantry");
const ADMIN: &str = "a-made-up-admin-token";

/// A coordinator with no worker that listens with TLS.
struct Fleet {
    coordinator: Process,
    site: Site,
    redis: Redis,
    url: String,
    ca: String,
}

/// The `tls` section for a new certificate for loopback.
async fn certificates(site: &Site) -> Value {
    let file = |name| site.home().join("tls").join(name);
    site.gantry(&["certs", "--dir", file("").to_str().unwrap(), "127.0.0.1", "localhost"]).await.exits(0);
    json!({ "certificate": file("server.pem"), "key": file("server.key"), "ca": file("ca.pem") })
}

impl Fleet {
    async fn start(more: Value) -> Self {
        Self::on(Redis::start().await, more).await
    }

    async fn on(redis: Redis, more: Value) -> Self {
        let site = site().env("GANTRY_REDIS_URL", redis.url()).env("GANTRY_TOKEN", ADMIN);
        let tls = certificates(&site).await;
        let ca = text(&tls["ca"]).to_owned();
        let site =
            site.config(json!({ "coordinator": with(json!({ "listen": "127.0.0.1:0", "tls": tls }), more) }));
        let coordinator = site.start(&["coordinator"]).await;
        Self { url: coordinator.address().await, coordinator, site, redis, ca }
    }

    fn target(&self, token: &str) -> Target {
        let authority = std::fs::read_to_string(&self.ca).ok();
        Target { url: self.url.clone(), token: Some(token.into()), authority }
    }

    /// Another machine, with an operator's token.
    fn client(&self, token: &str) -> Site {
        site().env("GANTRY_URL", &self.url).env("GANTRY_CA", &self.ca).env("GANTRY_TOKEN", token)
    }

    /// What a command of the local administrator's prints.
    async fn admin(&self, args: &[&str]) -> String {
        self.site.gantry(args).await.exits(0).stdout.trim().to_owned()
    }

    async fn token(&self, name: &str, more: &[&str]) -> String {
        self.admin(&[&["tokens", "create", name], more].concat()).await
    }

    async fn workers(&self) -> Value {
        self.site.gantry(&["workers", "ls", "--format", "json"]).await.exits(0).json()
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_short_chaos_run_loses_nothing_and_publishes_nothing_twice_stale_or_ungated() {
    assert_eq!(chaos::run(Path::new(PROGRAM), Plan { seed: 1, items: 60, rounds: 0 }).await, [""; 0]);
}

#[tokio::test]
async fn another_coordinator_takes_over_with_no_turn_repeated() {
    chaos::takeover(Path::new(PROGRAM)).await;
}
