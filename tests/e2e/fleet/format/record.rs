//! Brings a coordinator to hold one of everything, and writes down what it stores and what it answers.

use std::process::Command;
use std::time::{SystemTime, UNIX_EPOCH};

use gantry_proto::v1::{self, job_result::End, shadow_client::ShadowClient};
use gantry_testkit::forges::Outcome;
use gantry_testkit::{SimulatedWorker, output_of};

use super::scene::*;
use super::*;

/// The one ticket whose author cannot write, so that its change waits for approval.
const OUTSIDERS: &str = "unapproved";
const ADOPTED: &str = "adopted";

/// The lanes, and two commits by people for a shadow run to try.
fn sample() -> (Repo, [String; 2]) {
    let lane = |more| {
        let checked = json!({ "checks": { "test": "sh tests/all" }, "landing": { "code": ["src/**"] } });
        with(with(claude(), checked), more)
    };
    let intake = |search| json!([{ "github.search": search, "every": "1s" }]);
    let reviewers = json!({ "design": { "command": "true" }, "style": { "command": "true" } });
    let lanes = json!({
        "version": 1,
        "defaults": { "pr": { "draft": false }, "labels": { "on_done": { "add": ["done"] } } },
        "lanes": {
            "fix": lane(json!({ "intake": intake("is:issue is:open label:go") })),
            "adopt": lane(json!({ "kind": "adopt", "intake": intake("is:pr is:open label:go") })),
            "reviewed": lane(json!({ "review": { "reviewers": reviewers } })),
            "narrow": lane(json!({ "concurrency": 1 })),
            PAUSED_LANE: lane(json!({})),
        },
    });
    let repo = Repo::new(&[(Repo::LANES, &lanes.to_string()), ("tests/all", "true\n")]);
    let fixes = ["past-one", "past-two"].map(|name| {
        repo.write(&format!("src/{name}"), "by a person\n");
        repo.write(&format!("tests/{name}"), format!("test -f src/{name}\n"));
        repo.shell(&format!("git add -A; git commit -qm '{}'; git rev-parse HEAD", title(name)))
    });
    (repo, fixes)
}

/// One item moves at a time, so the next job is always that item's.
struct Recorder {
    worker: SimulatedWorker,
    fleet: Fleet,
    forge: TestForge,
}

impl Recorder {
    async fn ask(&self, args: &[&str]) -> Value {
        ask(&self.fleet.site, args).await
    }

    async fn take(&mut self, role: &str) -> v1::Job {
        self.worker.credit();
        let job = self.worker.next_job().await;
        assert_eq!(job.role, role);
        job
    }

    async fn play(&mut self, roles: &[&str]) {
        for role in roles {
            let job = self.take(role).await;
            play(&mut self.worker, &job).await;
        }
    }

    async fn once(&self, name: &str, state: &str) -> Value {
        let wanted = |item: &Value| item["title"] == title(name) && item["state"] == state;
        self.fleet.site.item_where(&format!("{name} to be {state}"), wanted).await
    }

    async fn submit(&self, name: &str, lane: &str) -> Value {
        let repository = self.forge.name();
        self.ask(&["run", "--detach", "--repo", repository, "--lane", lane, "--title", &title(name)]).await
    }

    async fn label_issue(&self, name: &str) {
        self.forge.label(self.forge.open_issue(author(name), &title(name), "").await, "go").await;
        self.once(name, "ready").await;
    }

    /// Waits for the item's pull request, reports its CI, and returns its number once Gantry has seen that.
    async fn report_ci(&self, name: &str, outcome: Outcome) -> u64 {
        let item = self.once(name, "proposed").await;
        self.forge.report_ci(text(&item["commit"]), "build", outcome, "").await;
        let has_seen = |it: &Value| {
            it["id"] == item["id"]
                && (it["state"] == "in_review" || text(&it["waiting_for"]).contains("build"))
        };
        self.fleet.site.item_where("CI to be seen", has_seen).await;
        text(&item["pull_request"]).rsplit('/').next().unwrap().parse().unwrap()
    }

    async fn propose(&mut self, name: &str, ci: Outcome) -> u64 {
        self.label_issue(name).await;
        self.play(&["turn", "check"]).await;
        self.report_ci(name, ci).await
    }

    async fn plan(&self, pulls: &[u64]) -> String {
        let pulls: Vec<_> = pulls.iter().map(u64::to_string).collect();
        let args = ["land", "plan", self.forge.name()].into_iter().chain(pulls.iter().map(String::as_str));
        text(&self.ask(&Vec::from_iter(args)).await["id"]).into()
    }

    async fn finished_items(&mut self) {
        self.submit("merged", "reviewed").await;
        self.play(&["turn", "check", "review", "review"]).await;
        self.forge.merge(self.report_ci("merged", Outcome::Success).await).await;
        self.once("merged", "done").await;
        self.fleet.site.items("cancel", &self.submit("cancelled", "fix").await, &[]).await.exits(0);
    }

