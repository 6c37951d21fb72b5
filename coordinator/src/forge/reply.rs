//! An HTTP reply from a forge, and what it means. Pure.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Error, Quota, Result};
use crate::text::inert;

/// For a rate limit that states no time. It doubles with each repeat.
const FIRST_PAUSE_SECONDS: u64 = 60;
const MAX_PAUSE_SECONDS: u64 = 3600;

#[derive(Clone)]
pub struct Reply {
    /// The method and path, for messages.
    pub request: String,
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub fn number(&self, name: &str) -> Option<u64> {
        self.header(name)?.parse().ok()
    }

    pub fn ok(&self) -> Result<&Self> {
        let error = match self.status.as_u16() {
            200..=299 => return Ok(self),
            401 | 403 => Error::Denied,
            404 | 410 => Error::NotFound,
            405 | 409 => Error::Conflict,
            408 | 500.. => Error::Transient,
            _ => Error::Invalid,
        };
        Err(error(format!("{} answered {}: {}", self.request, self.status.as_u16(), self.message())))
    }

    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.ok()?.body).map_err(|error| self.unexpected(&error))
    }

    /// The part of the body at a JSON pointer.
    pub fn json_at<T: DeserializeOwned>(&self, pointer: &str) -> Result<T> {
        let body: Value = self.json()?;
        T::deserialize(body.pointer(pointer).unwrap_or(&Value::Null)).map_err(|error| self.unexpected(&error))
    }

    /// Transient, because a proxy's sign-in or maintenance page is the usual cause.
    fn unexpected(&self, error: &serde_json::Error) -> Error {
        Error::Transient(format!("{} gave an unexpected reply: {error}", self.request))
    }

    /// The forge's own explanation of a failure.
    pub fn message(&self) -> String {
        let body: Value = serde_json::from_slice(&self.body).unwrap_or_default();
        let details = body["errors"].as_array().into_iter().flatten().map(|error| &error["message"]);
        let parts: Vec<_> =
            std::iter::once(&body["message"]).chain(details).filter_map(Value::as_str).collect();
        match parts.as_slice() {
            [] => self.status.canonical_reason().unwrap_or_default().to_owned(),
            parts => inert::title(&parts.join("; ")),
        }
    }

    /// The time on the forge's clock, or on ours if it does not say.
    pub fn date(&self) -> u64 {
        let stated = self.header("date").and_then(|date| httpdate::parse_http_date(date).ok());
        stated.unwrap_or_else(SystemTime::now).duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
    }

    /// The query of the next page. The rest of that link is never used, so it cannot lead elsewhere.
    pub fn next_query(&self) -> Option<&str> {
        let link = self.header("link")?.split('<').find(|link| link.contains("rel=\"next\""))?;
        Some(link.split_once('>')?.0.split_once('?')?.1)
    }

    pub fn quota(&self) -> Option<Quota> {
        self.header("x-ratelimit-resource").is_none_or(|resource| resource == "core").then_some(())?;
        Some(Quota {
            remaining: self.number("x-ratelimit-remaining")?,
            limit: self.number("x-ratelimit-limit")?,
        })
    }

    /// How long to stay away, if this is a rate limit that follows `strikes` others in a row.
    pub fn pause(&self, strikes: u32) -> Option<Duration> {
        let retry_after = self.number("retry-after");
        let spent = self.number("x-ratelimit-remaining") == Some(0);
        let limited = match self.status.as_u16() {
            429 => true,
            403 => retry_after.is_some() || spent || self.message().to_lowercase().contains("rate limit"),
            200 if self.request.ends_with("/graphql") => {
                self.json::<Value>().is_ok_and(|body| body["errors"][0]["type"] == "RATE_LIMITED")
            }
            _ => false,
        };
        let reset = self.number("x-ratelimit-reset").filter(|_| spent);
        let stated = || retry_after.or(reset.map(|reset| reset.saturating_sub(self.date())));
        let doubled = FIRST_PAUSE_SECONDS.saturating_mul(2_u64.saturating_pow(strikes));
        limited.then(|| Duration::from_secs(stated().unwrap_or(doubled).clamp(1, MAX_PAUSE_SECONDS)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reply(status: u16, headers: &[(&'static str, &str)], body: &'static str) -> Reply {
        Reply {
            request: "POST /graphql".into(),
            status: StatusCode::from_u16(status).unwrap(),
            headers: headers
                .iter()
                .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
                .collect(),
            body: body.into(),
        }
    }

    #[test]
    fn a_rate_limit_is_told_from_a_refusal() {
        let date = ("date", "Thu, 01 Jan 1970 00:01:40 GMT");
        let spent = [date, ("x-ratelimit-remaining", "0"), ("x-ratelimit-reset", "130")];
        for (reply, strikes, seconds) in [
            (reply(403, &spent, ""), 0, Some(30)),
            (reply(429, &[("retry-after", "7")], ""), 3, Some(7)),
            (reply(429, &[("retry-after", "99999999999")], ""), 0, Some(3600)),
            (reply(403, &[], r#"{"message":"You have exceeded a secondary rate limit"}"#), 0, Some(60)),
            (reply(429, &[], ""), 2, Some(240)),
            (reply(200, &spent, r#"{"errors":[{"type":"RATE_LIMITED"}]}"#), 0, Some(30)),
            (reply(200, &spent, "{}"), 0, None),
            (reply(403, &[], r#"{"message":"Resource not accessible by integration"}"#), 0, None),
        ] {
            assert_eq!(reply.pause(strikes), seconds.map(Duration::from_secs), "{:?}", reply.body);
        }
    }

    #[test]
    fn only_the_query_of_a_next_link_is_used() {
        let link =
            r#"<https://a.invalid/x?page=1>; rel="prev", <https://b.invalid/y?l=a,b&page=3>; rel="next""#;
        assert_eq!(reply(200, &[("link", link)], "").next_query(), Some("l=a,b&page=3"));
    }
}
