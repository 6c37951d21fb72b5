//! Statistics and the web page.

use gantry_testkit::browser::{Browser, ENTER};
use gantry_testkit::forges::client;

use crate::fixture::*;
use crate::following::Story;

/// A shell command that calls a model once.
fn ask(model: &str) -> String {
    let body = json!({ "model": model, "max_tokens": 10, "messages": [{ "role": "user", "content": "go" }] });
    format!("wget -qO /dev/null --post-data '{body}' $ANTHROPIC_BASE_URL/v1/messages")
}

/// The address and the token in the link that `gantry up` prints.
async fn link(up: &Process) -> (String, String) {
    let line = up.line_with("the board is at").await;
    let (address, token) = line.rsplit(' ').next().unwrap().split_once("/#token=").unwrap();
    (address.into(), token.into())
}

async fn fetch(up: &Process, path: &str) -> Value {
    let (address, token) = link(up).await;
    let response = client().get(format!("{address}{path}")).bearer_auth(token).send().await.unwrap();
    response.error_for_status().unwrap().json().await.unwrap()
}

#[tokio::test]
async fn statistics_count_failed_attempts_and_never_call_an_unknown_cost_zero() {
    // Each turn costs a dollar, and the gate refuses the doomed ticket's.
    let script = format!("{}; if told Doomed; then touch outside; else touch work; fi", ask("priced"));
    let lane = json!({ "pr": { "allowed_paths": ["work"] }, "budgets": { "max_turns": 1 } });
    let forge = TestForge::create(Kind::GitHub, repo(with(scripted(&script), lane), &[]).path()).await;
    let price = json!({ "input": 10_000, "output": 0, "cache_read": 0, "cache_write": 0 });
    let story = Story::on(forge, json!({ "prices": { "priced": price } })).await;
    let (site, forge) = (&story.site, &story.forge);
    let stats = async |more: &[&str]| site.gantry(&[&["stats", "--days", "2"], more].concat()).await.exits(0);
    stats(&[]).await.says("Nothing has run");

    let mut pulls = Vec::new();
    for (title, code) in [("Wanted", 0), ("Unwanted", 0), ("Doomed", 1)] {
        let run = site.gantry(&["run", "--format", "json", "--repo", forge.name(), "--title", title]).await;
        let item = run.exits(code).json();
        if code == 0 {
            pulls.push(story.pull(&item).await.number);
        }
    }
    forge.merge(pulls[0]).await;
    forge.close(pulls[1]).await;
    for state in ["done", "closed"] {
        site.item_where(state, |item| item["state"] == state).await;
    }
    site.run(&repo(scripted(&format!("{}; touch work", ask("unpriced"))), &[]), &[]).await.exits(0);

    let one = stats(&["--repo", forge.name(), "--format", "json"]).await.json();
    let seconds = &one["total"]["seconds_to_proposal"];
    assert!(seconds.as_f64().unwrap() > 0.0);
    let known = json!({
        "items": 3, "proposed": 2, "merged": 1, "declined": 1, "turns": 3, "tokens": 390, "cost_usd": 3.0,
        "cost_per_merged_usd": 3.0, "merged_per_day": 0.5, "yield": 0.5, "turns_per_item": 1.0,
        "seconds_to_proposal": seconds,
    });
    assert_eq!(one["total"], known);
    assert_eq!(one["groups"], json!([with(known, json!({ "name": format!("{}#fix", forge.name()) }))]));
    assert_has(&one["failures"], r#"{"count":1,"signature":"sig/gate/refused"}"#);

    let all = stats(&["--by", "model", "--format", "json"]).await.json();
    assert_eq!((&all["total"]["items"], &all["total"]["cost_per_merged_usd"]), (&json!(4), &Value::Null));
    assert_eq!(all["groups"][0]["name"], "anthropic default");
    assert_eq!(fetch(&story.up, "/api/stats?days=2&by=model").await["groups"], all["groups"]);
    stats(&[]).await.says("50%").says("$3.00").says("unknown").says("sig/gate/refused");
    site.gantry(&["stats", "--days", "0"]).await.exits(2);
}

#[tokio::test]
async fn the_pages_data_needs_a_token_and_is_cut_when_large() {
    let site = site();
    let up = site.start(&["up"]).await;
    let script = "seq 100000 > a-large; for n in $(seq 119); do touch file$n; done";
    let body = site.file("body", "é".repeat(10_000));
    let repo = repo(command(script), &[]);
    let item = site.run(&repo, &["--body-file", &body]).await.exits(0).json();
    let item = format!("/api/items/{}", text(&item["id"]));
    let diff = format!("{item}/diff");

    let (address, token) = link(&up).await;
    let answer = async |path: &str, token: Option<&str>| {
        let request = client().get(format!("{address}{path}"));
        let response =
            token.into_iter().fold(request, |it, token| it.bearer_auth(token)).send().await.unwrap();
        assert_has(response.headers()["content-security-policy"].to_str().unwrap(), "default-src 'none'");
        response.status().as_u16()
    };
    assert_eq!(answer("/", None).await, 200);
    for path in ["/api/board", "/api/stats", "/api/workers", &item, &diff] {
        for (token, status) in [(None, 401), (Some(""), 401), (Some("wrong"), 401), (Some(&*token), 200)] {
            assert_eq!(answer(path, token).await, status, "{path} with {token:?}");
        }
    }
    for path in ["/api/items/nonsense", "/api/stats?days=401", "/api/stats?by=colour"] {
        assert_eq!(answer(path, Some(&token)).await, 400, "{path}");
    }

    let (diff, page) = (fetch(&up, &diff).await, fetch(&up, &item).await);
    assert_eq!((&diff["cut"], text(&diff["text"]).len()), (&json!(true), 256 << 10));
    assert_has(&page["details"]["body"], "[cut: 3616 more bytes]");
    assert_has(&page["entries"], "[cut: 20 more]");
    assert_eq!(fetch(&up, &format!("{item}?skip={}", usize::MAX)).await["entries"], json!([]));
}

#[tokio::test]
async fn a_token_that_is_limited_to_one_repository_sees_nothing_of_another() {
    let site = site();
    let up = site.start(&["up"]).await;
    let [ours, theirs] = [(); 2].map(|()| repo(command("touch work"), &[]));
    let (seen, hidden) = (site.run(&ours, &[]).await.json(), site.run(&theirs, &[]).await.json());
    let created = site.gantry(&["tokens", "create", "team", "--role", "view", "--repo", ours.name()]).await;
    let (token, (address, _)) = (created.exits(0).stdout.trim().to_owned(), link(&up).await);

    let limited = crate::fixture::site().env("GANTRY_URL", &address).env("GANTRY_TOKEN", &token);
    assert_eq!(limited.gantry(&["stats", "--format", "json"]).await.exits(0).json()["total"]["items"], 1);
    let get = async |path: &str| {
        client().get(format!("{address}/api/{path}")).bearer_auth(&token).send().await.unwrap()
    };
    let board: Value = get("board").await.json().await.unwrap();
    assert_eq!((&board["proposed"]["count"], &board["proposed"]["cards"][0]["id"]), (&json!(1), &seen["id"]));
    let item = format!("items/{}", text(&hidden["id"]));
    for path in [format!("{item}/diff"), item, format!("stats?repository={}", theirs.name())] {
        assert_eq!(get(&path).await.status(), 403, "{path}");
    }
}

#[tokio::test]
async fn a_browser_follows_an_item_live_and_shows_its_text_as_text() {
    const MARKUP: &str = "<img src=x onerror=alert(1)><b>bold</b>";
    let model = Model::start(|_| Reply::text("Done.").hang()).await;
    let site = site().model(&model);
    let (up, browser) = (site.start(&["up"]).await, Browser::start().await);
    let (address, token) = link(&up).await;

    browser.open(&address).await;
    browser.shows("form", "Token").await;
    browser.open(&format!("{address}/#token={token}")).await;
    browser.shows("#running", "Nothing").await;
    assert_lacks(browser.evaluate("location.href").await, &token);

    let repo = repo(scripted(&format!("{}; echo '{MARKUP}' > work", ask("any"))), &[]);
    let title = format!("{MARKUP} \u{1b}[31mred \u{202e}backwards");
    site.gantry(&["run", "--detach", "--repo", repo.name(), "--title", &title]).await.exits(0);
    let shown = format!("{MARKUP} \u{fffd}[31mred \u{fffd}backwards");
    assert_eq!(browser.shows("#running h3", MARKUP).await, shown);
    browser.press("#running .card", ENTER).await;
    browser.shows("#state", "running").await;
    assert_eq!(browser.shows("h1", MARKUP).await, shown);
    browser.press("#timeline summary", ENTER).await;

    model.release();
    browser.shows("#state", "proposed").await;
    browser.shows("#timeline", "gate: pass").await;
    browser.shows("#diff .added", MARKUP).await;
    // The prompt that was opened is still open.
    browser.shows("#timeline details[open]", MARKUP).await;
    assert_eq!(browser.evaluate("document.querySelectorAll('main img, main b').length").await, 0);

    for (tab, selector, wanted) in
        [("#/", "#proposed", MARKUP), ("#/workers", "main", "anthropic"), ("#/stats", "#cost", "unknown")]
    {
        browser.press(&format!("nav a[href='{tab}']"), ENTER).await;
        browser.shows(selector, wanted).await;
    }
    assert_eq!(browser.errors().await, json!([]));

    browser.open(&format!("{address}/#token=wrong")).await;
    browser.shows("form", "not accepted").await;
    browser.press("form input", &format!("{token}{ENTER}")).await;
    browser.shows("#proposed", MARKUP).await;
}
