use axum::body::Bytes;
use gantry_testkit::forges::Fault;
use gantry_testkit::forges::Person::Writer;
use http::HeaderMap;
use secrecy::ExposeSecret;

use super::{Scene, TestKind, forges, on_both_forges};
use crate::forge::webhook::Refusal;
use crate::forge::{Error, Forge, Previous};

on_both_forges!(failures_say_what_to_do, webhooks_are_verified);

pub async fn git_can_read(forge: &dyn Forge) -> bool {
    let header = format!(
        "http.extraHeader=Authorization: {}",
        forge.git_authorization().await.unwrap().expose_secret()
    );
    let mut git = tokio::process::Command::new("git");
    git.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("GIT_TERMINAL_PROMPT", "0");
    git.args(["-c", &header, "ls-remote", &forge.clone_url()]).output().await.unwrap().status.success()
}

async fn failures_say_what_to_do(scene: Scene) {
    let Scene { people, forge } = &scene;
    let number = people.open_issue(Writer, "Title", "").await;
    assert!(matches!(forge.ticket(99).await, Err(Error::NotFound(_))));

    let token_file = people.config()["token"]["file"].as_str().unwrap().to_owned();
    std::fs::write(&token_file, "expired").unwrap();
    assert!(matches!(forge.ticket(number).await, Err(Error::Denied(_))));
    assert!(!git_can_read(&**forge).await);
    std::fs::write(&token_file, format!("\u{feff}{}\r\n", people.token())).unwrap();
    assert!(forge.ticket(number).await.is_ok() && git_can_read(&**forge).await);

    people.proxy().set_down(true);
    assert!(matches!(forge.ticket(number).await, Err(Error::Transient(_))));
    people.proxy().set_down(false);

    people.proxy().fail(0, Fault::RateLimit { seconds: 600 });
    let limited = forge.ticket(number).await;
    assert!(matches!(limited, Err(Error::RateLimited { .. })));
    let neighbour = forge.fork("other/repository").unwrap();
    assert_eq!(scene.watch(neighbour.ticket(1)).await, (limited, Vec::new()));
}

async fn webhooks_are_verified(Scene { people, forge }: Scene) {
    let (sender, mut deliveries) = tokio::sync::mpsc::unbounded_channel();
    let receive = |headers: HeaderMap, body: Bytes| async move { drop(sender.send((headers, body))) };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    people.add_webhook(&format!("http://{}/", listener.local_addr().unwrap())).await;
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(receive)).into_future());

    let number = people.open_issue(Writer, "Title", "").await;
    let registry = forges(people.config());
    let mut next = async |wanted: fn(&crate::forge::webhook::Delivery) -> bool| loop {
        let (headers, body) = deliveries.recv().await.unwrap();
        let delivery = registry.webhook(&headers, &body).unwrap();
        if wanted(&delivery) {
            break (delivery, headers, body);
        }
    };
    let (delivery, headers, body) = next(|delivery| !delivery.numbers.is_empty()).await;
    assert_eq!((delivery.repository.as_str(), delivery.numbers), (forge.name(), vec![number]));
    let head = people.branches().await["main"].clone();
    people.report_ci(&head, "test", gantry_testkit::forges::Outcome::Success, "").await;
    assert_eq!(next(|delivery| delivery.head.is_some()).await.0.head, Some(head));

    assert_eq!(registry.webhook(&headers, &body[1..]), Err(Refusal::Signature));
    let mut config = people.config();
    config["repositories"][0] = "other/repository".into();
    assert_eq!(forges(config).webhook(&headers, &body), Err(Refusal::NotEnrolled));
}

#[tokio::test]
async fn an_apps_token_is_narrowed_kept_and_renewed() {
    let scene = Scene::new(TestKind::GitHub).await;
    let people = &scene.people;
    let forge = forges(people.app_config()).get(people.name()).unwrap();
    let minted =
        || people.proxy().calls().iter().filter(|call| call.path.ends_with("/access_tokens")).count();
    let number = people.open_issue(Writer, "Title", "").await;
    let id = forge.upsert_comment(number, "item", Previous::Unknown, "One").await.unwrap();
    assert!(git_can_read(&*forge).await);
    assert_eq!(minted(), 1);

    people.expire_app_tokens();
    assert_eq!(forge.upsert_comment(number, "item", Previous::Unknown, "Two").await, Ok(id));
    assert_eq!(minted(), 2);
    assert!(
        matches!(forge.fork("no/app").unwrap().ticket(1).await, Err(Error::Denied(fix)) if fix.contains("install"))
    );
}
