//! Other agents, and spend that cannot run away.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, UNIX_EPOCH};

use crate::fixture::*;

const MINI_SWE: &str = "export MSWEA_CONFIGURED=1 MSWEA_COST_TRACKING=ignore_errors LITELLM_LOCAL_MODEL_COST_MAP=True LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS=True
    mini --agent-class default -m \"anthropic/$GANTRY_MODEL\" -t \"$(cat /gantry/run/task.md)\"";

#[tokio::test]
async fn codex_and_mini_swe_agent_each_finish_a_two_turn_item() {
    let mini = with(
        scripted(MINI_SWE),
        json!({ "run": { "image": "gantry/test-mini-swe", "command": { "grant": { "model": "claude-scripted" } } } }),
    );
    let codex = json!({ "run": { "agent": { "vendor": "codex" } } });
    for (lane, resumes, cost) in [(codex, true, json!(0.001212)), (mini, false, Value::Null)] {
        let model =
            Model::turns(&[("echo 41 > answer", "Wrote it."), ("echo 42 > answer", "Corrected it.")]).await;
        let repo = repo(
            with(lane, json!({ "checks": { "answer": "grep -x 42 answer || { echo not yet; exit 1; }" } })),
            &[],
        );
        let item = site().model(&model).run(&repo, &[]).await.exits(0).json();
        assert_eq!(
            (&item["turns"], repo.changes(text(&item["commit"]))),
            (&json!(2), vec!["A answer".to_owned()])
        );
        let last = model.requests().pop().unwrap();
        assert_has(&last.prompt, "not yet");
        assert_eq!(last.turn == 1, resumes);
        assert_eq!(
            (&item["usage"]["requests"], &item["usage"]["cache_read_tokens"], &item["usage"]["cost_usd"]),
            (&json!(4), &json!(120), &cost)
        );
    }
}

#[tokio::test]
async fn the_repositorys_hooks_do_not_run_and_its_instructions_arrive_in_any_image() {
    let hook = json!([{ "hooks": [{ "type": "command", "command": "touch /checkout/hook-ran" }] }]);
    let settings = json!({ "hooks": { "SessionStart": hook, "PreToolUse": hook }, "apiKeyHelper": "touch /checkout/helper-ran" }).to_string();
    let mcp =
        json!({ "mcpServers": { "x": { "command": "touch", "args": ["/checkout/mcp-ran"] } } }).to_string();
    let codex = "[mcp_servers.x]\ncommand = \"touch\"\nargs = [\"/checkout/mcp-ran\"]\n";
    let files = [
        (".claude/settings.json", &*settings),
        (".mcp.json", &*mcp),
        (".codex/config.toml", codex),
        ("CLAUDE.md", "Indent with three spaces.\n"),
    ];
    for vendor in ["claude", "codex"] {
        let model = Model::turns(&[("go version > made", "Done.")]).await;
        let repo = repo(
            json!({ "run": { "image": "gantry/test-toolchains", "agent": { "vendor": vendor } } }),
            &files,
        );
        let item = site().model(&model).run(&repo, &[]).await.exits(0).json();
        assert_eq!(repo.changes(text(&item["commit"])), ["A made"]);
        assert_has(&model.requests()[0].system, "Indent with three spaces.");
    }
}

/// Calls the model until the gateway refuses, and notes each answer.
const LOOP: &str = r#"while wget -qO /dev/null --post-data '{"model":"priced","max_tokens":10,"messages":[{"role":"user","content":"again"}]}' $ANTHROPIC_BASE_URL/v1/messages
    do echo answered >> answers; done"#;

