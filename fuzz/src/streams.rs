//! What a provider answers. Input: a route, a framing, a piece size, a status, then the answer.

use std::time::{Duration, UNIX_EPOCH};

use gantry_worker::gateway::dialect::{
    Route,
    failure::ProviderFailure,
    meter::{Framing, Meter, Prompt, Tokens},
    request::Call,
};
use http::{HeaderMap, HeaderValue, StatusCode};
use serde_json::Value;

use crate::{PIECE_SIZES, choose};

const MAX_DETAIL_BYTES: usize = 1300;
const MAX_RESET: Duration = Duration::from_secs(7 * 24 * 3600);

pub fn check(mut input: &[u8]) {
    let route = choose(&mut input, &[Route::Messages, Route::Responses, Route::Chat]);
    let framing = choose(&mut input, &[Framing::EventStream, Framing::Json]);
    let piece_size = choose(&mut input, &PIECE_SIZES);
    let status = StatusCode::from_u16(choose(&mut input, &[200, 400, 402, 429, 503])).unwrap();
    if !status.is_success() {
        return check_failure(status, input);
    }
    let hide_usage = route == Route::Chat;
    let call = Call { route, model: "m".into(), body_bytes: 400, max_output: 100, hide_usage };
    let whole = meter(&call, framing, [input]);
    assert_eq!(
        meter(&call, framing, input.chunks(piece_size)),
        whole,
        "cutting the answer changed its reading"
    );

    let (shown, tokens, error) = whole;
    if hide_usage && framing == Framing::EventStream {
        check_hidden(input, &shown);
    } else {
        assert_eq!(shown, input, "the answer was altered");
    }
    let says = |word: &str| input.windows(word.len()).any(|window| window == word.as_bytes());
    if error.is_none() && !says("usage") && !says("\\u") && !says("[") {
        assert!(tokens.prompt() > 0, "an answer with no count and no error was free");
    }
    if let Some(error) = error {
        assert_ne!(ProviderFailure::within_answer(&error, String::new()), ProviderFailure::KeyRejected);
    }
}

fn meter<'a>(
    call: &Call,
    framing: Framing,
    pieces: impl IntoIterator<Item = &'a [u8]>,
) -> (Vec<u8>, Tokens, Option<Value>) {
    let mut meter = Meter::new(call, framing, Prompt::default());
    let shown = pieces.into_iter().flat_map(|piece| meter.push(piece.to_vec().into())).collect();
    let (tokens, error) = meter.finish();
    (shown, tokens, error)
}

/// The client gets every finished line in order, except chunks that have only the usage that it did not ask for.
fn check_hidden(answer: &[u8], mut shown: &[u8]) {
    for line in answer.split_inclusive(|byte| *byte == b'\n').filter(|line| line.ends_with(b"\n")) {
        if let Some(rest) = shown.strip_prefix(line) {
            shown = rest;
        } else if let Ok(chunk) = serde_json::from_slice::<Value>(line.strip_prefix(b"data:").unwrap()) {
            assert!(!chunk["usage"].is_null() && chunk["choices"][0].is_null(), "{chunk} was hidden");
            assert!(chunk["error"].is_null(), "the error in {chunk} was hidden");
        }
    }
    assert_eq!(shown, b"", "the client got something that the provider did not send");
}

/// The answer's first line is its `retry-after` header.
fn check_failure(status: StatusCode, answer: &[u8]) {
    let (header, body) = answer.split_at(answer.iter().position(|byte| *byte == b'\n').unwrap_or(0));
    let headers =
        HeaderMap::from_iter(HeaderValue::from_bytes(header).map(|value| (http::header::RETRY_AFTER, value)));
    let failure =
        ProviderFailure::of(status, &headers, body, UNIX_EPOCH + Duration::from_secs(1_800_000_000));
    assert!(failure.pause(1).is_none() || !failure.is_lasting());
    match failure {
        ProviderFailure::KeyRejected => panic!("{status} was read as a rejected key"),
        ProviderFailure::Rejected(detail) => assert!(detail.len() <= MAX_DETAIL_BYTES),
        ProviderFailure::Unavailable { detail, reset, .. } => {
            assert!(detail.len() <= MAX_DETAIL_BYTES && reset <= Some(MAX_RESET));
        }
    }
}
