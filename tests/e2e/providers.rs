//! Spend under shared caps, and a provider's bad days.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::fixture::*;

/// One request to a model that has a price in the shipped table.
pub const ASK: &str = r#"wget -qO /dev/null --post-data '{"model":"claude-opus-5-6","max_tokens":10,"messages":[{"role":"user","content":"again"}]}' $ANTHROPIC_BASE_URL/v1/messages"#;

/// A model that gives `refusal` to the usual key while the flag is set.
async fn refusing(refusal: Reply) -> (Model, Arc<AtomicBool>) {
    let flag = Arc::new(AtomicBool::new(true));
    let refuses = flag.clone();
    let script =
        move |request: &model::Request| match refuses.load(Ordering::SeqCst) && request.key == model::KEY {
            true => refusal.clone(),
            false => Reply::text("Done."),
        };
    (Model::start(script).await, flag)
}

/// Any lost attempt or spent turn would end its item.
fn frugal() -> Repo {
    repo(
        with(
            scripted(&format!("{ASK}; touch made")),
            json!({ "attempts": 1, "budgets": { "max_turns": 1 } }),
        ),
        &[],
    )
}

#[tokio::test]
async fn a_known_model_has_a_cost_and_a_cap_with_no_configuration() {
    let (site, _model) = site_with_model().await;
    let _up = site.start(&["up"]).await;
    let lane = scripted(&format!("{ASK}; touch made"));
    let repo = repo(with(lane.clone(), json!({ "budgets": { "max_cost": 5.00 } })), &[]);
    // 100 tokens at $4 a million, 10 at $20, 30 at $0.20 and 20 at $5.
    assert_eq!(site.run(&repo, &[]).await.exits(0).json()["usage"]["cost_usd"], 0.000706);
    site.gantry(&["lanes", "show", &site.file("lanes.yaml", lanes(lane))]).await.exits(0).says("$25");
}

#[tokio::test]
async fn an_item_stops_at_25_dollars_by_default() {
    let (site, model) = site_with_model().await;
    let site = site.config("coordinator: { prices: { 'claude-*': { input: 100000, output: 0, cache_read: 0, cache_write: 0 } } }");
    let item = site
        .run(&repo(scripted(&format!("while {ASK}; do :; done")), &[]), &[])
        .await
        .exits(1)
        .says("max_cost")
        .json();
    assert_eq!((&item["usage"]["cost_usd"], model.requests().len()), (&json!(30.0), 3));
}

#[tokio::test]
async fn eight_slots_pass_a_daily_cap_by_one_request_and_a_raised_cap_applies_at_once() {
    crate::agents::keep_clear_of_midnight().await;
    let model = Model::start(|_| Reply::text("Done.").hang()).await;
    let price = json!({ "input": 9900, "output": 0, "cache_read": 0, "cache_write": 0 });
    let site = site()
        .model(&model)
        .config(json!({ "coordinator": { "prices": { "claude-*": price } }, "worker": { "slots": 8 } }));
    let _up = site.start(&["up"]).await;
    // No prompt has more tokens than bytes.
    let ask = ASK.replace("again", &"again ".repeat(20));
    let capped = |dollars| {
        with(
            scripted(&format!("echo asking; {ask}; touch made")),
            json!({ "budgets": { "max_daily_cost": dollars } }),
        )
    };
    let repo = repo(capped(1), &[]);
    for _ in 0..8 {
        site.run(&repo, &["--detach"]).await.exits(0);
    }
    let count =
        async |wanted: &str| site.list().await.iter().filter(|it| it.to_string().contains(wanted)).count();
    eventually("eight turns", async || (count("turn 1 on").await == 8).then_some(())).await;
    model.wait_for(|_| true).await;
    model.release();
    eventually("the rest to wait", async || {
        (count("daily budget").await + count("\"proposed\"").await == 8).then_some(())
    })
    .await;
    assert_eq!(model.requests().len(), 2);

    repo.commit(&[(Repo::LANES, &lanes(capped(100)))]);
    eventually("every proposal", async || (repo.proposals().len() == 8).then_some(())).await;
}

#[tokio::test]
async fn an_outage_is_waited_out_and_costs_nothing() {
    let (model, is_down) = refusing(Reply::error(529, &[], "Overloaded")).await;
    let (site, repo) = (site().model(&model), frugal());
    let _up = site.start(&["up"]).await;
    let mut items = Vec::new();
    for _ in 0..3 {
        items.push(site.run(&repo, &["--detach"]).await.exits(0).json());
    }
    eventually("several tries", async || (model.requests().len() >= 7).then_some(())).await;
    site.item_where("the pause", |it| {
        text(&it["waiting_for"]).contains("is down (the provider answered 529: Overloaded)")
    })
    .await;
    site.run(&crate::fixture::repo(command("touch made"), &[]), &[]).await.exits(0);
    is_down.store(false, Ordering::SeqCst);
    for item in &items {
        assert_eq!(site.items("wait", item, &[]).await.exits(0).json()["turns"], 1);
    }
}

