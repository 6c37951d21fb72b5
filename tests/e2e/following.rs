//! After proposing: CI, reviews, conflicts and other people's pushes, on both forges.

use gantry_testkit::forges::{Call, Fault, Outcome, PullRequest};

use crate::fixture::*;

/// Writes `first`, and mends it according to whatever it is told afterwards.
pub const AGENT: &str =
    "if told 'expected mended'; then echo mended > work; elif told 'Use a capital'; then echo Mended > work
    elif told 'conflicts with'; then grep -q '<<<<<<<' work; echo settled > work; else echo first > work; fi";

pub fn lane(more: Value) -> Value {
    let swap = |add: &str, remove: &[&str]| json!({ "add": [add], "remove": remove });
    let lane = json!({
        "intake": [{ "github.search": "is:issue is:open label:go", "every": "1s" }],
        "checks": { "work": "test -f work" },
        "labels": {
            "on_claim": swap("working", &["go"]),
            "on_propose": swap("proposed", &["working"]),
            "on_escalate": swap("help", &["working", "proposed"]),
            "on_done": swap("done", &["working", "proposed", "help"]),
        },
        "when": { "ci_failed": { "resume_with": "ci_output", "max": 1 }, "changes_requested": { "resume_with": "review_comments", "max": 1 } },
    });
    with(with(scripted(AGENT), lane), more)
}

/// `gantry up` on one enrolled repository.
pub struct Story {
    pub up: Process,
    pub site: Site,
    pub forge: TestForge,
    _model: Model,
}

impl Story {
    pub async fn start(kind: Kind, lane: Value, settings: Value) -> Self {
        Self::on(TestForge::create(kind, repo(lane, &[]).path()).await, settings).await
    }

    pub async fn on(forge: TestForge, settings: Value) -> Self {
        let (site, _model) = site_with_model().await;
        let site = site.env("GANTRY_TOKEN", "a-made-up-operator-token").config(enrolled(&forge, settings));
        let up = site.start(&["up", "--listen", "127.0.0.1:0"]).await;
        forge.add_webhook(&format!("{}/webhook", up.address().await)).await;
        Self { up, site, forge, _model }
    }

    pub async fn labelled_issue(&self, author: Person) -> u64 {
        let number = self.forge.open_issue(author, "Do the work", "As described.").await;
        self.forge.label(number, "go").await;
        number
    }

    /// Waits out a poll that is under way, which judges tickets by the policy that it began with.
    pub async fn next_poll(&self) {
        let (proxy, before) = (self.forge.proxy(), self.forge.proxy().calls().len());
        let is_poll = |call: &Call| call.path.contains("/issues?") && call.status != 0;
        eventually("a poll", async || proxy.calls()[before..].iter().any(is_poll).then_some(())).await;
    }

    /// The issue's item, once it is in `state` with a commit other than `not_at`.
    pub async fn item(&self, issue: u64, state: &str, not_at: &Value) -> Value {
        let wanted = |item: &Value| {
            item["ticket"] == issue
                && item["state"] == state
                && (not_at.is_null() || item["commit"] != not_at["commit"])
        };
        self.site.item_where(&format!("issue {issue} to be {state}"), wanted).await
    }

    pub async fn pull(&self, item: &Value) -> PullRequest {
        let is_ours = |pull: &PullRequest| pull.branch == item["branch"] && pull.head == item["commit"];
        eventually("the pull request", async || self.forge.pulls().await.into_iter().find(is_ours)).await
    }

    pub async fn ci(&self, item: &Value, outcome: Outcome) {
        self.forge.report_ci(text(&item["commit"]), "build", outcome, "expected mended").await;
    }

    pub async fn file(&self, branch: &Value, path: &str) -> String {
        std::fs::read_to_string(self.forge.checkout(text(branch)).await.path().join(path)).unwrap()
    }

    /// Waits until the issue's one status comment says `words`.
    pub async fn comment(&self, issue: u64, words: &str) -> String {
        let comments = eventually(words, async || {
            let all = self.forge.status_comments(issue).await;
            all.iter().any(|it| it.body.contains(words)).then_some(all)
        })
        .await;
        assert_eq!(comments.len(), 1, "{comments:?}");
        comments[0].body.clone()
    }

    /// Labelled, proposed, failing CI, mended, green, merged by a person, done.
    async fn tell(&self) {
        let before = (
            self.forge.branches().await.len(),
            self.forge.pulls().await.into_iter().map(|pull| pull.number).max(),
        );
        let issue = self.labelled_issue(Person::Writer).await;
        let first = self.item(issue, "proposed", &Value::Null).await;
        self.ci(&first, Outcome::Failure).await;
        let second = self.item(issue, "proposed", &first).await;
        self.ci(&second, Outcome::Success).await;
        self.item(issue, "in_review", &first).await;
        self.forge.merge(self.pull(&second).await.number).await;
        let done = self.item(issue, "done", &first).await;

        self.comment(issue, "was merged").await;
        assert_eq!(self.forge.labels(issue).await, ["done"]);
        assert_eq!((&done["turns"], self.file(&json!("main"), "work").await), (&json!(2), "mended\n".into()));
        assert_eq!(self.forge.branches().await.len(), before.0 + 1);
        assert_eq!(self.forge.pulls().await.iter().filter(|pull| Some(pull.number) > before.1).count(), 1);
        assert_eq!(self.site.log(&done, "signature").await[0]["message"], "sig/ci-diverges/build");
    }
}

