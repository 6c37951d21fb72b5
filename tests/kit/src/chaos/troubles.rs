//! Four troubles that last while the fleet's faults do, each of which must delay only its own items.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::future::join_all;
use gantry_proto::v1::{self, Outcome, State};
use serde_json::{Value, json};

use super::audit::{Items, Operator, once_settled};
use super::hosts::Hosts;
use super::{lane, repository, request, submit};
use crate::model::{Model, Reply};
use crate::{Repo, eventually};

/// More than a worker is forgiven, and more than the fleet has slots.
const UNCHECKABLE_ITEMS: usize = 6;
const HANGING_CHECKS: usize = 14;

/// A provider that answers 529 while its flag is set.
pub async fn provider(address: Ipv4Addr) -> (Model, Arc<AtomicBool>) {
    let flag = Arc::new(AtomicBool::new(true));
    let is_down = flag.clone();
    let answer = move |_: &_| match is_down.load(Ordering::SeqCst) {
        true => Reply::error(529, &[], "Overloaded"),
        false => Reply::text("Done."),
    };
    (Model::start_on(address, answer).await, flag)
}

/// The items of a silent remote, of a repository with a name that no file system takes, and of hanging checks.
pub struct Troubles {
    silent: Repo,
    on_silent: Vec<String>,
    uncheckable: Vec<String>,
    hanging: String,
}

impl Troubles {
    pub async fn start(hosts: &Hosts, on_silent: usize) -> Self {
        let plain = || repository(lane("touch made", json!({ "attempts": 10 })));
        let (silent, awkward) = (plain().bare_clone(), plain());
        silent.write("hooks/pre-receive", "#!/bin/sh\nwhile [ -e silent ]; do sleep 1; done\n");
        silent.write("silent", "");
        let entry =
            format!("100644,{},{}", awkward.git(&["hash-object", "-w", "/dev/null"]), "n".repeat(270));
        awkward.git(&["update-index", "--add", "--cacheinfo", &entry]);
        awkward.git(&["commit", "-qm", "Add a long name"]);
        let checks: Value =
            (0..HANGING_CHECKS).map(|number| (format!("hang-{number}"), "sleep 3000")).collect();
        let hanging = repository(lane("touch made", json!({ "attempts": 10, "checks": checks })));

        let several = async |remote: String, count| {
            let one = |number| {
                submit(hosts.targets(), request(&remote, &format!("{remote} {number}")), Duration::ZERO)
            };
            join_all((0..count).map(one)).await
        };
        let on_silent = several(hosts.serve_apart(&silent), on_silent).await;
        hosts.silence(true);
        let uncheckable = several(hosts.serve_beside("awkward", &awkward), UNCHECKABLE_ITEMS).await;
        let hanging = several(hosts.serve_beside("hanging", &hanging), 1).await.remove(0);
        Self { silent, on_silent, uncheckable, hanging }
    }

    pub fn items(&self) -> BTreeSet<&String> {
        self.on_silent.iter().chain(&self.uncheckable).chain([&self.hanging]).collect()
    }

    /// Call once every other item has settled. It ends the troubles, and returns what it found wrong.
    pub async fn audit(&self, hosts: &Hosts, operator: &mut Operator, items: &Items) -> Vec<String> {
        let unless =
            |items: &Items, ids: &[String], what: &str, is_right: fn(&v1::Item) -> bool| -> Vec<String> {
                let wrong = ids.iter().map(|id| &items[id]).filter(|item| !is_right(item));
                wrong
                    .map(|it| {
                        format!("{what}: {} is {:?} ({}{})", it.id, it.state(), it.reason, it.waiting_for)
                    })
                    .collect()
            };
        let waits = |item: &v1::Item| matches!(item.state(), State::Ready | State::Running);
        let mut found = unless(items, &self.on_silent, "did not wait for its remote", waits);
        found.extend(unless(items, std::slice::from_ref(&self.hanging), "did not hang", waits));
        found.extend(unless(items, &self.uncheckable, "blamed wrongly", |it| {
            it.outcome() == Outcome::OperatorError
        }));

        let cancel = v1::ItemRequest { id: self.hanging.clone() };
        eventually("the cancel", async || operator.cancel(cancel.clone()).await.ok()).await;
        std::fs::remove_file(self.silent.path().join("silent")).unwrap();
        hosts.silence(false);
        let items = once_settled(operator, &BTreeSet::new()).await;
        found.extend(unless(&items, &self.on_silent, "lost", |it| it.state() == State::Proposed));
        let (branches, expected) = (self.silent.proposals().len(), self.on_silent.len());
        found.extend(
            (branches != expected)
                .then(|| format!("{branches} branches for {expected} items on the silent remote")),
        );
        eprintln!("{expected} items waited for a silent remote, and were published once it was back");
        found
    }
}