    async fn items_that_wait_for_people(&mut self) {
        self.label_issue("stuck").await;
        let (turn, idle) = (self.take("turn").await, v1::StopKind::Idle.into());
        let stop = End::Stop(v1::Stop { kind: idle, ..Default::default() });
        end_turn(&mut self.worker, turn.lease, "stuck", stop).await;
        self.once("stuck", "escalated").await;

        self.label_issue(OUTSIDERS).await;
        self.play(&["turn", "check"]).await;
        self.once(OUTSIDERS, "escalated").await;
    }

    async fn adopted_pull(&mut self) {
        self.forge.push(ADOPTED, "Start", &[("src/begun", "by a person\n")]).await;
        self.forge
            .label(self.forge.open_pull(Person::Writer, ADOPTED, &title(ADOPTED), "").await, "go")
            .await;
        self.play(&["turn", "check"]).await;
        self.report_ci(ADOPTED, Outcome::Pending).await;
    }

    /// Returns the run's id. The second attempt's turn stays leased.
    async fn shadow_run(&mut self, [one, two]: &[String; 2]) -> String {
        let run = ["shadow", "run", "--detach", "--lane", "fix", "--repo", self.forge.name()];
        let started = self.ask(&[&run[..], &["--commit", one, "--commit", two]].concat()).await;
        let id = text(&started["runs"][0]["id"]).to_owned();
        let turns = [self.take("turn").await, self.take("turn").await];
        play(&mut self.worker, turns.iter().find(|turn| name_in(turn) == "past-one").unwrap()).await;
        self.play(&["check"]).await;
        // The fix's own tests fail on the base, and pass on the fix and on the attempt.
        for code in [1, 0, 0] {
            let job = self.take("check").await;
            self.worker.end(&job, End::ExitCode(code), &[]).await.unwrap();
        }
        self.once("past-one", "closed").await;

        let mut shadow = ShadowClient::new(self.fleet.site.target().connect().await.unwrap());
        let pair = shadow.next_pair(v1::ShadowRunRequest { id: id.clone() }).await.unwrap().into_inner();
        // Only the agent's patch is a success, so a replay notices if the two change places.
        let [a, b] = [&pair.patch_a, &pair.patch_b].map(|patch| {
            if patch.contains("by the agent") { v1::Grade::Equivalent } else { v1::Grade::Wrong }.into()
        });
        shadow.grade(v1::GradeRequest { run: id.clone(), pair: pair.id, a, b }).await.unwrap();
        id
    }

    /// Issues and pull requests in the order of their numbers, once each status comment is up to date.
    async fn tickets(&self, items: &[Value]) -> Vec<Value> {
        let mut tickets = Vec::new();
        for pull in self.forge.pulls().await {
            let item = items.iter().find(|item| item["commit"] == pull.head).unwrap();
            let author = if pull.branch == ADOPTED { Person::Writer } else { Person::Bot };
            tickets.push(json!({
                "number": pull.number, "author": author.login(), "title": pull.title, "body": pull.body,
                "branch": pull.branch, "head": pull.head, "merged": pull.merged, "green": item["state"] != "proposed",
            }));
        }
        for item in items.iter().filter(|item| item["ticket"].is_u64() && item["title"] != title(ADOPTED)) {
            let author = author(text(&item["title"]).trim_start_matches(&title(""))).login();
            tickets.push(
                json!({ "number": item["ticket"], "author": author, "title": item["title"], "body": "" }),
            );
        }
        tickets.sort_by_key(|ticket| ticket["number"].as_u64());
        for ticket in &mut tickets {
            let number = ticket["number"].as_u64().unwrap();
            let comments = self.forge.comments(number).await;
            ticket["comments"] = comments.iter().map(|it| json!({ "id": it.id, "body": it.body })).collect();
            ticket["labels"] = json!(self.forge.labels(number).await);
        }
        tickets
    }

    /// One line for each command: its arguments, and what it printed.
    async fn answers(&self, items: &[Value], shadow_run: &str) -> String {
        let mut commands = vec![
            vec!["items", "ls"],
            vec!["tokens", "ls"],
            vec!["workers", "ls"],
            vec!["stats"],
            vec!["stats", "--by", "model"],
            vec!["shadow", "report", shadow_run],
        ];
        for item in items.iter().filter(|item| item["title"] != title(ABANDONED)) {
            commands.extend(["show", "log", "diff"].map(|verb| vec!["items", verb, text(&item["id"])]));
        }
        let mut lines = String::new();
        for args in commands {
            lines += &format!("{}\n", json!([args, self.ask(&args).await]));
        }
        lines
    }
}

fn author(name: &str) -> Person {
    if name == OUTSIDERS { Person::Outsider } else { Person::Writer }
}

