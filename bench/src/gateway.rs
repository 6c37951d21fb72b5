//! The model gateway between a client and the scripted model, all in this process.

use std::sync::Arc;

use gantry_proto::v1::{Allowance, ModelGrant, Provider, Usage};
use gantry_testkit::model::{Model, Reply};
use gantry_worker::gateway::{Gateway, Ledger, Providers};
use serde_json::json;
use tokio::net::TcpListener;

use crate::measure::{megabytes, percentile, row, time};

const PLENTY: Allowance =
    Allowance { tokens: u64::MAX, cost_micros: None, default_cost_micros: None, shared: false, wait: false };

struct Generous;

#[async_trait::async_trait]
impl Ledger for Generous {
    async fn spend(
        &self,
        _: Usage,
        _: Usage,
        _: Option<gantry_proto::v1::Reservation>,
    ) -> anyhow::Result<Allowance> {
        Ok(PLENTY)
    }
}

/// The address of one job's session.
async fn session(gateway: &Gateway) -> String {
    let grant =
        ModelGrant { provider: Provider::Anthropic.into(), allowance: Some(PLENTY), ..Default::default() };
    let (session, listener) = (
        gateway.session(&grant, Arc::new(Generous)).unwrap(),
        TcpListener::bind("127.0.0.1:0").await.unwrap(),
    );
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            stream.set_nodelay(true).unwrap();
            tokio::spawn(session.clone().serve(stream));
        }
    });
    url
}

pub async fn overhead() {
    let model = Model::start(|request| {
        if request.prompt.starts_with("stall") { Reply::text("Begun.").stall() } else { Reply::text("Done.") }
    })
    .await;
    let env = model.env();
    let gateway = Gateway::new(&Providers::default(), &|name| {
        env.iter().find(|(key, _)| *key == name).map(|(_, value)| value.clone())
    })
    .unwrap();
    let client = gantry_testkit::forges::client();
    // About the size of Claude Code's first request.
    let body = |word: &str| {
        json!({ "model": "m", "max_tokens": 100, "stream": true, "messages": [{ "role": "user", "content": word.repeat(10_000) }] }).to_string()
    };
    let first_bytes = async |url: &str, body: String| {
        let mut reply = client
            .post(format!("{url}/v1/messages"))
            .body(body)
            .send()
            .await
            .unwrap()
            .error_for_status()
            .unwrap();
        reply.chunk().await.unwrap();
        reply
    };

    let streams = futures::future::join_all(
        (0..200).map(async |_| first_bytes(&session(&gateway).await, body("stall")).await),
    )
    .await;
    let memory = megabytes(std::process::id(), "VmHWM");
    model.release();
    drop(streams);

    let (urls, mut samples) = ([session(&gateway).await, model.url().to_owned()], [Vec::new(), Vec::new()]);
    for _ in 0..500 {
        for (url, samples) in urls.iter().zip(&mut samples) {
            let (body, mut reply) = (body("quick"), None);
            samples.push(time(async { reply = Some(first_bytes(url, body).await) }).await);
            reply.unwrap().bytes().await.unwrap();
        }
    }
    let [through, direct] = samples.map(|mut samples| percentile(&mut samples, 50));
    row(
        "The gateway's delay to the first byte, 50 kB request",
        format!("{:.2} ms", through - direct),
        format!("{direct:.2} ms direct"),
        "1 ms",
        through - direct < 1.0,
    );
    row(
        "200 open streams, with their clients and server",
        format!("{memory:.0} MB"),
        "",
        "100 MB",
        memory <= 100.0,
    );
}
