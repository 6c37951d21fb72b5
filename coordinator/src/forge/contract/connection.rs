use axum::body::Bytes;
use gantry_testkit::forges::Fault;
use gantry_testkit::forges::Person::Writer;
use http::HeaderMap;
use secrecy::ExposeSecret;

use super::{Fixture, TestKind, forges, on_both_forges};
use crate::forge::webhook::{Hint, Refusal};
use crate::forge::{CodeHost, Error, Previous};
use crate::pull::PullNumber;
use crate::ticket::TicketRef;

on_both_forges!(failures_say_what_to_do, webhooks_are_verified);

pub async fn git_can_read(forge: &dyn CodeHost) -> bool {
    let header = format!(
        "http.extraHeader=Authorization: {}",
        forge.git_authorization().await.unwrap().expose_secret()
    );
    let mut git = tokio::process::Command::new("git");
    git.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("GIT_TERMINAL_PROMPT", "0");
    git.args(["-c", &header, "ls-remote", &forge.clone_url()]).output().await.unwrap().status.success()
}

async fn failures_say_what_to_do(fixture: Fixture) {
    let Fixture { people, forge } = &fixture;
    let number = people.open_issue(Writer, "Title", "").await;
    assert!(matches!(forge.tracker.ticket(&TicketRef::issue(99)).await, Err(Error::NotFound(_))));

    let (not_a_number, calls) = fixture.watch(forge.tracker.admission(&TicketRef::issue("../1"), &[])).await;
    assert!(matches!(not_a_number, Err(Error::NotFound(_))) && calls.is_empty());

    let token_file = people.config()["token"]["file"].as_str().unwrap().to_owned();
    std::fs::write(&token_file, "expired").unwrap();
    assert!(matches!(forge.tracker.ticket(&TicketRef::issue(number)).await, Err(Error::Denied(_))));
    assert!(!git_can_read(&*forge.code).await);
    std::fs::write(&token_file, format!("\u{feff}{}\r\n", people.token())).unwrap();
    assert!(
        forge.tracker.ticket(&TicketRef::issue(number)).await.is_ok() && git_can_read(&*forge.code).await
    );

    people.proxy().set_down(true);
    assert!(matches!(forge.tracker.ticket(&TicketRef::issue(number)).await, Err(Error::Transient(_))));
    people.proxy().set_down(false);

    people.proxy().fail(0, Fault::RateLimit { seconds: 600 });
    let limited = forge.tracker.ticket(&TicketRef::issue(number)).await;
    assert!(matches!(limited, Err(Error::RateLimited { .. })));
    let neighbour = forge.code.fork("other/repository").unwrap();
    assert_eq!(fixture.watch(neighbour.pull(PullNumber(1))).await, (Err(limited.unwrap_err()), Vec::new()));
}

async fn webhooks_are_verified(Fixture { people, forge }: Fixture) {
    let (sender, mut deliveries) = tokio::sync::mpsc::unbounded_channel();
    let receive = |headers: HeaderMap, body: Bytes| async move { drop(sender.send((headers, body))) };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    people.add_webhook(&format!("http://{}/", listener.local_addr().unwrap())).await;
    let mut server = tokio::task::JoinSet::new();
    server.spawn(axum::serve(listener, axum::Router::new().fallback(receive)).into_future());

    let number = people.open_issue(Writer, "Title", "").await;
    let registry = forges(people.config());
    let mut next = async |wanted: fn(&crate::forge::webhook::Delivery) -> bool| loop {
        let (headers, body) = deliveries.recv().await.unwrap();
        let delivery = registry.webhook(&headers, &body).unwrap();
        if wanted(&delivery) {
            break (delivery, headers, body);
        }
    };
    let (delivery, headers, body) = next(|delivery| !delivery.subjects.is_empty()).await;
    assert_eq!(
        (delivery.repository.as_str(), delivery.subjects),
        (forge.code.name(), vec![TicketRef::issue(number)])
    );
    let head = people.branches().await["main"].clone();
    people.report_ci(&head, "test", gantry_testkit::forges::Outcome::Success, "").await;
    assert_eq!(next(|delivery| delivery.head.is_some()).await.0.head, head.parse().ok());
    people.push("work", "Change", &[("a", "a")]).await;
    let pull = TicketRef::Pull(PullNumber(people.open_pull(Writer, "work", "Title", "").await));
    let (delivery, ..) = next(|delivery| delivery.hint == Hint::PullOpened).await;
    assert_eq!(delivery.subjects, [pull]);

    assert_eq!(registry.webhook(&headers, &body[1..]), Err(Refusal::Signature));
    let mut config = people.config();
    config["repositories"][0] = "other/repository".into();
    assert_eq!(forges(config).webhook(&headers, &body), Err(Refusal::NotEnrolled));
}

#[tokio::test]
async fn an_apps_token_is_narrowed_kept_and_renewed() {
    let fixture = Fixture::new(TestKind::GitHub).await;
    let people = &fixture.people;
    let forge = forges(people.app_config()).get(people.name()).unwrap();
    let minted =
        || people.proxy().calls().iter().filter(|call| call.path.ends_with("/access_tokens")).count();
    let number = people.open_issue(Writer, "Title", "").await;
    let id = forge
        .tracker
        .upsert_comment(&TicketRef::issue(number), "item", Previous::Unknown, "One")
        .await
        .unwrap();
    assert!(git_can_read(&*forge.code).await);
    assert_eq!(minted(), 1);

    people.expire_app_tokens();
    assert_eq!(
        forge.tracker.upsert_comment(&TicketRef::issue(number), "item", Previous::Unknown, "Two").await,
        Ok(id)
    );
    assert_eq!(minted(), 2);
    assert!(
        matches!(forge.code.fork("no/app").unwrap().pull(PullNumber(1)).await, Err(Error::Denied(fix)) if fix.contains("install"))
    );
}
