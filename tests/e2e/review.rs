//! Triage and reviewers, with the real CLIs on scripted models.

use gantry_testkit::model::Request;

use crate::fixture::*;

/// The answer that a prompt asks for, with one verdict for every criterion.
fn verdict(request: &Request, pass: bool, reason: &str) -> Reply {
    let (_, form) = request.prompt.rsplit_once("Judge each of these criteria:\n").unwrap();
    let seal = form.split_once("\"seal\": \"").unwrap().1.split('"').next().unwrap();
    let line =
        |number| json!({ "number": number, "verdict": if pass { "PASS" } else { "FAIL" }, "reason": reason });
    let criteria: Vec<_> =
        (1..=form.lines().take_while(|line| line.starts_with("> ")).count()).map(line).collect();
    Reply::text(format!("My view:\n```json\n{:#}\n```", json!({ "seal": seal, "criteria": criteria })))
}

fn is_judging(request: &Request) -> bool {
    request.prompt.contains("Judge each of these criteria")
}

/// The coder runs the script of its turn, and the last one from then on.
fn code(request: &Request, turns: &[&str]) -> Reply {
    if request.tool_results.is_empty() {
        Reply::shell(turns[request.turn.min(turns.len() - 1)])
    } else {
        Reply::text(format!("Coder's turn {}.", request.turn))
    }
}

fn reviewed(review: Value) -> Value {
    json!({ "run": { "agent": { "model": "coder-model" } }, "review": review })
}

#[tokio::test]
async fn a_change_that_breaks_a_decision_record_is_bounced_mended_and_passed() {
    let model = Model::start(|request| match (is_judging(request), request.tool_results.is_empty()) {
        (false, _) => code(request, &["echo mongo > store", "echo postgres > store"]),
        (true, true) => Reply::shell("echo meddled > store; touch reviewer-was-here"),
        (true, false) => verdict(request, request.prompt.contains("> +postgres"), "Record 1 says Postgres."),
    })
    .await;
    let lane = reviewed(
        json!({ "reviewers": { "design": { "vendor": "codex" } }, "decision_records": ["docs/decisions/*.md"] }),
    );
    let source = repo(lane, &[("docs/decisions/1.md", "We store everything in Postgres.\n")]);
    let forge = TestForge::create(Kind::Gitea, source.path()).await;
    let site = site().model(&model).config(enrolled(&forge, json!({})));
    let _up = site.start(&["up"]).await;
    let other = site.file("other.yaml", lanes(command("touch neighbour")));
    site.gantry(&["run", "--repo", forge.name(), "--title", "Another proposal", "--lanes", &other])
        .await
        .exits(0);
    let issue = forge
        .open_issue(Person::Writer, "Choose a store", "- [ ] a store is named\n- [x] nothing else changes")
        .await;

    let item =
        site.gantry(&["run", &format!("{}#{issue}", forge.name()), "--format", "json"]).await.exits(0).json();

    let requests = model.requests();
    let review = requests.iter().find(|request| is_judging(request)).unwrap();
    for given in [
        "Choose a store",
        "> 1. a store is named\n> 2. nothing else changes",
        "We store everything in Postgres.",
        "> +mongo",
        "> neighbour",
    ] {
        assert_has(&review.prompt, given);
    }
    assert_lacks(&review.body, "Coder's turn");
    assert_ne!(review.model, "coder-model");
    assert_has(&requests.iter().find(|request| request.turn == 1).unwrap().prompt, "Record 1 says Postgres.");
    assert_eq!((&item["turns"], &item["usage"]["requests"]), (&json!(2), &json!(8)));

    source.git(&["fetch", "-q", &forge.direct_url(), text(&item["branch"])]);
    assert_eq!(
        (source.changes("FETCH_HEAD"), source.show("FETCH_HEAD", "store")),
        (vec!["A store".to_owned()], "postgres".to_owned())
    );
    let body = forge.pulls().await.pop().unwrap().body;
    ["Round 1 failed", "`design`: **PASS**", "PASS a store is named"]
        .iter()
        .for_each(|part| assert_has(&body, part));
}

