//! The gateway as an agent meets it, over HTTP and in front of the scripted model.

mod decisions;

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicUsize, Ordering},
};

use gantry_proto::v1::{Price, StopKind, Usage, job_result::End};
use gantry_testkit::model::{KEY, Model, Reply};
use serde_json::{Value, json};

use super::*;
use crate::{testing::listen, threads::spawn, wire};

const MESSAGES: &str = "/v1/messages";
const RESPONSES: &str = "/v1/responses";
const CHAT: &str = "/v1/chat/completions";

/// Fails its first calls, and then grants what it holds.
struct FlakyLedger {
    allowance: Mutex<Allowance>,
    outages: AtomicUsize,
}

#[async_trait::async_trait]
impl Ledger for FlakyLedger {
    async fn spend(&self, _: SpendRequest) -> anyhow::Result<Allowance> {
        let away = self.outages.try_update(Ordering::SeqCst, Ordering::SeqCst, |left| left.checked_sub(1));
        anyhow::ensure!(away.is_err(), "the coordinator is away");
        Ok(*self.allowance.lock().unwrap())
    }
}

struct Rig {
    model: Model,
    gateway: JobGateway,
    ledger: Arc<FlakyLedger>,
    client: reqwest::Client,
    url: String,
}

fn tokens(tokens: u64) -> Allowance {
    Allowance { tokens, ..Allowance::default() }
}

/// An answer of the scripted model costs 130 tokens, or 224 millionths of a dollar (110 and 184 from OpenAI).
async fn rig(path: &str, allowance: Allowance, reply: Reply) -> Rig {
    rig_with_key(path, allowance, reply, KEY).await
}

async fn rig_with_key(path: &str, allowance: Allowance, reply: Reply, key: &str) -> Rig {
    let model = Model::start(move |_| reply.clone()).await;
    let env = model.env();
    let env = |name: &str| env.iter().find(|(set, _)| *set == name).map(|(_, value)| value.replace(KEY, key));
    let price = Price {
        model: "m*".into(),
        input: 1_000_000,
        output: 8_100_000,
        cache_read: Some(100_000),
        cache_write: Some(2_000_000),
    };
    let grant = ModelGrant {
        provider: if path == MESSAGES { Provider::Anthropic } else { Provider::Openai }.into(),
        model: String::new(),
        allowance: Some(allowance),
        prices: vec![Price { model: "*m".into(), ..Price::default() }, price],
    };
    let ledger = Arc::new(FlakyLedger { allowance: allowance.into(), outages: 0.into() });
    let gateway = Gateway::new(&Providers::default(), &env).unwrap().open(&grant, ledger.clone()).unwrap();
    let served = gateway.clone();
    let url = format!("http://127.0.0.1:{}{path}", listen(move |stream| served.clone().serve(stream)).await);
    Rig { model, gateway, ledger, client: wire::client().no_proxy().tls_certs_only([]).build().unwrap(), url }
}

impl Rig {
    async fn post(&self, body: Value) -> reqwest::Response {
        let request = self.client.post(&self.url).bearer_auth("agent").header("x-api-key", "agent");
        request.header("cookie", "a=b").header("anthropic-version", "1").json(&body).send().await.unwrap()
    }

    async fn ask(&self) -> (u16, String) {
        let answer = self.post(json!({ "model": "m" })).await;
        (answer.status().as_u16(), answer.text().await.unwrap())
    }
}

fn kind(end: Option<End>) -> String {
    match end {
        Some(End::Stop(stop)) => format!("{:?}", stop.kind()),
        Some(End::Fault(fault)) => format!("{:?}", fault.kind()),
        other => format!("{other:?}"),
    }
}

