//! One suite that both forges must pass: real Gitea, and the stand-in for GitHub.

mod connection;
mod pulls;
mod tickets;

use std::process::Command;

use gantry_testkit::forges::{Call, Kind as TestKind, TestForge};
use serde_json::Value;

use super::{Forge, Forges, NewPull};
use crate::ids::ObjectId;

/// Runs each of these `async fn(Fixture)` once on each forge.
macro_rules! on_both_forges {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use crate::forge::contract::{Fixture, TestKind, run};

            #[tokio::test]
            async fn gitea() {
                run(super::$test(Fixture::new(TestKind::Gitea).await)).await;
            }

            #[tokio::test]
            async fn github() {
                run(super::$test(Fixture::new(TestKind::GitHub).await)).await;
            }
        }
    )*};
}
use on_both_forges;

async fn run(test: impl Future<Output = ()>) {
    tokio::time::timeout(std::time::Duration::from_secs(90), test).await.expect("the test is stuck");
}

/// One repository, as the people see it and as Gantry does.
struct Fixture {
    people: TestForge,
    forge: Forge,
}

impl Fixture {
    async fn new(kind: TestKind) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let script = "git init -qb main && git -c user.name=T -c user.email=t@example.invalid commit -q --allow-empty -m Start";
        let mut shell = Command::new("sh");
        shell.args(["-c", script]).current_dir(&folder).env("GIT_CONFIG_GLOBAL", "/dev/null");
        assert!(shell.status().unwrap().success());
        let people = TestForge::create(kind, folder.path()).await;
        Self { forge: forges(people.config()).get(people.name()).unwrap(), people }
    }

    /// What an action returned, and the API calls that it made.
    async fn watch<T>(&self, action: impl Future<Output = T>) -> (T, Vec<Call>) {
        let before = self.people.proxy().calls().len();
        (action.await, self.people.proxy().calls().split_off(before))
    }

    /// Pushes a commit to `branch`, and describes a pull request for it.
    async fn change(&self, branch: &str) -> (NewPull, ObjectId) {
        (proposal(branch), self.people.push(branch, "Change", &[("a.txt", branch)]).await.parse().unwrap())
    }
}

fn forges(config: Value) -> Forges {
    Forges::new(&[serde_json::from_value(config).unwrap()]).unwrap()
}

fn proposal(branch: &str) -> NewPull {
    NewPull {
        branch: branch.into(),
        fork: None,
        base: "main".into(),
        title: "Change".into(),
        body: "Why, by item-1".into(),
        marker: "item-1".into(),
    }
}

fn names(names: &[&str]) -> Vec<String> {
    names.iter().map(|name| (*name).to_owned()).collect()
}