#[tokio::test]
async fn a_limit_pauses_one_account_until_a_command_lifts_it() {
    let (model, is_limited) =
        refusing(Reply::error(429, &[("retry-after", "604800")], "Weekly limit reached")).await;
    let (site, repo) = (site().model(&model), frugal());
    let _up = site.start(&["up"]).await;
    let paused = async || {
        let item = site.run(&repo, &["--detach"]).await.exits(0).json();
        let is_paused =
            |it: &Value| it["id"] == item["id"] && text(&it["waiting_for"]).contains("Weekly limit reached");
        site.item_where("the pause", is_paused).await
    };
    let first = paused().await;
    site.gantry(&["doctor"]).await.says("Weekly limit reached");
    let listed = site.gantry(&["providers", "ls", "--format", "json"]).await.exits(0).json();
    assert_eq!((text(&listed[0]["cause"]), text(&listed[0]["upstream"])), ("rate_limit", model.url()));

    let other = crate::fixture::site().model(&model).env("ANTHROPIC_API_KEY", "sk-another-made-up-key");
    let other = other.env("GANTRY_URL", site.target().url);
    let worker = other.start(&["worker"]).await;
    site.items("wait", &first, &[]).await.exits(0);
    let name = std::fs::read_to_string(other.home().join("worker/identity")).unwrap();
    site.gantry(&["workers", "drain", &name]).await.exits(0);
    drop(worker);

    let second = paused().await;
    is_limited.store(false, Ordering::SeqCst);
    site.gantry(&["providers", "resume", "anthropic"]).await.exits(0).says("Weekly limit reached");
    site.gantry(&["providers", "ls"]).await.exits(0).says("no account is paused");
    assert_eq!(site.items("wait", &second, &[]).await.exits(0).json()["turns"], 1);
}

#[tokio::test]
async fn with_no_credit_a_run_says_so_and_its_item_can_go_on_later() {
    let (model, is_empty) =
        refusing(Reply::error(400, &[], "Your credit balance is too low to access the API.")).await;
    let (site, repo) = (site().model(&model), frugal());
    let item =
        site.run(&repo, &[]).await.exits(1).says("credit balance is too low").says("items wait").json();
    site.gantry(&["doctor"]).await.exits(1).says("credit balance is too low");
    is_empty.store(false, Ordering::SeqCst);
    assert_eq!(site.items("wait", &item, &[]).await.exits(0).json()["turns"], 1);
}

#[tokio::test]
async fn a_request_that_is_cut_by_a_cancel_counts_against_the_item_and_the_day() {
    crate::agents::keep_clear_of_midnight().await;
    let model = Model::start(|_| Reply::text("Done.").hang()).await;
    let site = site().model(&model);
    let _up = site.start(&["up"]).await;
    let repo = repo(with(scripted(ASK), json!({ "budgets": { "max_daily_tokens": 20 } })), &[]);
    let item = site.run(&repo, &["--detach"]).await.exits(0).json();
    model.wait_for(|_| true).await;
    site.items("cancel", &item, &[]).await.exits(0);
    let usage = site.items("show", &item, &[]).await.json()["usage"].take();
    assert_eq!((&usage["requests"], &usage["input_tokens"]), (&json!(1), &json!(23)));

    site.run(&repo, &["--detach"]).await.exits(0);
    site.item_where("the cap", |it| it["waiting_for"].to_string().contains("daily budget")).await;
    assert_eq!(model.requests().len(), 1);
}

#[tokio::test]
async fn a_ticket_that_alone_fails_stops_pausing_the_account_once_it_has_answered_another() {
    let is_bad = |request: &model::Request| request.prompt == "poison";
    let model = Model::start(
        move |it| if is_bad(it) { Reply::error(500, &[], "down") } else { Reply::text("Done.") },
    )
    .await;
    let site = site().model(&model);
    let _up = site.start(&["up"]).await;
    let poisoned = repo(scripted(&ASK.replace("again", "poison")), &[]);
    let bad = site.run(&poisoned, &["--detach"]).await.exits(0).json();
    site.item_where("the pause", |it| it["waiting_for"].to_string().contains("down")).await;
    site.run(&frugal(), &[]).await.exits(0);
    let failures = async || site.items("log", &bad, &[]).await.stdout.matches("will try again").count();
    let before = failures().await;
    eventually("another failure", async || (failures().await > before).then_some(())).await;
    site.gantry(&["providers", "ls"]).await.exits(0).says("no account is paused");
}
