//! Signed webhooks. A delivery only says where to look: the evidence is always read from the API. Pure.

use http::HeaderMap;
use ring::hmac;
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Delivery {
    /// `owner/name`.
    pub repository: String,
    /// The same when a delivery is repeated.
    pub id: String,
    /// The issues and pull requests concerned.
    pub numbers: Vec<u64>,
    /// The commit that was pushed or checked.
    pub head: Option<String>,
    pub hint: Hint,
}

/// What kind of thing happened. It only spares a look that could find nothing: Gantry's own writes come
/// back as deliveries too.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Hint {
    Closed,
    IssueChanged,
    PullOpened,
    /// Also its CI or its reviews.
    PullChanged,
    /// A comment, a run that has not finished, or a push, which a pull request announces for itself.
    Chatter,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the signature is missing or wrong; give the webhook the forge's `webhook_secret`")]
    Signature,
    #[error("the delivery has no id or is not JSON; set the webhook's content type to application/json")]
    Malformed,
    #[error("the delivery concerns no enrolled repository; add it to the forge's `repositories`")]
    NotEnrolled,
}

/// Gitea sends GitHub's headers beside its own.
pub fn verify(secret: &SecretString, headers: &HeaderMap, body: &[u8]) -> Result<Delivery, Refusal> {
    let header = |name: &str| headers.get(name)?.to_str().ok();
    let signature =
        header("x-hub-signature-256").and_then(|value| hex::decode(value.strip_prefix("sha256=")?).ok());
    let key = hmac::Key::new(hmac::HMAC_SHA256, secret.expose_secret().as_bytes());
    hmac::verify(&key, body, &signature.ok_or(Refusal::Signature)?).map_err(|_| Refusal::Signature)?;

    let id =
        header("x-github-delivery").filter(|id| (1..=128).contains(&id.len())).ok_or(Refusal::Malformed)?;
    let event: Value = serde_json::from_slice(body).map_err(|_| Refusal::Malformed)?;
    let runs = ["check_suite", "check_run", "workflow_run"].map(|run| &event[run]);
    let pulls = runs.iter().filter_map(|run| run["pull_requests"].as_array()).flatten();
    let tickets = [&event["issue"], &event["pull_request"]].into_iter().chain(pulls);
    let mut numbers: Vec<_> = tickets.filter_map(|ticket| ticket["number"].as_u64()).collect();
    numbers.dedup();
    let heads = [&event["pull_request"]["head"]["sha"], &event["sha"], &event["after"]];
    let head = runs.iter().map(|run| &run["head_sha"]).chain(heads).find_map(Value::as_str);
    let is_unfinished = event["state"] == "pending"
        || runs.iter().any(|run| run["status"].as_str().is_some_and(|status| status != "completed"));
    let is_push = event["after"].is_string() && numbers.is_empty();
    let hint = match (event["action"].as_str(), event["issue"].is_object()) {
        (Some("closed"), _) => Hint::Closed,
        _ if is_unfinished || event["comment"].is_object() || is_push => Hint::Chatter,
        (_, true) => Hint::IssueChanged,
        (Some("opened"), false) => Hint::PullOpened,
        (_, false) => Hint::PullChanged,
    };
    Ok(Delivery {
        hint,
        repository: event["repository"]["full_name"].as_str().ok_or(Refusal::NotEnrolled)?.to_owned(),
        id: id.to_owned(),
        numbers,
        head: head.map(str::to_owned),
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
        let head = Some("ec26c3e57ca3a959ca5aad62de7213c562f8c821");
        for (event, number, head) in [
            ("issues.labeled", 1, None),
            ("check_suite.completed", 2, head),
            ("pull_request.closed", 2, head),
            ("pull_request_review.submitted", 2, head),
        ] {
            let data = std::env::var("GANTRY_TEST_DATA").expect("GANTRY_TEST_DATA names the test data");
            let body = std::fs::read(format!("{data}/github-webhooks/{event}.json")).unwrap();
            let delivery = verify(&"s".into(), &signed("s", &body), &body).unwrap();
            assert_eq!(
                (delivery.repository.as_str(), delivery.id.as_str()),
                ("Codertocat/Hello-World", "d1")
            );
            assert_eq!((delivery.numbers, delivery.head.as_deref()), (vec![number], head), "{event}");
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