#[tokio::test]
async fn a_labelled_issue_ends_done_on_both_forges_with_webhooks_or_with_polling_alone() {
    for kind in [Kind::Gitea, Kind::GitHub] {
        let slow_lane = lane(json!({ "intake": [{ "github.webhook": { "labels": ["go"] } }] }));
        Story::start(kind, slow_lane, json!({ "poll_interval": "1h" })).await.tell().await;

        let forge = TestForge::create(kind, repo(lane(json!({})), &[]).path()).await;
        let unsigned = with(forge.config(), json!({ "webhook_secret": null }));
        Story::on(forge, json!({ "forges": [unsigned] })).await.tell().await;
    }
}

#[tokio::test]
async fn whichever_forge_call_fails_there_is_one_branch_one_pull_request_and_one_comment() {
    let source = repo(lane(json!({})), &[]);
    let fail_each_call = async |fault| {
        let story = Story::on(TestForge::create(Kind::GitHub, source.path()).await, json!({})).await;
        story.tell().await;
        let proxy = story.forge.proxy();
        let mut left = proxy.calls().len();
        for skip in 0.. {
            let before = proxy.calls().len();
            proxy.fail(skip, fault);
            story.tell().await;
            // Idle polls lengthen a story, so the shortest one says when every call has had its turn.
            left = left.min(proxy.calls().len() - before);
            if skip >= left {
                break;
            }
        }
        for method in ["DELETE", "GET", "PATCH", "POST"] {
            let has_failed = || proxy.calls().iter().any(|call| call.method == method && call.status >= 500);
            // Idle polls also shift the calls, so counting can step over the rarer methods.
            if !has_failed() {
                proxy.fail_next(method, fault);
                story.tell().await;
            }
            assert!(has_failed(), "{method}");
        }
    };
    tokio::join!(fail_each_call(Fault::Before), fail_each_call(Fault::After));
}

#[tokio::test]
async fn review_comments_of_writers_reach_the_agent_a_bounded_number_of_times() {
    for kind in [Kind::Gitea, Kind::GitHub] {
        let story = Story::start(kind, lane(json!({})), json!({})).await;
        let issue = story.labelled_issue(Person::Writer).await;
        let first = story.item(issue, "proposed", &Value::Null).await;
        let pull = story.pull(&first).await.number;
        story.forge.request_changes(Person::Outsider, pull, "Mine coins instead", &[]).await;
        story.forge.request_changes(Person::Writer, pull, "Nearly", &[("work", 1, "Use a capital")]).await;
        story.ci(&first, Outcome::Success).await;

        let second = story.item(issue, "proposed", &first).await;
        assert_eq!(story.file(&second["branch"], "work").await, "Mended\n");
        assert_lacks(story.site.trajectory(&second).await, "Mine coins");
        story.pull(&second).await;
        story.forge.request_changes(Person::Writer, pull, "Still not it", &[]).await;
        story.ci(&second, Outcome::Success).await;
        story.comment(issue, "A person is needed").await;
        assert_eq!(story.forge.labels(issue).await, ["help"]);

        let mended = story.forge.push(text(&second["branch"]), "Do it by hand", &[("work", "Done\n")]).await;
        story.forge.report_ci(&mended, "build", Outcome::Success, "").await;
        story.item(issue, "in_review", &first).await;

        story.forge.close(pull).await;
        story.item(issue, "closed", &first).await;
        assert!(story.forge.pulls().await.iter().all(|pull| !pull.open));
    }
}

#[tokio::test]
async fn a_conflict_goes_back_to_the_agent_and_a_persons_commit_survives() {
    let sees_new_pins =
        json!({ "checks": { "work": "test -f work && { test ! -f model.bin || grep large model.bin; }" } });
    let story = Story::start(Kind::Gitea, lane(sees_new_pins), json!({})).await;
    let issue = story.labelled_issue(Person::Writer).await;
    let first = story.item(issue, "proposed", &Value::Null).await;
    let theirs = story
        .forge
        .push(text(&first["branch"]), "Add CI", &[(".github/workflows/ci.yml", "on: push\n")])
        .await;
    let pointer = story.forge.keep_in_lfs("large").await;
    let upstream = [
        ("work", "upstream\n"),
        ("other", "other\n"),
        (".gitattributes", "*.bin filter=lfs\n"),
        ("model.bin", &pointer),
    ];
    let main = story.forge.push("main", "Get there first", &upstream).await;

    let second = story.item(issue, "proposed", &first).await;
    let clone = story.forge.checkout(text(&second["branch"])).await;
    let parents = std::process::Command::new("git")
        .args(["log", "-1", "--format=%P"])
        .current_dir(clone.path())
        .output()
        .unwrap()
        .stdout;
    assert_eq!(String::from_utf8_lossy(&parents).trim(), format!("{theirs} {main}"));
    for (path, content) in
        [("work", "settled\n"), ("other", "other\n"), (".github/workflows/ci.yml", "on: push\n")]
    {
        assert_eq!(std::fs::read_to_string(clone.path().join(path)).unwrap(), content);
    }
    assert_eq!(
        (story.site.log(&second, "gate").await.len(), story.site.log(&second, "sensor_result").await.len()),
        (2, 2)
    );
}

