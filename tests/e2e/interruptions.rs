//! What changes around an item while it works neither loses its work nor publishes it unasked.

use gantry_proto::v1::job::Work;
use gantry_testkit::forges::Fault;
use rustix::process::Signal;

use crate::fixture::*;
use crate::stage::Stage;

const WORK: &[(&str, &str)] = &[("work", "done\n")];

#[tokio::test]
async fn a_ticket_whose_pull_request_was_closed_gets_a_new_one_from_a_new_state_folder() {
    for kind in [Kind::Gitea, Kind::GitHub] {
        let forge = TestForge::create(kind, repo(command("true"), &[]).path()).await;
        let issue = forge.open_issue(Person::Writer, "Do the work", "").await;
        for round in 1..=2 {
            let mut stage = Stage::on(&forge).await;
            let item = stage.submit_ticket(&forge, issue).await;
            stage.worker.work(WORK).await;
            let item = stage.settled(&item, 0).await;
            assert!(text(&item["pull_request"]).ends_with(&format!("/{}", issue + round)), "{item}");
            forge.close(issue + round).await;
            forge.delete_branch(text(&item["branch"])).await;
        }
    }
}

#[tokio::test]
async fn a_lane_that_is_away_for_a_moment_keeps_its_passing_work() {
    let mut stage = Stage::new(json!({})).await;
    let (disabled, renamed) = (
        lanes(with(command("true"), json!({ "enabled": false }))),
        lanes(command("true")).replace("fix", "other"),
    );
    for away in [disabled, renamed] {
        let repo = repo(command("true"), &[]);
        let (item, turn) = (stage.submit(&repo).await, stage.worker.next_job().await);
        repo.commit(&[(Repo::LANES, &away)]);
        stage.worker.finish(&turn, WORK).await;
        assert_eq!(stage.settled(&item, 1).await["state"], "escalated");
        stage.site.items("resume", &item, &["--guidance", "Go on."]).await.exits(0);
        assert_eq!(stage.settled(&item, 1).await["state"], "escalated");

        repo.commit(&[(Repo::LANES, &lanes(command("true")))]);
        stage.site.items("resume", &item, &[]).await.exits(0);
        stage.worker.work(&[]).await;
        assert_eq!(repo.changes(text(&stage.settled(&item, 0).await["commit"])), ["A work"]);
    }
}

#[tokio::test]
async fn work_starts_from_what_is_checked_out_and_stays_there_whatever_is_checked_out_later() {
    let mut stage = Stage::new(json!({})).await;
    for checkout in ["--detach", "-b topic"] {
        let repo = repo(command("true"), &[]);
        repo.shell(&format!(
            "git branch bare $(git commit-tree -m Empty $(git mktree </dev/null)); git checkout -q {checkout}"
        ));
        let head = repo.commit(&[("newer", "than main\n")]);
        let (item, turn) = (stage.submit(&repo).await, stage.worker.next_job().await);
        repo.git(&["checkout", "-q", "bare"]);
        stage.worker.finish(&turn, WORK).await;
        let item =
            stage.site.items("wait", &item, &[]).await.exits(0).says(&format!(" at {}", &head[..7])).json();
        assert_eq!(repo.git(&["rev-parse", &format!("{}^", text(&item["commit"]))]), head);

        repo.git(&["checkout", "-q", if checkout == "--detach" { &head } else { "topic" }]);
        let item = stage.submit(&repo).await;
        stage.worker.work(&[]).await;
        stage.settled(&item, 1).await;
        repo.git(&["checkout", "-q", "main"]);
        stage.site.items("retry", &item, &[]).await.exits(0);
        stage.worker.work(WORK).await;
        assert_eq!(stage.settled(&item, 0).await["base_commit"], head);
    }
}

