//! The model gateway between a client and the scripted model, all in this process.

use std::sync::Arc;

use gantry_proto::v1::{Allowance, ModelGrant, Provider};
use gantry_testkit::model::{Model, Reply};
use gantry_worker::gateway::{Gateway, Providers};
use serde_json::json;
use tokio::{net::TcpListener, task::JoinSet};

use crate::measure::{megabytes, percentile, row, time};

const PLENTY: Allowance =
    Allowance { tokens: u64::MAX, cost_micros: None, default_cost_micros: None, shared: false, wait: false };

/// Opens the gateway for one job, and returns its address. It is served for as long as `servers` lasts.
async fn open(gateway: &Gateway, servers: &mut JoinSet<()>) -> String {
    let grant =
        ModelGrant { provider: Provider::Anthropic.into(), allowance: Some(PLENTY), ..Default::default() };
    let job = gateway.open(&grant, Arc::new(PLENTY)).unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    servers.spawn(async move {
        let mut connections = JoinSet::new();
        while let Ok((stream, _)) = listener.accept().await {
            stream.set_nodelay(true).unwrap();
            connections.spawn(job.clone().serve(stream));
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

    let (mut servers, mut urls) = (JoinSet::new(), Vec::new());
    for _ in 0..200 {
        urls.push(open(&gateway, &mut servers).await);
    }
    let streams = futures::future::join_all(urls.iter().map(|url| first_bytes(url, body("stall")))).await;
    let memory = megabytes(std::process::id(), "VmHWM");
    model.release();
    drop(streams);

    let urls = [open(&gateway, &mut servers).await, model.url().to_owned()];
    let mut samples = [Vec::new(), Vec::new()];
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