/// The commands that make this Redis's keys again, with the time that each has left.
fn dump(redis: &Redis) -> String {
    let call = |args: &[&str]| -> Value {
        serde_json::from_str(&redis.call(&[&["-2", "--json"], args].concat())).unwrap()
    };
    let mut keys: Vec<String> = serde_json::from_value(call(&["keys", "*"])).unwrap();
    keys.sort();
    let mut commands = String::new();
    for key in &keys {
        let (read, write): (&[&str], _) = match text(&call(&["type", key])) {
            "string" => (&["mget", key], "set"),
            "hash" => (&["hgetall", key], "hset"),
            "list" => (&["lrange", key, "0", "-1"], "rpush"),
            "set" => (&["smembers", key], "sadd"),
            "zset" => (&["zrange", key, "0", "-1", "withscores"], "zadd"),
            "none" => continue,
            other => panic!("{key} is a {other}"),
        };
        let (values, time_left) = (call(read), call(&["pttl", key]).as_i64().unwrap());
        // It has expired since it was listed.
        if time_left == -2 {
            continue;
        }
        let mut values: Vec<String> = serde_json::from_value(values).unwrap();
        if write == "zadd" {
            values.reverse();
        }
        commands += &format!("{}\n", json!([vec![write.into(), key.clone()], values].concat()));
        if time_left >= 0 {
            commands += &format!("{}\n", json!(["pexpire", key, time_left.to_string()]));
        }
    }
    commands
}

pub async fn record(program: &str) {
    let (repo, fixes) = sample();
    let (forge, redis) = (TestForge::create(Kind::GitHub, repo.path()).await, Redis::start().await);
    let fleet = start(machine(program, &redis, &forge), redis).await;
    let folder = fixture_for(&fleet.redis);
    assert!(!folder.exists(), "{} exists, and a recording is never replaced", folder.display());
    fleet.identity(WORKER).await;
    let token = fleet.token("ci", &["--role", "view,submit", "--repo", "writer/*", "--expires", "90d"]).await;
    let mut recorder = Recorder { worker: join(&fleet, Vec::new()).await, fleet, forge };

    recorder.finished_items().await;
    recorder.items_that_wait_for_people().await;
    recorder.adopted_pull().await;
    recorder.propose("pending", Outcome::Pending).await;
    let green = recorder.propose("green", Outcome::Success).await;
    let cars = [
        recorder.propose("car-one", Outcome::Success).await,
        recorder.propose("car-two", Outcome::Success).await,
    ];
    let shadow_run = recorder.shadow_run(&fixes).await;

    // Jobs that stay leased.
    let plan = recorder.plan(&[green]).await;
    let train = recorder.ask(&["land", "approve", &recorder.plan(&cars).await, "--detach"]).await;
    let train_check = recorder.take("check").await;
    recorder.submit("checking", "fix").await;
    recorder.play(&["turn"]).await;
    let check = recorder.take("check").await;
    recorder.submit("running", "narrow").await;
    let turn = recorder.take("turn").await;
    let leases = [turn, check, train_check].map(|job| job.lease.map(|lease| [lease.job, lease.token]));

    // Work that has not started.
    let repository = recorder.forge.name();
    recorder.fleet.admin(&["lanes", "pause", PAUSED_LANE, "--repo", repository]).await;
    recorder.submit("paused", PAUSED_LANE).await;
    recorder.submit("crowded", "narrow").await;
    submit_keyed(&recorder.fleet.target(&token), repository).await;
    recorder.label_issue("queued").await;
    recorder.label_issue(ABANDONED).await;

    // Comments and admissions follow their items by a moment, so take what two looks in a row agree on.
    let mut before = None;
    let (answers, tickets) = eventually("the items to come to rest", async || {
        let items = recorder.fleet.site.list().await;
        let now = (recorder.answers(&items, &shadow_run).await, recorder.tickets(&items).await);
        let lasting = (verify::without_changing_fields(&now.0), now.1.clone());
        (before.replace(lasting.clone()) == Some(lasting)).then_some(now)
    })
    .await;
    let Recorder { fleet, forge, worker: _worker } = recorder;
    fleet.coordinator.kill();

    let facts = json!({
        "recorded_at": SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs(),
        "repository": forge.name(), "first_commit": fixes[1], "made_up_token": token,
        "leases": leases, "train": train["id"], "landing_plan": plan, "shadow_run": shadow_run,
    });
    let tickets: String = tickets.iter().map(|ticket| format!("{ticket}\n")).collect();
    std::fs::create_dir(&folder).unwrap();
    std::fs::write(folder.join("facts.json"), format!("{facts:#}\n")).unwrap();
    for (name, content) in
        [("redis.jsonl", dump(&fleet.redis)), ("answers.jsonl", answers), ("forge.jsonl", tickets)]
    {
        let content =
            placeholders(&forge).iter().fold(content, |text, (mark, real)| text.replace(real, mark));
        assert_lacks(&content, fleet.site.home().to_str().unwrap());
        std::fs::write(folder.join(name), content).unwrap();
    }
    repo.git(&["fetch", "-q", "--update-head-ok", &forge.direct_url(), "+refs/heads/*:refs/heads/*"]);
    repo.git(&["bundle", "create", folder.join("repository.bundle").to_str().unwrap(), "--branches"]);
    let blobs = copy_blobs(&fleet.site.home().join("coordinator"), &folder);
    // Git keeps no empty folder, and one marks the blobs as this deployment's.
    output_of(
        Command::new("find").arg(blobs).args(["-type", "d", "-empty", "-exec", "touch", "{}/.keep", ";"]),
    );
}