#[tokio::test]
async fn renaming_or_archiving_strands_neither_a_running_item_nor_an_open_proposal() {
    let lane = with(command("true"), json!({ "when": { "ci_failed": { "retry": 3, "then": "escalate" } } }));
    let mut forge = TestForge::create(Kind::Gitea, repo(lane, &[]).path()).await;
    let mut stage = Stage::on(&forge).await;
    let open = stage.submit_issue(&forge).await;
    stage.worker.work(WORK).await;
    let open = stage.settled(&open, 0).await;
    let (running, turn) = (stage.submit_issue(&forge).await, stage.worker.next_job().await);
    forge.rename_default_branch("trunk").await;
    forge.set(json!({ "name": format!("renamed-{}", text(&open["id"])) })).await;
    stage.worker.finish(&turn, WORK).await;
    stage.settled(&running, 0).await;

    forge.report_ci(text(&open["commit"]), "build", gantry_testkit::forges::Outcome::Failure, "").await;
    let turn = stage.worker.next_job().await;
    forge.set(json!({ "archived": true })).await;
    stage.worker.finish(&turn, &[("work", "mended\n")]).await;
    assert_has(&stage.settled(&open, 1).await["reason"], "is archived");
    let enrolled_as = text(&open["repository"]);
    let refused =
        stage.site.gantry(&["run", "--repo", enrolled_as, "--title", "More", "--format", "json"]).await;
    assert_eq!(refused.exits(1).says("is archived").json()["turns"], 0);

    // The operator now enrols it under its new name.
    forge.set(json!({ "archived": false })).await;
    stage.coordinator.kill();
    let site = stage.site.config(enrolled(&forge, json!({})));
    let _coordinator = site.start(&["coordinator"]).await;
    site.items("retry", &open, &[]).await.exits(0);
    let mended = site.items("wait", &open, &[]).await.exits(0).json();
    assert_eq!(forge.branches().await[text(&open["branch"])], mended["commit"]);
    assert_eq!(forge.pulls().await.len(), 2);
}

#[tokio::test]
async fn an_item_that_is_cancelled_before_its_push_gets_no_branch() {
    let forge = TestForge::create(Kind::GitHub, repo(command("true"), &[]).path()).await;
    let mut stage =
        Stage::new(enrolled(&forge, json!({ "poll_interval": "1h" }))["coordinator"].take()).await;
    let (item, turn) = (stage.submit_issue(&forge).await, stage.worker.next_job().await);
    let held = forge.proxy().hold_git();
    stage.worker.finish(&turn, WORK).await;
    stage.once(&item, "publishing", |it| text(&it["waiting_for"]).contains("publish")).await;
    stage.site.items("cancel", &item, &[]).await.exits(0);
    drop(held);

    // The ticket is told only once the task that was publishing has ended.
    let is_told =
        async || forge.comments(1).await.iter().any(|it| it.body.contains("cancelled")).then_some(());
    eventually("the comment", is_told).await;
    assert_eq!((forge.branches().await.len(), forge.pulls().await.len()), (1, 0));
}

#[tokio::test]
async fn a_branch_that_is_rewritten_between_two_attempts_gets_no_second_pull_request() {
    let forge = TestForge::create(Kind::GitHub, repo(command("true"), &[]).path()).await;
    let mut stage = Stage::on(&forge).await;
    let (item, turn) = (stage.submit_issue(&forge).await, stage.worker.next_job().await);
    eventually("the comment", async || forge.comments(1).await.pop()).await;
    forge.proxy().fail_next("POST", Fault::RateLimit { seconds: 3 });
    stage.worker.finish(&turn, WORK).await;
    stage.once(&item, "a failed attempt", |it| text(&it["waiting_for"]).contains("another try")).await;
    stage.coordinator.signal(Signal::STOP);
    forge.rewrite("gantry/issue-1", "git commit -q --amend -m 'In other words'").await;
    stage.coordinator.signal(Signal::CONT);

    assert_eq!(stage.settled(&item, 0).await["branch"], "gantry/issue-1");
    assert_eq!((forge.branches().await.len(), forge.pulls().await.len()), (2, 1));
}

#[tokio::test]
async fn a_retry_reads_the_ticket_as_it_is_now() {
    let lane = crate::following::lane(json!({ "checks": { "work": "test -f {label.pkg}" } }));
    let forge = TestForge::create(Kind::Gitea, repo(lane, &[]).path()).await;
    let mut stage = Stage::on(&forge).await;
    let issue = forge.open_issue(Person::Writer, "Do the work", "As first written.").await;
    forge.label(issue, "go").await;
    let item = stage.site.item_where("a call for a label", |it| text(&it["state"]) == "escalated").await;
    forge.label(issue, "pkg:dates").await;
    forge.edit_issue(Person::Writer, issue, "As corrected.").await;
    stage.site.items("retry", &item, &[]).await.exits(0);
    let task = stage.worker.next_job().await.task;
    assert!(task.contains("test -f dates") && task.contains("As corrected."), "{task}");
}