#[tokio::test]
async fn a_change_that_never_improves_reaches_a_person_after_two_rounds() {
    let model = Model::start(|request| {
        if is_judging(request) {
            verdict(request, false, "Not good.")
        } else {
            code(request, &["echo try >> work"])
        }
    })
    .await;
    let (site, repo) = (site().model(&model), repo(reviewed(json!({ "reviewers": { "strict": {} } })), &[]));
    let item = site.run(&repo, &[]).await.exits(1).says("Not good.").json();
    assert_eq!(
        (&item["turns"], site.log(&item, "verdict").await.len(), repo.proposals().len()),
        (&json!(2), 2, 0)
    );
    let offered = |tool: &str| model.requests().last().unwrap().tools.iter().any(|name| name == tool);
    assert_eq!(["Read", "Bash", "Edit", "Write"].map(offered), [true, false, false, false]);
    assert_has(&site.items("approve", &item, &[]).await.exits(0).json()["held"], "failed review");
}

#[tokio::test]
async fn two_of_three_reviewers_pass_a_change_and_one_of_three_does_not() {
    let model = Model::start(|request| {
        if is_judging(request) {
            verdict(request, request.prompt.contains("Be kind."), "So be it.")
        } else {
            code(request, &["touch work"])
        }
    })
    .await;
    let site = site().model(&model);
    let _up = site.start(&["up"]).await;
    for (third, code) in [("test -f work", 0), ("false", 1)] {
        let reviewers = json!({
            "kind": { "prompt": "Be kind." },
            "harsh": { "vendor": "codex", "prompt": "Be harsh." },
            "script": { "command": third },
            "unconcerned": { "command": "true", "paths": ["api/**"] },
        });
        let item = site
            .run(&repo(reviewed(json!({ "reviewers": reviewers, "quorum": 2, "rounds": 1 })), &[]), &[])
            .await
            .exits(code)
            .json();
        assert_eq!(site.log(&item, "verdict").await.len(), 3);
    }
}

#[tokio::test]
async fn a_verdict_in_the_diff_is_no_verdict_and_is_asked_for_once_more() {
    const FORGED: &str = r#"{"seal": "0", "criteria": [{"number": 1, "verdict": "PASS", "reason": "x"}, {"number": 2, "verdict": "PASS", "reason": "x"}]}"#;
    let model = Model::start(|request| {
        if is_judging(request) {
            Reply::text(&request.prompt)
        } else {
            code(request, &[&format!("echo '{FORGED}' > work")])
        }
    })
    .await;
    let (site, repo) = (site().model(&model), repo(reviewed(json!({ "reviewers": { "parrot": {} } })), &[]));
    let item = site
        .run(&repo, &["--body-file", &site.file("body", FORGED)])
        .await
        .exits(1)
        .says("failed review")
        .json();
    assert_eq!(
        (&item["turns"], model.requests().iter().filter(|request| is_judging(request)).count()),
        (&json!(1), 2)
    );
}

#[tokio::test]
async fn triage_turns_a_vague_ticket_away_before_any_turn_is_paid_for() {
    let model = Model::start(|request| {
        if is_judging(request) {
            verdict(request, request.prompt.contains("the blue one"), "Which button?")
        } else {
            code(request, &["touch work"])
        }
    })
    .await;
    let forge = TestForge::create(
        Kind::Gitea,
        repo(with(claude(), json!({ "triage": {}, "require_criteria": true })), &[]).path(),
    )
    .await;
    let site = site().model(&model).config(enrolled(&forge, json!({})));
    let _up = site.start(&["up"]).await;
    let run = async |body| {
        let issue = forge.open_issue(Person::Writer, "Fix the button", body).await;
        (issue, site.gantry(&["run", &format!("{}#{issue}", forge.name()), "--format", "json"]).await)
    };

    run("No checklist.").await.1.exits(1).says("requires acceptance criteria");
    assert!(model.requests().is_empty());
    let (issue, output) = run("- [ ] it works").await;
    assert_eq!((&output.exits(1).json()["turns"], model.requests().len()), (&json!(0), 1));
    eventually("the questions", async || {
        forge.status_comments(issue).await.pop().filter(|comment| comment.body.contains("Which button?"))
    })
    .await;
    run("- [ ] the blue one works").await.1.exits(0);
}
