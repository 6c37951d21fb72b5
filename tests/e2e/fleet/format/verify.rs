//! Holds today's coordinator to a recording, through the command line and gRPC alone.

use futures::TryStreamExt;
use gantry_proto::v1::fetch_source_request::Want;
use gantry_proto::v1::{self, job_result::End};
use gantry_testkit::SimulatedWorker;
use gantry_testkit::forges::{Comment, Outcome};

use super::restore::Restored;
use super::scene::*;
use super::*;

/// Fields that change with time alone.
const CHANGING: [&str; 4] = ["updated_at", "last_seen", "days", "merged_per_day"];

/// The items that have no pull request yet, and get one.
const UNPUBLISHED: [&str; 8] =
    ["checking", "crowded", "keyed", "paused", "queued", "running", "stuck", "unapproved"];

/// Starts a coordinator, compares its answers with the recorded ones, and sees all open work to its end.
pub async fn verify(Restored { site, redis, forge, facts, answers }: Restored) {
    let (pulls, comments) = (forge.pulls().await, comments_by_ticket(&forge, &answers).await);
    let fleet = start(site, redis).await;
    assert_same_answers(&fleet.site, &answers).await;

    let replay = Replay { items: fleet.site.list().await, fleet, forge, facts };
    replay.what_waits_still_waits().await;
    let mut worker = replay.rejoin().await;
    let mut turns = Vec::new();
    tokio::select! {
        () = serve(&mut worker, &mut turns) => {}
        () = replay.finish() => {}
    }

    // No turn that had been paid for is run again, but the one whose lease the worker had lost.
    turns.sort();
    assert_eq!(turns, ["crowded", "keyed", "past-two", "paused", "queued", "stuck"]);
    assert_eq!(replay.forge.pulls().await.len(), pulls.len() + UNPUBLISHED.len());
    assert_eq!(replay.fleet.site.list().await.len(), replay.items.len() + 1, "only the plan's train is new");
    for (number, before) in comments {
        let after = eventually(&format!("the status comment of #{number} to change"), async || {
            Some(replay.forge.status_comments(number).await).filter(|after| *after != before)
        })
        .await;
        assert_eq!(Vec::from_iter(after.iter().map(|it| it.id)), [before[0].id], "#{number}: {after:?}");
        assert_eq!(replay.forge.labels(number).await, ["done", "go"]);
    }
    assert_history_replays(&replay.fleet.redis).await;
}

/// Each command of `answers.jsonl`, with what it printed.
pub fn without_changing_fields(answers: &str) -> Vec<(Vec<String>, Value)> {
    fn strip(value: &mut Value) {
        match value {
            Value::Object(fields) => {
                fields.retain(|name, _| !CHANGING.contains(&name.as_str()));
                fields.values_mut().for_each(strip);
            }
            Value::Array(values) => values.iter_mut().for_each(strip),
            _ => {}
        }
    }
    let mut answers: Vec<(_, Value)> =
        answers.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    answers.iter_mut().for_each(|(_, answer)| strip(answer));
    answers
}

/// Where `today` departs from `recorded`. It may have more fields.
fn differences(path: &str, recorded: &Value, today: &Value) -> Vec<String> {
    match (recorded, today) {
        _ if recorded["title"] == title(ABANDONED) => Vec::new(),
        (Value::Object(fields), Value::Object(_)) => fields
            .iter()
            .flat_map(|(name, field)| differences(&format!("{path}.{name}"), field, &today[name]))
            .collect(),
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            (0..old.len()).flat_map(|at| differences(&format!("{path}[{at}]"), &old[at], &new[at])).collect()
        }
        _ if recorded == today => Vec::new(),
        _ => vec![format!("{path} was {recorded}, and is {today}")],
    }
}

async fn assert_same_answers(site: &Site, answers: &str) {
    let mut found = Vec::new();
    for (args, recorded) in without_changing_fields(answers) {
        let today = ask(site, &Vec::from_iter(args.iter().map(String::as_str))).await;
        found.extend(differences(&format!("`{}` ", args.join(" ")), &recorded, &today));
    }
    assert!(found.is_empty(), "{}", found.join("\n"));
}

/// The comments on each ticket that has an item.
async fn comments_by_ticket(forge: &TestForge, answers: &str) -> Vec<(u64, Vec<Comment>)> {
    let (_, items) =
        without_changing_fields(answers).into_iter().find(|(args, _)| *args == ["items", "ls"]).unwrap();
    let mut comments = Vec::new();
    for number in items.as_array().unwrap().iter().filter_map(|item| item["ticket"].as_u64()) {
        comments.push((number, forge.status_comments(number).await));
    }
    comments
}

/// Plays every job, and notes whose turns it ran.
async fn serve(worker: &mut SimulatedWorker, turns: &mut Vec<String>) {
    loop {
        worker.credit();
        let job = worker.next_job().await;
        if let Some(v1::job::Work::Agent(agent)) = &job.work {
            let name = name_in(&job);
            assert_eq!(agent.resume_session, if name == "stuck" { SESSION } else { "" }, "{name}");
            if name == "stuck" {
                let want = Some(Want::Conversation(true));
                let saved =
                    worker.client.fetch_source(v1::FetchSourceRequest { lease: job.lease.clone(), want });
                let saved = saved.await.unwrap().into_inner().map_ok(|chunk| chunk.data.to_vec());
                assert_eq!(saved.try_concat().await.unwrap(), CONVERSATION);
                // It changes nothing, so the file that reaches the default branch is the recorded turn's.
                worker.report(&job, &[]).await.unwrap();
                turns.push(name);
                continue;
            }
            turns.push(name);
        }
        play(worker, &job).await;
    }
}