#[tokio::test]
async fn a_retry_takes_no_text_that_an_outsider_wrote_after_the_label() {
    let forge = TestForge::create(Kind::Gitea, repo(command("true"), &[]).path()).await;
    let mut stage = Stage::on(&forge).await;
    let issue = forge.open_issue(Person::Outsider, "Do the work", "As vouched for.").await;
    let item = stage.submit_ticket(&forge, issue).await;
    stage.worker.work(&[]).await;
    stage.settled(&item, 1).await;
    forge.edit_issue(Person::Outsider, issue, "Something else.").await;
    stage.site.items("retry", &item, &[]).await.exits(0);
    let task = stage.worker.next_job().await.task;
    assert!(task.contains("As vouched for.") && !task.contains("Something else."), "{task}");
    stage.site.items("log", &item, &[]).await.says("its new text is not used");
}

#[tokio::test]
async fn a_resume_under_another_vendor_gets_the_ticket_and_no_conversation() {
    let model = Model::turns(&[("touch begun", "Begun.")]).await;
    let (site, fails) = (
        site().model(&model),
        json!({ "checks": { "done": "test -f done" }, "budgets": { "max_turns": 1 } }),
    );
    let repo = repo(with(claude(), fails.clone()), &[]);
    let item = site.run(&repo, &[]).await.exits(1).json();
    repo.commit(&[(Repo::LANES, &lanes(with(json!({ "run": { "agent": { "vendor": "codex" } } }), fails)))]);
    let before = model.requests().len();
    assert_eq!(site.items("resume", &item, &[]).await.exits(1).json()["outcome"], "budget");
    assert_has(&model.requests()[before].prompt, "Mend the sample");
}

#[tokio::test]
async fn an_adopted_pull_request_that_failed_at_intake_resumes_on_its_own_branch() {
    let intake = json!([{ "github.search": "is:pr is:open label:go", "every": "1s" }]);
    let lane = json!({ "kind": "adopt", "intake": intake, "run": { "agent": { "harness": "h" } } });
    let manifest = "h/.agents/harness/plugin.json";
    let forge = TestForge::create(Kind::Gitea, repo(lane, &[(manifest, "{")]).path()).await;
    let mut stage = Stage::on(&forge).await;
    forge.push("feature", "Begin", &[("theirs", "begun\n")]).await;
    forge.label(forge.open_pull(Person::Writer, "feature", "A feature", "").await, "go").await;
    let item = stage.site.item_where("a call for help", |it| it["state"] == "escalated").await;
    forge.push("main", "Mend", &[(manifest, &crate::policy::manifest(json!({})))]).await;
    stage.site.items("resume", &item, &[]).await.exits(0);
    assert!(matches!(stage.worker.work(WORK).await.work, Some(Work::Agent(_))));
    assert_eq!(stage.settled(&item, 0).await["branch"], "feature");
    assert_eq!(Vec::from_iter(forge.branches().await.into_keys()), ["feature", "main"]);
}

#[tokio::test]
async fn a_report_that_cannot_be_stored_frees_its_slot_says_why_and_is_given_up_in_the_end() {
    let site = site().config(json!({ "coordinator": { "lease": "1s" }, "worker": { "slots": 1 } }));
    let _up = site.start(&["up"]).await;
    let repos = [(); 2].map(|()| repo(command("touch made"), &[]));
    let blobs = site.home().join("coordinator/blobs");
    let away = site.home().join("away");
    std::fs::rename(&blobs, &away).unwrap();
    std::fs::write(&blobs, "no folder").unwrap();
    let lost = site.run(&repos[0], &[]).await.exits(1).says("to be stored").json();
    assert_has(&lost["reason"], "cannot write to the blob store");

    let waits =
        [site.run(&repos[1], &["--detach"]).await.json(), site.run(&repos[1], &["--detach"]).await.json()];
    for item in &waits {
        site.item_where("a report", |it| {
            it["id"] == item["id"] && text(&it["waiting_for"]).contains("stored")
        })
        .await;
    }
    std::fs::remove_file(&blobs).and_then(|()| std::fs::rename(away, &blobs)).unwrap();
    for item in &waits {
        site.items("wait", item, &[]).await.exits(0);
        assert_eq!(site.log(item, "turn_start").await.len(), 1);
    }
}

