//! What a provider's failure means for the job.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use http::{HeaderMap, StatusCode};
use serde_json::Value;

/// A limit that resets sooner is waited out by the agent, not by the fleet.
const SHORT_WAIT: Duration = Duration::from_secs(10);
const UNSTATED_WAIT: Duration = Duration::from_secs(60);
const OUT_OF_CREDIT_WAIT: Duration = Duration::from_secs(15 * 60);
const LONGEST_WAIT: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Debug, PartialEq)]
pub enum ProviderFailure {
    KeyRejected,
    Limit {
        detail: String,
        reset: Duration,
    },
    /// The provider is down or out of reach.
    Outage(String),
    /// The provider refused this one request.
    Rejected(String),
}

impl ProviderFailure {
    /// `body` is already redacted.
    pub fn of(status: StatusCode, headers: &HeaderMap, body: &[u8], now: SystemTime) -> Self {
        let json: Value = serde_json::from_slice(body).unwrap_or_default();
        let (error, text) = (&json["error"], String::from_utf8_lossy(body));
        let message = error["message"].as_str().unwrap_or(&text);
        let detail = format!("the provider answered {}: {:.300}", status.as_u16(), message.trim());
        let limit = |reset: Duration| Self::Limit { detail: detail.clone(), reset: reset.min(LONGEST_WAIT) };
        match (status.as_u16(), reset(headers, error, now)) {
            (401, _) => Self::KeyRejected,
            (code, reset) if code == 402 || is_out_of_credit(error) => {
                limit(reset.unwrap_or(OUT_OF_CREDIT_WAIT))
            }
            (429, _) if never_fits(error) => Self::Rejected(detail),
            (429, reset) => limit(reset.unwrap_or(UNSTATED_WAIT)),
            (500.., Some(reset)) if reset > SHORT_WAIT => limit(reset),
            (400..500, _) => Self::Rejected(detail),
            _ => Self::Outage(detail),
        }
    }

    /// For an error inside an answer that began well. `detail` is already redacted.
    pub fn within_answer(error: &Value, detail: String) -> Self {
        if is_out_of_credit(error) {
            Self::Limit { detail, reset: OUT_OF_CREDIT_WAIT }
        } else if never_fits(error) {
            Self::Rejected(detail)
        } else if is_limit(error) {
            Self::Limit { detail, reset: SHORT_WAIT }
        } else {
            Self::Outage(detail)
        }
    }

    /// Whether trying again within the turn is pointless.
    pub fn is_lasting(&self) -> bool {
        match self {
            Self::KeyRejected => true,
            Self::Limit { reset, .. } => *reset > SHORT_WAIT,
            Self::Outage(_) | Self::Rejected(_) => false,
        }
    }
}

fn is_kind(error: &Value, start: &str) -> bool {
    ["type", "code"].iter().any(|field| error[field].as_str().is_some_and(|kind| kind.starts_with(start)))
}

fn says(error: &Value, start: &str) -> bool {
    error["message"].as_str().is_some_and(|message| message.starts_with(start))
}

pub fn is_limit(error: &Value) -> bool {
    is_kind(error, "rate_limit") || is_out_of_credit(error)
}

fn is_out_of_credit(error: &Value) -> bool {
    is_kind(error, "insufficient_quota")
        || says(error, "Your credit balance is too low")
        || says(error, "You have reached your specified API usage limits")
}

/// OpenAI calls it a rate limit when one request is larger than a whole minute's allowance.
fn never_fits(error: &Value) -> bool {
    says(error, "Request too large")
}

fn reset(headers: &HeaderMap, error: &Value, now: SystemTime) -> Option<Duration> {
    let header = |name| headers.get(name)?.to_str().ok()?.trim().parse::<f64>().ok();
    let now = now.duration_since(UNIX_EPOCH).ok()?.as_secs_f64();
    let seconds = header("retry-after").or(error["resets_in_seconds"].as_f64()).or_else(|| {
        Some(header("anthropic-ratelimit-unified-reset").or(error["resets_at"].as_f64())? - now)
    })?;
    Duration::try_from_secs_f64(seconds).ok()
}
