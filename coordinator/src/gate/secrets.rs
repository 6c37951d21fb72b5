//! Finds credentials by their issuers' own shapes, in any bytes. Guessing from entropy or from names such as
//! `password` would refuse too much honest work.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use bstr::ByteSlice;
use memchr::memmem;

struct Shape {
    kind: &'static str,
    prefixes: &'static [&'static str],
    alphabet: fn(&u8) -> bool,
    /// Of what follows the prefix.
    length: RangeInclusive<usize>,
}

const MAX_LENGTH: usize = 256;
const MIN_KEY_LINE: usize = 40;

const fn shape(
    kind: &'static str,
    prefixes: &'static [&'static str],
    alphabet: fn(&u8) -> bool,
    length: RangeInclusive<usize>,
) -> Shape {
    Shape { kind, prefixes, alphabet, length }
}

const PLAIN: fn(&u8) -> bool = u8::is_ascii_alphanumeric;
const CAPITALS: fn(&u8) -> bool = |byte| byte.is_ascii_uppercase() || byte.is_ascii_digit();
const URL_SAFE: fn(&u8) -> bool = |byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
const BASE64: fn(&u8) -> bool = |byte| byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'/');

static SHAPES: [Shape; 13] = [
    shape("an AWS access key", &["AKIA", "ASIA"], CAPITALS, 16..=16),
    shape("a GitHub token", &["ghp_", "gho_", "ghu_", "ghs_", "ghr_"], PLAIN, 36..=MAX_LENGTH),
    shape("a GitHub token", &["github_pat_"], URL_SAFE, 60..=MAX_LENGTH),
    shape("a GitLab token", &["glpat-"], URL_SAFE, 20..=MAX_LENGTH),
    shape("an Anthropic key", &["sk-ant-"], URL_SAFE, 32..=MAX_LENGTH),
    shape("an OpenAI key", &["sk-proj-", "sk-svcacct-", "sk-admin-"], URL_SAFE, 32..=MAX_LENGTH),
    shape("an OpenAI key", &["sk-"], PLAIN, 48..=48),
    shape("a Slack token", &["xoxb-", "xoxp-", "xapp-"], URL_SAFE, 30..=MAX_LENGTH),
    shape("a Stripe key", &["sk_live_", "rk_live_"], PLAIN, 24..=MAX_LENGTH),
    shape("a Google API key", &["AIza"], URL_SAFE, 35..=35),
    shape("an npm token", &["npm_"], PLAIN, 36..=36),
    shape("a PyPI token", &["pypi-AgE"], URL_SAFE, 50..=MAX_LENGTH),
    shape("a Hugging Face token", &["hf_"], PLAIN, 34..=34),
];

/// The identifying text of each secret in `bytes`.
pub(super) fn within(bytes: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    find(bytes).into_iter().map(|secret| secret.text)
}

/// The kind and first line of each kind of secret that `after` holds and that is not `known`.
/// `known` reads files, so it is called only once a secret has been found.
pub(super) fn added<'a, E>(
    after: &[u8],
    known: impl FnOnce() -> Result<&'a HashSet<Vec<u8>>, E>,
) -> Result<Vec<(&'static str, u32)>, E> {
    let mut found = find(after);
    if !found.is_empty() {
        let known = known()?;
        found.retain(|secret| !known.contains(&secret.text));
        found.sort_by_key(|secret| (secret.kind, secret.at));
        found.dedup_by_key(|secret| secret.kind);
    }
    let line = |at| memchr::memchr_iter(b'\n', &after[..at]).count() as u32 + 1;
    Ok(found.into_iter().map(|secret| (secret.kind, line(secret.at))).collect())
}

struct Secret {
    kind: &'static str,
    at: usize,
    text: Vec<u8>,
}

fn find(bytes: &[u8]) -> Vec<Secret> {
    let following = |start: usize, most: usize| &bytes[start..bytes.len().min(start + most)];
    let mut found = Vec::new();
    for shape in &SHAPES {
        for prefix in shape.prefixes {
            for at in memmem::find_iter(bytes, prefix).filter(|at| starts_word(&bytes[..*at])) {
                let rest = following(at + prefix.len(), MAX_LENGTH);
                let (text, rest) =
                    rest.split_at(rest.iter().take_while(|byte| (shape.alphabet)(byte)).count());
                let whole = text.len() == MAX_LENGTH || !rest.first().is_some_and(PLAIN);
                if whole && shape.length.contains(&text.len()) && !is_placeholder(text) {
                    found.push(Secret { kind: shape.kind, at, text: text.into() });
                }
            }
        }
    }
    // Code that only names the header has no key material after it.
    for header in ["PRIVATE KEY-----", "PRIVATE KEY BLOCK-----"] {
        for at in memmem::find_iter(bytes, header) {
            let opens = bytes[at.saturating_sub(24)..at].contains_str("BEGIN ");
            let text =
                following(at + header.len(), 2 * MAX_LENGTH).split_str("-----").next().unwrap_or_default();
            let is_key_line = |run: &&[u8]| run.len() >= MIN_KEY_LINE && !is_placeholder(run);
            let mut lines = text.split(|byte| !BASE64(byte)).filter(is_key_line).peekable();
            if opens && lines.peek().is_some() {
                // Four lines identify a key at any indentation. The first alone may be the same in every key.
                let text = lines.take(4).flatten().copied().collect();
                found.push(Secret { kind: "a private key", at, text });
            }
        }
    }
    found
}

/// Whether a word can start after these bytes. An escape such as `\n` ends the word before it.
fn starts_word(earlier: &[u8]) -> bool {
    matches!(earlier, [.., b'\\', _]) || !earlier.last().is_some_and(PLAIN)
}

fn is_placeholder(text: &[u8]) -> bool {
    let text = text.to_ascii_lowercase();
    ["example", "placeholder", "redacted", "your-", "your_", "xxxxxxxx", "00000000"]
        .iter()
        .any(|word| text.contains_str(word))
}