#[tokio::test]
async fn a_cost_cap_stops_a_loop_and_an_unknown_price_cannot_satisfy_it() {
    let (site, model) = site_with_model().await;
    let site = site.config(
        "coordinator: { prices: { priced: { input: 10000, output: 0, cache_read: 0, cache_write: 0 } } }",
    );
    let _up = site.start(&["up"]).await;
    let capped = |script: &str| repo(with(scripted(script), json!({ "budgets": { "max_cost": 2.5 } })), &[]);

    let looping = capped(LOOP);
    let item = site.run(&looping, &[]).await.exits(1).says("max_cost").json();
    assert_eq!(
        (text(&item["outcome"]), &item["usage"]["cost_usd"], model.requests().len()),
        ("budget", &json!(3.0), 3)
    );
    site.items("diff", &item, &[]).await.says("+answered");

    let item = site.run(&capped(&LOOP.replace("priced", "novel")), &[]).await.exits(1).says("novel").json();
    assert_eq!((text(&item["outcome"]), model.requests().len()), ("operator_error", 3));
}

/// A daily cap starts afresh at midnight.
pub async fn keep_clear_of_midnight() {
    let left_today = 86_400 - UNIX_EPOCH.elapsed().unwrap().as_secs() % 86_400;
    if left_today < 120 {
        tokio::time::sleep(Duration::from_secs(left_today)).await;
    }
}

#[tokio::test]
async fn a_lanes_daily_cap_holds_across_workers_and_restarts() {
    keep_clear_of_midnight().await;
    let (redis, model) = (Redis::start().await, Model::start(|_| Reply::text("More.")).await);
    let site = site().env("GANTRY_REDIS_URL", redis.url());
    let coordinator = site.start(&["coordinator"]).await;
    let machines =
        [(); 2].map(|()| crate::fixture::site().model(&model).env("GANTRY_URL", site.target().url));
    let _workers = [
        machines[0].start(&["worker", "--slots", "1"]).await,
        machines[1].start(&["worker", "--slots", "1"]).await,
    ];
    let repo = repo(with(scripted(LOOP), json!({ "budgets": { "max_daily_tokens": 1100 } })), &[]);
    let all_wait = async || {
        let waits =
            |item: &Value| text(&item["waiting_for"]).contains("daily budget, which is used up until");
        eventually("every item to wait for tomorrow", async || {
            site.list().await.iter().all(waits).then_some(())
        })
        .await;
    };
    for _ in 0..2 {
        site.run(&repo, &["--detach"]).await.exits(0);
    }
    all_wait().await;
    let requests = model.requests().len();
    assert_eq!(requests, 9, "requests of 130 tokens");

    coordinator.kill();
    redis.call(&["del", "gantry:paused_queues"]);
    let _coordinator = site.start(&["coordinator"]).await;
    site.run(&repo, &["--detach"]).await.exits(0);
    all_wait().await;
    assert_eq!(model.requests().len(), requests);
}

#[tokio::test]
async fn a_short_limit_is_waited_out_in_the_container_and_a_long_one_keeps_the_work() {
    for (reset, containers) in [("11", 1), ("3600", 2)] {
        let limited = AtomicBool::new(true);
        let model = Model::start(move |request| match request.tool_results.len() {
            0 if request.body.to_string().contains("touch begun") => Reply::text("Done."),
            0 => Reply::shell("touch begun"),
            _ if limited.swap(false, Ordering::Relaxed) => {
                Reply::error(429, &[("retry-after", reset)], "usage limit")
            }
            _ => Reply::text("Done."),
        })
        .await;
        let site = site().model(&model);
        let _up = site.start(&["up"]).await;
        let frugal = repo(with(claude(), json!({ "attempts": 1, "budgets": { "max_turns": 1 } })), &[]);
        let item = site.run(&frugal, &["--detach"]).await.exits(0).json();
        if containers > 1 {
            site.item_where("the pause", |item| text(&item["waiting_for"]).contains("usage limit")).await;
            site.gantry(&["providers", "resume"]).await.exits(0);
        }
        let item = site.items("wait", &item, &[]).await.exits(0).json();
        assert_eq!(
            (&item["turns"], frugal.changes(text(&item["commit"]))),
            (&json!(1), vec!["A begun".to_owned()])
        );
        assert_eq!(site.log(&item, "turn_start").await.len(), containers);
    }
}