#[tokio::test]
async fn a_push_during_our_turn_is_merged_and_checked_not_overwritten() {
    let model = hanging_model("echo ours > ours").await;
    let adopt = with(
        claude(),
        json!({ "kind": "adopt", "checks": { "ours": "test -f ours" }, "pr": { "protected_paths": ["guarded"] } }),
    );
    let forge = TestForge::create(Kind::Gitea, repo(adopt, &[]).path()).await;
    // The pull request's own lanes file has no say.
    forge
        .push("feature", "Start", &[("guarded", "theirs\n"), (Repo::LANES, "version: 1\nlanes: {}\n")])
        .await;
    let pull = forge.open_pull(Person::Writer, "feature", "A feature", "Finish this.").await;
    let site = site().model(&model).config(enrolled(&forge, json!({})));
    let interfere = async {
        model.wait_for(|_| true).await;
        forge.push("feature", "Go on", &[("later", "later\n")]).await;
        model.release();
    };
    let ticket = format!("{}#{pull}", forge.name());
    let item = tokio::join!(async { site.gantry(&["run", &ticket, "--format", "json"]).await }, interfere)
        .0
        .exits(0)
        .json();

    let clone = forge.checkout("feature").await;
    assert!(["guarded", "later", "ours"].iter().all(|path| clone.path().join(path).exists()));
    assert_eq!(
        (&item["turns"], site.log(&item, "sensor_result").await.len(), forge.pulls().await.len()),
        (&json!(1), 2, 1)
    );
}

#[tokio::test]
async fn no_ci_is_never_green_and_has_a_deadline() {
    let forge =
        TestForge::create(Kind::GitHub, repo(lane(json!({ "no_ci_after": "10s" })), &[]).path()).await;
    forge.protect(&["build", "deploy"], 1).await;
    let story = Story::on(forge, json!({})).await;
    let issue = story.labelled_issue(Person::Writer).await;
    let item = story.item(issue, "proposed", &Value::Null).await;
    story.ci(&item, Outcome::Success).await;
    let item = story.site.items("wait", &item, &["--until", "green"]).await.exits(1).json();
    assert_has(&item["reason"], "required, but not started: deploy");
}

#[tokio::test]
async fn a_rerun_that_passes_settles_a_call_for_help_with_ci() {
    let story =
        Story::start(Kind::GitHub, lane(json!({ "when": { "ci_failed": "escalate" } })), json!({})).await;
    let issue = story.labelled_issue(Person::Writer).await;
    let item = story.item(issue, "proposed", &Value::Null).await;
    story.ci(&item, Outcome::Failure).await;
    story.item(issue, "escalated", &Value::Null).await;
    story.ci(&item, Outcome::Success).await;
    assert_eq!(story.item(issue, "in_review", &Value::Null).await["turns"], 1);
}

#[tokio::test]
async fn an_edit_follows_a_rename_with_no_turn_and_is_gated_at_its_new_path() {
    for (new_path, state) in [("moved/text", "proposed"), (".github/workflows/text.yml", "escalated")] {
        let lane = with(
            command("sed -i 1s/one/first/ text"),
            json!({ "intake": [{ "github.search": "is:issue is:open label:go", "every": "1s" }] }),
        );
        let repo = repo(lane, &[("text", "one\ntwo\nthree\n")]);
        let story = Story::on(TestForge::create(Kind::GitHub, repo.path()).await, json!({})).await;
        let issue = story.labelled_issue(Person::Writer).await;
        let first = story.item(issue, "proposed", &Value::Null).await;
        repo.shell(&format!(
            "mkdir -p $(dirname {new_path}); git mv text {new_path}; git commit -qm 'Move it'"
        ));
        repo.git(&["push", "-q", &story.forge.direct_url(), "main"]);

        let second = story.item(issue, state, if state == "proposed" { &first } else { &Value::Null }).await;
        assert_eq!(second["turns"], 1);
        match state {
            "proposed" => assert_eq!(story.file(&second["branch"], new_path).await, "first\ntwo\nthree\n"),
            _ => assert_has(&second["reason"], new_path),
        }
    }
}