#[tokio::test]
async fn swaps_the_key_and_counts_every_protocol() {
    for (path, cache_write_tokens, cost_micros) in [(MESSAGES, 20, 224), (RESPONSES, 0, 184), (CHAT, 0, 184)]
    {
        for stream in [false, true] {
            let rig = rig(path, tokens(1000), Reply::text("hello")).await;
            let answer = rig.post(json!({ "model": "m", "stream": stream })).await.text().await.unwrap();
            assert!(answer.contains("hello"), "{answer}");
            assert_eq!(answer.contains("_tokens"), !(path == CHAT && stream), "{answer}");
            assert_eq!(rig.gateway.finish().await, None);
            let expected = Usage {
                input_tokens: 100,
                output_tokens: 10,
                cache_read_tokens: 30,
                cache_write_tokens,
                requests: 1,
                cost_micros,
                unpriced_requests: 0,
            };
            assert_eq!((rig.gateway.usage(), rig.gateway.model()), (expected, "m".into()), "{path} {stream}");
            let seen = &rig.model.requests()[0];
            assert_eq!((seen.key.as_str(), seen.headers["anthropic-version"].as_bytes()), (KEY, &b"1"[..]));
            assert!(
                seen.headers
                    .values()
                    .all(|value| !["agent", "Bearer agent", "a=b"].iter().any(|v| value == v))
            );
            assert_eq!(seen.body["store"] == false, path == RESPONSES);
        }
    }
}

#[tokio::test]
async fn only_the_granted_inference_routes_pass() {
    let rig = rig(MESSAGES, tokens(1000), Reply::text("")).await;
    let origin = rig.url.trim_end_matches(MESSAGES);
    for (path, status) in [
        (RESPONSES, 404),
        ("/v1/files", 404),
        ("/v1/messages/batches", 404),
        ("/v1/messages/count_tokens", 200),
    ] {
        let answer = rig.client.post(format!("{origin}{path}")).json(&json!({ "model": "m" })).send().await;
        assert_eq!(answer.unwrap().status(), status, "{path}");
    }
    assert_eq!(rig.client.get(&rig.url).send().await.unwrap().status(), 404);
    assert_eq!(
        rig.post(json!({ "model": "m", "tools": [{ "type": "web_search_20250305" }] })).await.status(),
        403
    );
    assert_eq!((rig.model.requests().len(), rig.gateway.usage()), (0, Usage::default()));
    assert!(format!("{:?}", rig.gateway.finish().await).contains("web_search"));
}

#[tokio::test]
async fn streams_at_once_and_counts_after_a_hang_up() {
    let rig = rig(RESPONSES, tokens(1000), Reply::text("hello").stall()).await;
    let mut answer = rig.post(json!({ "model": "m", "stream": true })).await;
    assert!(answer.chunk().await.unwrap().unwrap().starts_with(b"event: response.created"));
    drop(answer);
    rig.model.release();
    // The allowance cannot cover two calls at once, so this one waits until the first is counted.
    rig.ask().await;
    rig.gateway.finish().await;
    assert_eq!(rig.gateway.usage().output_tokens, 20);
}

#[tokio::test]
async fn an_answer_that_is_cut_off_is_not_free() {
    for reply in [Reply::text("").stall(), Reply::text("").hang()] {
        let rig = rig(CHAT, tokens(1000), reply).await;
        let request = rig.client.post(&rig.url).json(&json!({ "model": "m", "stream": true }));
        let _answer = spawn(request.send());
        rig.model.wait_for(|_| true).await;
        assert_eq!(rig.gateway.finish().await, None);
        assert!(rig.gateway.usage().cost_micros > 0);
    }
}

#[tokio::test]
async fn parallel_requests_stop_within_one_of_a_cap() {
    let cost_cap = Allowance { cost_micros: Some(500), ..tokens(u64::MAX) };
    let shared = Allowance { shared: true, ..tokens(300) };
    for (allowance, stop) in
        [(tokens(300), StopKind::Tokens), (shared, StopKind::Tokens), (cost_cap, StopKind::Cost)]
    {
        let rig = rig(MESSAGES, allowance, Reply::text("")).await;
        let answers = futures::future::join_all((0..30).map(|_| rig.ask())).await;
        let refused =
            answers.iter().filter(|(status, body)| *status == 429 && body.contains("insufficient_quota"));
        assert_eq!((rig.model.requests().len(), refused.count()), (3, 27));
        assert_eq!(kind(Some(rig.gateway.halted().await)), format!("{stop:?}"));
    }
}

