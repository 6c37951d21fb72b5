//! What a provider's failure means for the job.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use gantry_proto::v1::stop::Cause;
use http::{HeaderMap, StatusCode};
use serde_json::Value;

/// Providers' rate limits are by the minute. One that resets this soon is waited out in the turn.
const SHORT_WAIT: Duration = Duration::from_secs(65);
const MAX_RESET: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Debug, PartialEq)]
pub enum ProviderFailure {
    KeyRejected,
    /// The provider serves nothing for now. `reset` is when it said to come back.
    Unavailable {
        cause: Cause,
        detail: String,
        reset: Option<Duration>,
    },
    /// The provider refused this one request.
    Rejected(String),
}

impl ProviderFailure {
    pub fn outage(detail: String) -> Self {
        Self::Unavailable { cause: Cause::Outage, detail, reset: None }
    }

    /// `body` is already redacted.
    pub fn of(status: StatusCode, headers: &HeaderMap, body: &[u8], now: SystemTime) -> Self {
        let json: Value = serde_json::from_slice(body).unwrap_or_default();
        let (error, text) = (&json["error"], String::from_utf8_lossy(body));
        let message = error["message"].as_str().unwrap_or(&text);
        let detail = format!("the provider answered {}: {:.300}", status.as_u16(), message.trim());
        let cause = match status.as_u16() {
            401 => return Self::KeyRejected,
            code if code == 402 || is_out_of_credit(error) => Cause::NoCredit,
            _ if is_requests_fault(error) => return Self::Rejected(detail),
            429 => Cause::RateLimit,
            408 | 500 | 502.. => Cause::Outage,
            _ => return Self::Rejected(detail),
        };
        Self::Unavailable { cause, detail, reset: reset(headers, error, now).map(|it| it.min(MAX_RESET)) }
    }

    /// For an error inside an answer that began well. `detail` is already redacted.
    pub fn within_answer(error: &Value, detail: String) -> Self {
        let cause = if is_out_of_credit(error) {
            Cause::NoCredit
        } else if is_requests_fault(error) {
            return Self::Rejected(detail);
        } else if is_kind(error, "rate_limit") {
            Cause::RateLimit
        } else {
            Cause::Outage
        };
        Self::Unavailable { cause, detail, reset: None }
    }

    /// Whether trying again within the turn is pointless.
    pub fn is_lasting(&self) -> bool {
        match self {
            Self::KeyRejected | Self::Unavailable { cause: Cause::NoCredit, .. } => true,
            Self::Unavailable { reset, .. } => *reset > Some(SHORT_WAIT),
            Self::Rejected(_) => false,
        }
    }

    /// How long to wait before a rate-limited request is sent again, after `tries` of it.
    pub fn pause(&self, tries: u32) -> Option<Duration> {
        match self {
            Self::Unavailable { cause: Cause::RateLimit, reset, .. } if !self.is_lasting() => {
                Some(reset.unwrap_or(Duration::from_secs(1 << tries)))
            }
            _ => None,
        }
    }
}

fn is_kind(error: &Value, start: &str) -> bool {
    ["type", "code"].iter().any(|field| error[field].as_str().is_some_and(|kind| kind.starts_with(start)))
}

fn says(error: &Value, start: &str) -> bool {
    error["message"].as_str().is_some_and(|message| message.starts_with(start))
}

fn is_out_of_credit(error: &Value) -> bool {
    is_kind(error, "insufficient_quota")
        || is_kind(error, "billing_")
        || error["details"]["error_code"].as_str().is_some_and(|code| code.ends_with("spend_limit_reached"))
        || says(error, "Your credit balance is too low")
        || says(error, "You have reached your specified API usage limits")
}

/// OpenAI calls it a rate limit when one request is larger than a whole minute's allowance.
fn is_requests_fault(error: &Value) -> bool {
    let kinds = ["context_length_exceeded", "exceed_context_size", "invalid_"];
    says(error, "Request too large") || kinds.iter().any(|kind| is_kind(error, kind))
}

fn reset(headers: &HeaderMap, error: &Value, now: SystemTime) -> Option<Duration> {
    let text = |name| Some(headers.get(name)?.to_str().ok()?.trim());
    let number = |name| text(name)?.parse::<f64>().ok();
    let since_1970 = |time: SystemTime| Some(time.duration_since(UNIX_EPOCH).ok()?.as_secs_f64());
    let date = || since_1970(httpdate::parse_http_date(text("retry-after")?).ok()?);
    let at = date().or(number("anthropic-ratelimit-unified-reset")).or(error["resets_at"].as_f64());
    let seconds = (number("retry-after-ms").map(|ms| ms / 1000.0))
        .or(number("retry-after"))
        .or(error["resets_in_seconds"].as_f64())
        .or_else(|| Some(at? - since_1970(now)?))?;
    Duration::try_from_secs_f64(seconds).ok()
}