struct Replay {
    fleet: Fleet,
    forge: TestForge,
    facts: Value,
    items: Vec<Value>,
}

impl Replay {
    fn item(&self, name: &str) -> &Value {
        named(&self.items, name)
    }

    fn fact(&self, name: &str) -> &str {
        text(&self.facts[name])
    }

    async fn wait(&self, item: &Value, until: &str) -> Value {
        self.fleet.site.items("wait", item, &["--until", until]).await.exits(0).json()
    }

    async fn what_waits_still_waits(&self) {
        let site = &self.fleet.site;
        // Only a poll that goes on from its bookmark reads a ticket that is closed.
        site.items("wait", self.item(ABANDONED), &[]).await.exits(1).says("the ticket was closed");
        site.gantry(&["land", "approve", self.fact("landing_plan")]).await.exits(33).says(self.fact("train"));

        // The request goes word for word, with the name that the repository had then.
        let operator = self.fleet.target(self.fact("made_up_token"));
        assert_eq!(submit_keyed(&operator, self.fact("repository")).await, self.item("keyed")["id"]);
        for name in ["pending", "queued"] {
            let ticket = format!("{}#{}", self.forge.name(), self.item(name)["ticket"]);
            let again = ask(site, &["run", &ticket, "--lane", "fix", "--detach"]).await;
            assert_eq!(again["id"], self.item(name)["id"]);
        }
        let trajectory = site.trajectory(self.item("stuck")).await;
        assert_has(trajectory, "Writing stuck.");
    }

    /// The worker comes back, and reports the turn and the two checks that it was running.
    async fn rejoin(&self) -> SimulatedWorker {
        let leases: [[String; 2]; 3] = serde_json::from_value(self.facts["leases"].clone()).unwrap();
        let leases = leases.map(|[job, token]| v1::Lease { job, token });
        let mut worker = join(&self.fleet, leases.to_vec()).await;
        let [turn, checks @ ..] = leases.map(Some);
        end_turn(&mut worker, turn, "running", End::ExitCode(0)).await;
        for lease in checks {
            worker.report(&v1::Job { lease, ..Default::default() }, &[]).await.unwrap();
        }
        worker
    }

    async fn finish(&self) {
        self.land_trains().await;
        self.publish().await;
        self.merge().await;
        self.finish_shadow_run().await;
    }

    async fn land_trains(&self) {
        assert_eq!(self.wait(&json!({ "id": self.fact("train") }), "done").await["reason"], "2 of 2 landed");
        let second = ask(&self.fleet.site, &["land", "approve", self.fact("landing_plan")]).await;
        assert_eq!(second["reason"], "1 of 1 landed");
    }

    async fn publish(&self) {
        let site = &self.fleet.site;
        site.items("resume", self.item("stuck"), &["--guidance", &title("stuck")]).await.exits(0);
        site.items("approve", self.item("unapproved"), &[]).await.exits(0);
        for name in UNPUBLISHED.into_iter().filter(|name| *name != "paused") {
            self.wait(self.item(name), "proposed").await;
        }
        site.items("show", self.item("paused"), &[]).await.exits(0).says("is paused");
        self.fleet.admin(&["lanes", "resume", PAUSED_LANE, "--repo", self.forge.name()]).await;
        self.wait(self.item("paused"), "proposed").await;
    }

    async fn merge(&self) {
        for item in ["pending", "adopted"].map(|name| self.item(name)) {
            self.forge.report_ci(text(&item["commit"]), "build", Outcome::Success, "").await;
            self.wait(item, "green").await;
        }
        for pull in self.forge.pulls().await.iter().filter(|pull| pull.open) {
            self.forge.merge(pull.number).await;
        }
        let main = self.forge.checkout("main").await;
        for name in UNPUBLISHED.into_iter().chain(["pending", "adopted", "green", "car-one", "car-two"]) {
            assert_eq!(self.wait(self.item(name), "done").await["state"], "done", "{name}");
            assert_eq!(
                std::fs::read_to_string(main.path().join("src").join(name)).unwrap(),
                "by the agent\n"
            );
        }
    }

    async fn finish_shadow_run(&self) {
        let site = &self.fleet.site;
        site.items("wait", self.item("past-two"), &["--until", "done"]).await.says("a shadow attempt");
        let run = &ask(site, &["shadow", "report", self.fact("shadow_run")]).await["runs"][0];
        let share = |name: &str| json!([run[name]["successes"], run[name]["of"]]);
        assert_eq!(run["unfinished"], 0);
        assert_eq!(
            ["upper_bound", "graded_by_tests", "graded_by_people"].map(share),
            [json!([2, 2]), json!([1, 1]), json!([1, 1])]
        );
    }
}