#[tokio::test]
async fn an_ample_allowance_lets_requests_overlap() {
    let rig = rig(MESSAGES, tokens(1 << 30), Reply::text("").stall()).await;
    let body = json!({ "model": "m", "stream": true });
    let answers = futures::future::join_all((0..8).map(|_| rig.post(body.clone()))).await;
    assert!(answers.iter().all(|answer| answer.status() == 200));
}

#[tokio::test]
async fn the_coordinator_has_the_last_word_even_after_an_outage() {
    let shared = Allowance { shared: true, ..tokens(1000) };
    for (granted, now, status) in [(tokens(0), tokens(1000), 200), (shared, tokens(0), 429)] {
        let rig = rig(MESSAGES, granted, Reply::text("")).await;
        *rig.ledger.allowance.lock().unwrap() = now;
        rig.ledger.outages.store(1, Ordering::SeqCst);
        assert_eq!(rig.ask().await.0, status);
    }
}

#[tokio::test]
async fn cache_writes_count_against_a_token_cap() {
    let rig = rig(MESSAGES, tokens(120), Reply::text("")).await;
    assert_eq!((rig.ask().await.0, rig.ask().await.0), (200, 429));
}

#[tokio::test]
async fn the_default_cost_cap_binds_a_priced_model_and_lets_another_through() {
    let rig =
        rig(MESSAGES, Allowance { default_cost_micros: Some(200), ..tokens(1000) }, Reply::text("")).await;
    rig.post(json!({ "model": "other" })).await.error_for_status().unwrap().text().await.unwrap();
    assert_eq!((rig.ask().await.0, rig.ask().await.0), (200, 429));
    assert_eq!(kind(rig.gateway.finish().await), "Cost");
}

#[tokio::test]
async fn an_unknown_price_is_not_zero() {
    for (cost_micros, end, unpriced) in [(None, "None", 1), (Some(1 << 30), "UnknownPrice", 0)] {
        let rig = rig(MESSAGES, Allowance { cost_micros, ..tokens(1000) }, Reply::text("")).await;
        rig.post(json!({ "model": "other" })).await.text().await.unwrap();
        assert_eq!(kind(rig.gateway.finish().await), end);
        assert_eq!(
            (rig.gateway.usage().unpriced_requests, rig.model.requests().len() as u32),
            (unpriced, unpriced)
        );
    }
}

#[tokio::test]
async fn failures_are_judged_from_outside_and_never_show_the_key() {
    for (status, retry_after, reach_the_provider, end) in [
        (401, "0", 1, "Credential"),
        (429, "3600", 1, "ProviderLimit"),
        (429, "0", 6, "ProviderLimit"),
        (529, "0", 6, "ProviderLimit"),
        (307, "0", 8, "ProviderError"),
        (400, "0", 8, "ProviderError"),
    ] {
        let headers = [("retry-after", retry_after), ("request-id", KEY), ("location", MESSAGES)];
        let rig = rig(MESSAGES, tokens(1000), Reply::error(status, &headers, format!("bad key {KEY}"))).await;
        let mut shown = String::new();
        for _ in 0..8 {
            let answer = rig.post(json!({ "model": "m" })).await;
            shown += &format!("{:?}", answer.headers());
            shown += &answer.text().await.unwrap();
        }
        let verdict = rig.gateway.finish().await;
        assert!(!format!("{shown}{verdict:?}").contains(KEY) && !shown.contains("location"), "{shown}");
        assert_eq!((rig.model.requests().len(), kind(verdict)), (reach_the_provider, end.into()), "{status}");
    }
}

#[tokio::test]
async fn an_answer_loses_a_key_but_not_a_word_that_stands_in_for_one() {
    for (key, is_kept) in [(KEY, false), ("blue-horse", false), ("placeholder", true)] {
        let rig = rig_with_key(CHAT, tokens(1000), Reply::text(format!("<input {key}>")), key).await;
        let (status, answer) = rig.ask().await;
        assert_eq!((status, answer.contains(key)), (200, is_kept), "{answer}");
    }
}