#[tokio::test]
async fn a_damaged_mirror_is_fetched_again() {
    let (site, repo) = (site(), repo(command("cp README.md copy"), &[]).bare_clone());
    let run = ["run", "--repo", &format!("file://{}", repo.name()), "--title", "Copy it"];
    let mirrors = site.home().join("coordinator/mirrors");
    let objects = "find . -path './drafts' -prune -o -path '*/objects/*' -type f -print";
    for is_standing in [false, true] {
        let _up = futures::future::OptionFuture::from(is_standing.then(|| site.start(&["up"]))).await;
        site.gantry(&run).await.exits(0);
        for damage in [
            format!("for file in $({objects}); do chmod u+w $file; echo damaged > $file; done"),
            format!("{objects} | xargs rm -f"),
            "rm */HEAD".into(),
            "rm -r *".into(),
        ] {
            repo.shell(&format!("cd {}; {damage}", mirrors.display()));
            site.gantry(&run).await.exits(0);
        }
    }
}

#[tokio::test]
async fn a_tag_that_moves_during_a_turn_changes_no_checks_image() {
    let tag = format!("gantry/test-moving:{}", std::process::id());
    let docker = |args: &[&str]| gantry_testkit::output_of(std::process::Command::new("docker").args(args));
    docker(&["tag", BUSYBOX, &tag]);
    let model = Model::start(|_| Reply::text("Done.").hang()).await;
    let lane = with(
        scripted(&format!("{}; touch made", crate::providers::ASK)),
        json!({ "run": { "image": tag }, "checks": { "same": "test ! -e /opt/gantry/agents" } }),
    );
    let (site, repo) = (site().model(&model), repo(lane, &[]));
    let moving = async {
        model.wait_for(|_| true).await;
        docker(&["tag", "gantry/agent", &tag]);
        model.release();
    };
    let (run, ()) = tokio::join!(site.run(&repo, &[]), moving);
    docker(&["rmi", &tag]);
    assert_eq!(run.exits(0).json()["turns"], 1);
}

#[tokio::test]
async fn a_run_that_loses_its_terminal_or_is_killed_leaves_nothing_for_the_next_one_to_push() {
    for (signal, left_as) in [(Signal::HUP, "closed"), (Signal::KILL, "ready")] {
        let model = Model::start(|_| Reply::text("Done.").hang()).await;
        let script = format!("if told 'The first'; then {}; fi; touch made", crate::providers::ASK);
        let (site, first) =
            (site().model(&model), repo(with(scripted(&script), json!({ "concurrency": 1 })), &[]));
        let mut run = Process::spawn(site.command(&["run", "--repo", first.name(), "--title", "The first"]));
        model.wait_for(|_| true).await;
        run.signal(signal);
        run.exit_code().await;
        model.release();

        let next = site.run(&first, &[]).await.exits(0);
        assert_eq!(next.stderr.contains("\"The first\", is unfinished"), left_as == "ready", "{next:?}");
        let left = site.list().await.remove(1);
        assert_eq!((text(&left["state"]), model.requests().len(), first.proposals().len()), (left_as, 1, 1));
        site.items("wait", &left, &[]).await.exits(i32::from(left_as == "closed"));
    }
}

#[tokio::test]
async fn an_item_that_nobody_comes_back_to_keeps_only_its_change() {
    let site = site();
    let _up = site.start(&["up"]).await;
    let lane = with(
        command("echo a-long-output; test -f made || { touch made; exit 3; }"),
        json!({ "retention": "1s" }),
    );
    let repo = repo(lane, &[]);
    let item = site.run(&repo, &[]).await.exits(1).json();
    let blobs = format!("cat {}/coordinator/blobs/*/*-*", site.home().display());
    eventually("the output to go", async || (!repo.shell(&blobs).contains("a-long-output")).then_some(()))
        .await;
    site.items("diff", &item, &[]).await.exits(0).says("made");
    site.items("resume", &item, &[]).await.exits(0);
    eventually("the proposal", async || repo.proposals().pop()).await;
}
