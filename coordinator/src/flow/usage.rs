//! What was spent on models, and what may still be.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub cache_read_tokens: u64,
    pub cache_write_tokens: u64,
    pub requests: u32,
    pub cost_micros: u64,
    pub unpriced_requests: u32,
}

impl Usage {
    /// What a token budget counts: all but what was read from the cache.
    pub fn tokens(&self) -> u64 {
        self.input_tokens.saturating_add(self.output_tokens).saturating_add(self.cache_write_tokens)
    }

    /// Unknown if any request went to a model with no price.
    pub fn known_cost_micros(&self) -> Option<u64> {
        (self.unpriced_requests == 0).then_some(self.cost_micros)
    }

    pub fn is_zero(&self) -> bool {
        *self == Self::default()
    }

    pub fn plus(self, other: Self) -> Self {
        self.zip(other, u64::saturating_add)
    }

    pub fn minus(self, other: Self) -> Self {
        self.zip(other, u64::saturating_sub)
    }

    fn zip(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        let count = |ours: u32, theirs: u32| with(ours.into(), theirs.into()).try_into().unwrap_or(u32::MAX);
        Self {
            input_tokens: with(self.input_tokens, other.input_tokens),
            output_tokens: with(self.output_tokens, other.output_tokens),
            cache_read_tokens: with(self.cache_read_tokens, other.cache_read_tokens),
            cache_write_tokens: with(self.cache_write_tokens, other.cache_write_tokens),
            requests: count(self.requests, other.requests),
            cost_micros: with(self.cost_micros, other.cost_micros),
            unpriced_requests: count(self.unpriced_requests, other.unpriced_requests),
        }
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.requests == 0 {
            return f.write_str("no model use");
        }
        let Self { input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, .. } = self;
        write!(f, "{input_tokens} tokens in and {output_tokens} out, ")?;
        write!(f, "{cache_read_tokens} read from cache and {cache_write_tokens} written, ")?;
        match self.known_cost_micros() {
            Some(micros) => write!(f, "${:.4}", micros as f64 / 1e6),
            None => f.write_str("cost unknown"),
        }
    }
}

/// What is left under a pair of caps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allowance {
    pub tokens: u64,
    pub cost_micros: Option<u64>,
}

impl Allowance {
    /// `None` with neither cap.
    pub fn of_caps(tokens: Option<u64>, cost_micros: Option<u64>) -> Option<Self> {
        tokens.or(cost_micros).map(|_| Self { tokens: tokens.unwrap_or(u64::MAX), cost_micros })
    }

    pub fn after(self, spent: Usage) -> Self {
        Self {
            tokens: self.tokens.saturating_sub(spent.tokens()),
            cost_micros: self.cost_micros.map(|cap| cap.saturating_sub(spent.cost_micros)),
        }
    }

    pub fn tighter(self, other: Self) -> Self {
        Self {
            tokens: self.tokens.min(other.tokens),
            cost_micros: self.cost_micros.into_iter().chain(other.cost_micros).min(),
        }
    }

    /// The name of a cap that has nothing left.
    pub fn exhausted(self) -> Option<&'static str> {
        match self {
            Self { tokens: 0, .. } => Some("tokens"),
            Self { cost_micros: Some(0), .. } => Some("cost"),
            _ => None,
        }
    }
}
