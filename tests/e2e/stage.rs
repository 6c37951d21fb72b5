//! A coordinator whose worker the test plays, so that it can change the world in the middle of a turn.

use gantry_testkit::SimulatedWorker;

use crate::fixture::*;

pub struct Stage {
    pub worker: SimulatedWorker,
    pub coordinator: Process,
    pub site: Site,
    pub redis: Redis,
}

impl Stage {
    pub async fn new(settings: Value) -> Self {
        let (site, coordinator, redis) = crate::api::coordinator(settings).await;
        let worker = SimulatedWorker::join(&site.target(), SimulatedWorker::hello("played")).await.unwrap();
        Self { worker, coordinator, site, redis }
    }

    pub async fn on(forge: &TestForge) -> Self {
        Self::new(enrolled(forge, json!({}))["coordinator"].take()).await
    }

    pub async fn submit(&self, repo: &Repo) -> Value {
        self.site.run(repo, &["--detach"]).await.exits(0).json()
    }

    pub async fn submit_ticket(&self, forge: &TestForge, number: u64) -> Value {
        let ticket = format!("{}#{number}", forge.name());
        self.site.gantry(&["run", &ticket, "--detach", "--format", "json"]).await.exits(0).json()
    }

    pub async fn submit_issue(&self, forge: &TestForge) -> Value {
        self.submit_ticket(forge, forge.open_issue(Person::Writer, "Do the work", "As described.").await)
            .await
    }

    /// The item, once it is as `wanted`.
    pub async fn once(&self, item: &Value, what: &str, wanted: impl Fn(&Value) -> bool) -> Value {
        self.site.item_where(what, |it| it["id"] == item["id"] && wanted(it)).await
    }

    /// The item, once it is proposed or has stopped.
    pub async fn settled(&self, item: &Value, exit: i32) -> Value {
        self.site.items("wait", item, &[]).await.exits(exit).json()
    }
}
