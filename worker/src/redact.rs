//! Removes known secrets from a stream of output.

use std::ops::Range;

use memchr::memmem;
use secrecy::{ExposeSecret, SecretString};

const MARKER: &[u8] = b"[redacted]";

/// A shorter value, such as a local server's key `none`, would also match ordinary text.
const MIN_SECRET_BYTES: usize = 8;

/// Redacts one stream. The result is the same however the stream is split.
#[derive(Clone)]
pub struct Redactor {
    secrets: Vec<SecretString>,
    /// The end of the input so far, which may turn out to start a secret.
    buffered: Vec<u8>,
    /// How many of the buffered bytes the last marker already stands for.
    covered: usize,
}

impl Redactor {
    pub fn new(secrets: &[SecretString]) -> Self {
        let secrets =
            secrets.iter().filter(|s| s.expose_secret().len() >= MIN_SECRET_BYTES).cloned().collect();
        Self { secrets, buffered: Vec::new(), covered: 0 }
    }

    /// Takes the next piece, and returns what is safe to pass on.
    pub fn push(&mut self, piece: &[u8]) -> Vec<u8> {
        self.buffered.extend_from_slice(piece);
        let undecided = self.patterns().filter_map(|secret| unfinished_start(&self.buffered, secret)).min();
        self.release(undecided.unwrap_or(self.buffered.len()))
    }

    /// Ends the stream, and returns what was still buffered.
    pub fn finish(&mut self) -> Vec<u8> {
        self.release(self.buffered.len())
    }

    /// Redacts a whole text, apart from the stream.
    pub fn text(&self, text: &str) -> String {
        String::from_utf8_lossy(&self.bytes(text.as_bytes())).into_owned()
    }

    /// Redacts a whole buffer, apart from the stream.
    pub fn bytes(&self, bytes: &[u8]) -> Vec<u8> {
        Self { secrets: self.secrets.clone(), buffered: bytes.to_vec(), covered: 0 }.finish()
    }

    fn patterns(&self) -> impl Iterator<Item = &[u8]> {
        self.secrets.iter().map(|secret| secret.expose_secret().as_bytes())
    }

    /// Passes on the buffered bytes before `end`. Secrets that overlap share one marker.
    fn release(&mut self, end: usize) -> Vec<u8> {
        let mut found: Vec<_> =
            self.patterns().flat_map(|secret| occurrences(&self.buffered, secret)).collect();
        found.sort_unstable_by_key(|range| range.start);
        let mut out = Vec::with_capacity(end);
        let mut at = self.covered;
        for range in found.into_iter().take_while(|range| range.start < end) {
            if range.start >= at {
                out.extend_from_slice(&self.buffered[at..range.start]);
                out.extend_from_slice(MARKER);
            }
            at = at.max(range.end);
        }
        out.extend_from_slice(&self.buffered[at.min(end)..end]);
        self.covered = at.saturating_sub(end);
        self.buffered.drain(..end);
        out
    }
}

/// Every place where `secret` occurs, overlapping ones too.
fn occurrences<'a>(text: &'a [u8], secret: &'a [u8]) -> impl Iterator<Item = Range<usize>> + 'a {
    let finder = memmem::Finder::new(secret);
    std::iter::successors(finder.find(text), move |last| Some(last + 1 + finder.find(&text[last + 1..])?))
        .map(|start| start..start + secret.len())
}

/// Where the longest end of `text` starts that more input could complete to `secret`.
fn unfinished_start(text: &[u8], secret: &[u8]) -> Option<usize> {
    (text.len().saturating_sub(secret.len() - 1)..text.len()).find(|&at| secret.starts_with(&text[at..]))
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    fn redactor<S: AsRef<str>>(secrets: &[S]) -> Redactor {
        Redactor::new(&secrets.iter().map(|secret| secret.as_ref().into()).collect::<Vec<_>>())
    }

    #[test]
    fn replaces_whole_secrets_only() {
        let redactor = redactor(&["sk-12345678", "5678-abcd", "none", ""]);
        for (text, expected) in [
            ("a sk-12345678 b", "a [redacted] b"),
            ("sk-12345678sk-12345678", "[redacted][redacted]"),
            ("sk-12345678-abcd!", "[redacted]!"),
            ("none of sk-1234567", "none of sk-1234567"),
        ] {
            assert_eq!(redactor.text(text), expected);
        }
    }

    #[test]
    fn buffers_only_what_may_start_a_secret() {
        let mut redactor = redactor(&["sk-12345678"]);
        assert_eq!(redactor.push(b"key: sk-123"), b"key: ");
        assert_eq!(redactor.push(b"45678\n"), b"[redacted]\n");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_split_changes_the_result(secrets in vec("[xy]{8,10}", 1..6), pieces in vec("[xy]{0,12}", 0..40)) {
            let mut redactor = redactor(&secrets);
            let whole = redactor.text(&pieces.concat());
            let mut streamed: Vec<u8> = pieces.iter().flat_map(|p| redactor.push(p.as_bytes())).collect();
            streamed.extend(redactor.finish());
            prop_assert_eq!(&streamed, whole.as_bytes());
            prop_assert!(secrets.iter().all(|secret| !whole.contains(secret)));
        }
    }
}
