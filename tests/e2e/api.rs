//! The gRPC operator service.

use gantry_proto::Target;
use gantry_proto::v1::operator_client::OperatorClient;
use gantry_proto::v1::{self, submit_request};
use gantry_testkit::SimulatedWorker;
use tonic::Code;

use crate::fixture::*;

pub fn request(repo: &Repo) -> v1::SubmitRequest {
    let text = submit_request::Text { title: "Mend the sample".into(), ..Default::default() };
    v1::SubmitRequest {
        repository: repo.name().into(),
        ticket: Some(submit_request::Ticket::Text(text)),
        ..Default::default()
    }
}

/// A coordinator with no worker, on its own Redis.
pub async fn coordinator(config: Value) -> (Site, Process, Redis) {
    let redis = Redis::start().await;
    let site = site().env("GANTRY_REDIS_URL", redis.url()).config(json!({ "coordinator": config }));
    let coordinator = site.start(&["coordinator"]).await;
    (site, coordinator, redis)
}

#[tokio::test]
async fn a_key_gives_one_item_however_often_and_however_fast_it_is_sent() {
    let (site, _coordinator, _redis) = coordinator(json!({})).await;
    let repo = repo(command("true"), &[]);
    let (operator, keyed) =
        (site.operator().await, v1::SubmitRequest { idempotency_key: "build-7".into(), ..request(&repo) });
    let submit = async |request| operator.clone().submit(request).await.map(|reply| reply.into_inner().id);

    let ids = futures::future::try_join_all((0..20).map(|_| submit(keyed.clone()))).await.unwrap();
    assert!(ids.iter().all(|id| *id == ids[0]));
    assert_eq!(site.list().await.len(), 1);
    let reused = submit(v1::SubmitRequest { lane: "fix".into(), ..keyed }).await.unwrap_err();
    assert_eq!(reused.code(), Code::InvalidArgument);
}

#[tokio::test]
async fn lists_come_in_pages_and_by_state() {
    let (site, _coordinator, _redis) = coordinator(json!({})).await;
    let (repo, mut operator) = (repo(command("true"), &[]), site.operator().await);
    let mut ids = Vec::new();
    for _ in 0..5 {
        ids.push(operator.submit(request(&repo)).await.unwrap().into_inner().id);
    }
    operator.cancel(v1::ItemRequest { id: ids.remove(1) }).await.unwrap();

    let (mut listed, mut page_token) = (Vec::new(), String::new());
    for _ in 0..2 {
        let request = v1::ListRequest { states: vec![v1::State::Ready.into()], page_size: 2, page_token };
        let page = operator.list(request).await.unwrap().into_inner();
        assert!(page.items.iter().all(|item| item.waiting_for == "a worker; none is connected"));
        listed.extend(page.items.into_iter().map(|item| item.id));
        page_token = page.next_page_token;
    }
    ids.sort_by(|a, b| b.cmp(a));
    assert_eq!((listed, page_token), (ids, String::new()));
}

#[tokio::test]
async fn tcp_needs_a_token_for_everything_but_health() {
    let repo = repo(command("true"), &[]);
    let listen = ["up", "--listen", "127.0.0.1:0"];
    site().gantry(&listen).await.exits(30).says("GANTRY_TOKEN");

    let site = site().env("GANTRY_TOKEN", "a-made-up-operator-token");
    let up = site.start(&listen).await;
    let url = up.address().await;
    for token in [None, Some("wrong".into())] {
        let target = Target { url: url.clone(), token, authority: None };
        let connection = target.connect().await.unwrap();
        assert_eq!(
            OperatorClient::new(connection.clone()).submit(request(&repo)).await.unwrap_err().code(),
            Code::Unauthenticated
        );
        assert_eq!(
            SimulatedWorker::join(&target, SimulatedWorker::hello("stranger")).await.err().unwrap().code(),
            Code::Unauthenticated
        );
        let health = tonic_health::pb::HealthCheckRequest { service: "gantry.v1.Operator".into() };
        assert_eq!(
            tonic_health::pb::health_client::HealthClient::new(connection)
                .check(health)
                .await
                .unwrap()
                .into_inner()
                .status,
            1
        );
    }

    let elsewhere =
        crate::fixture::site().env("GANTRY_URL", &url).env("GANTRY_TOKEN", "a-made-up-operator-token");
    let inline = elsewhere.file("lanes.yaml", lanes(command("touch inline")));
    let item = elsewhere.run(&repo, &["--lanes", &inline]).await.exits(0).json();
    assert_eq!(repo.changes(text(&item["commit"])), ["A inline"]);

    use std::os::unix::fs::PermissionsExt;
    assert_eq!(
        std::fs::metadata(site.home().join("gantry.sock")).unwrap().permissions().mode() & 0o777,
        0o600
    );
}

#[tokio::test]
async fn reflection_lists_the_services() {
    use tonic_reflection::pb::v1::{
        ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
        server_reflection_request::MessageRequest,
    };
    let (site, _coordinator, _redis) = coordinator(json!({})).await;
    let question = ServerReflectionRequest {
        message_request: Some(MessageRequest::ListServices(String::new())),
        ..Default::default()
    };
    let mut client = ServerReflectionClient::new(site.target().connect().await.unwrap());
    let answer = client
        .server_reflection_info(futures::stream::iter([question]))
        .await
        .unwrap()
        .into_inner()
        .message()
        .await
        .unwrap();
    ["gantry.v1.Operator", "gantry.v1.Worker"]
        .iter()
        .for_each(|service| assert_has(format!("{answer:?}"), service));
}

#[tokio::test]
async fn requests_past_a_limit_are_refused() {
    let (site, _coordinator, _redis) = coordinator(json!({})).await;
    let (repo, mut operator) = (repo(command("true"), &[]), site.operator().await);
    let ticket = |title: &str, body: String| {
        Some(submit_request::Ticket::Text(submit_request::Text { title: title.into(), body, labels: vec![] }))
    };
    for (request, cause) in [
        (v1::SubmitRequest { ticket: ticket(" ", String::new()), ..request(&repo) }, "needs a title"),
        (v1::SubmitRequest { ticket: ticket("T", "x".repeat(300_000)), ..request(&repo) }, "256 KiB"),
        (v1::SubmitRequest { ticket: ticket("T", "x".repeat(5_000_000)), ..request(&repo) }, "too large"),
        (v1::SubmitRequest { criteria: vec!["works".into(); 21], ..request(&repo) }, "20 criteria"),
        (v1::SubmitRequest { lanes_yaml: "[".repeat(100_000), ..request(&repo) }, "limit"),
        (
            v1::SubmitRequest { lanes_yaml: "# comment\n".repeat(200_000), ..request(&repo) },
            "the limit is 1048576",
        ),
    ] {
        assert_has(operator.submit(request).await.unwrap_err().message(), cause);
    }
    assert!(site.list().await.is_empty());
}
