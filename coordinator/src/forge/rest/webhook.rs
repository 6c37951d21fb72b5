//! Reads a webhook in GitHub's format, which Gitea sends too. Pure.

use http::HeaderMap;
use ring::hmac;
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;

use super::comments;
use crate::forge::webhook::{Delivery, Hint, Refusal};
use crate::forge::wire;
use crate::pull::PullNumber;
use crate::ticket::TicketRef;

const MAX_ID_BYTES: usize = 128;

pub fn verify(secret: &SecretString, headers: &HeaderMap, body: &[u8]) -> Result<Delivery, Refusal> {
    let header = |name: &str| headers.get(name)?.to_str().ok();
    let signature =
        header("x-hub-signature-256").and_then(|value| hex::decode(value.strip_prefix("sha256=")?).ok());
    let key = hmac::Key::new(hmac::HMAC_SHA256, secret.expose_secret().as_bytes());
    hmac::verify(&key, body, &signature.ok_or(Refusal::Signature)?).map_err(|_| Refusal::Signature)?;

    let id = header("x-github-delivery")
        .filter(|id| (1..=MAX_ID_BYTES).contains(&id.len()))
        .ok_or(Refusal::Malformed)?;
    let event: Value = serde_json::from_slice(body).map_err(|_| Refusal::Malformed)?;
    let runs = ["check_suite", "check_run", "workflow_run"].map(|run| &event[run]);
    let pulls = runs.iter().filter_map(|run| run["pull_requests"].as_array()).flatten();
    let mut subjects = Vec::from_iter(event["issue"]["number"].as_u64().map(|number| {
        // A comment on a pull request calls it an issue.
        wire::reference(number, &event["issue"]["pull_request"].as_object())
    }));
    let pulls = [&event["pull_request"]].into_iter().chain(pulls);
    subjects.extend(pulls.filter_map(|pull| Some(TicketRef::Pull(PullNumber(pull["number"].as_u64()?)))));
    subjects.dedup();
    let heads = [&event["pull_request"]["head"]["sha"], &event["sha"], &event["after"]];
    let head = runs.iter().map(|run| &run["head_sha"]).chain(heads).find_map(Value::as_str);
    let is_unfinished = event["state"] == "pending"
        || runs.iter().any(|run| run["status"].as_str().is_some_and(|status| status != "completed"));
    let is_push = event["after"].is_string() && subjects.is_empty();
    let is_own_comment = event["comment"]["body"].as_str().and_then(comments::key_in).is_some();
    let hint = match (event["action"].as_str(), event["issue"].is_object()) {
        (Some("closed"), _) => Hint::Closed,
        _ if is_unfinished || is_own_comment || is_push => Hint::Chatter,
        _ if event["comment"].is_object() => Hint::Commented,
        _ if event["review"].is_object() => Hint::Reviewed,
        (_, true) => Hint::IssueChanged,
        (Some("opened"), false) => Hint::PullOpened,
        (_, false) => Hint::PullChanged,
    };
    Ok(Delivery {
        hint,
        repository: event["repository"]["full_name"].as_str().ok_or(Refusal::NotEnrolled)?.to_owned(),
        id: id.to_owned(),
        subjects,
        head: head.and_then(|head| head.parse().ok()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn signed(secret: &str, body: &[u8]) -> HeaderMap {
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), body);
        let headers = [
            ("x-hub-signature-256", format!("sha256={}", hex::encode(tag))),
            ("x-github-delivery", "d1".into()),
        ];
        headers.into_iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
    }

    #[test]
    #[ignore = "needs GANTRY_TEST_DATA, and `make test` runs it when that is set"]
    fn githubs_examples_say_where_to_look() {
        let head = Some("ec26c3e57ca3a959ca5aad62de7213c562f8c821".parse().unwrap());
        let pull = || TicketRef::Pull(PullNumber(2));
        for (event, subject, head) in [
            ("issues.labeled", TicketRef::issue(1), None),
            ("check_suite.completed", pull(), head),
            ("pull_request.closed", pull(), head),
            ("pull_request_review.submitted", pull(), head),
        ] {
            let data = std::env::var("GANTRY_TEST_DATA").expect("GANTRY_TEST_DATA names the test data");
            let body = std::fs::read(format!("{data}/github-webhooks/{event}.json")).unwrap();
            let delivery = verify(&"s".into(), &signed("s", &body), &body).unwrap();
            assert_eq!(
                (delivery.repository.as_str(), delivery.id.as_str()),
                ("Codertocat/Hello-World", "d1")
            );
            assert_eq!((delivery.subjects, delivery.head), (vec![subject], head), "{event}");
        }
    }

    #[test]
    fn a_comment_names_the_kind_of_ticket_that_it_is_on() {
        for (issue, subject) in [
            (r#"{"number":7,"pull_request":null}"#, TicketRef::issue(7)),
            (r#"{"number":7,"pull_request":{}}"#, TicketRef::Pull(PullNumber(7))),
        ] {
            let body = format!(r#"{{"issue":{issue},"comment":{{}},"repository":{{"full_name":"a/b"}}}}"#);
            let delivery = verify(&"s".into(), &signed("s", body.as_bytes()), body.as_bytes()).unwrap();
            assert_eq!((delivery.subjects, delivery.hint), (vec![subject], Hint::Commented));
        }
    }

    #[test]
    fn anything_else_is_refused() {
        for (headers, body, refusal) in [
            (HeaderMap::new(), &b"{}"[..], Refusal::Signature),
            (signed("other", b"{}"), b"{}", Refusal::Signature),
            (signed("s", b"{}"), b"{} ", Refusal::Signature),
            (signed("s", b"payload=1"), b"payload=1", Refusal::Malformed),
            (signed("s", b"[]"), b"[]", Refusal::NotEnrolled),
        ] {
            assert_eq!(verify(&"s".into(), &headers, body), Err(refusal));
        }
    }
}
