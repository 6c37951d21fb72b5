//! What a model's tokens cost: the operator's prices, and else the table that `make prices` generates.

use std::sync::LazyLock;

use gantry_proto::v1::Price;
use regex::RegexSet;
use serde::Deserialize;

use super::dialect::meter::Tokens;

/// Millionths of a dollar per million tokens, for a prompt of more than `above` tokens.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
pub struct Rates {
    above: u64,
    input: u64,
    output: u64,
    cache_read: u64,
    cache_write: u64,
    cache_write_1h: u64,
}

#[derive(Deserialize)]
struct Table {
    models: Vec<Model>,
}

#[derive(Deserialize)]
struct Model {
    /// A regular expression.
    names: String,
    tiers: Vec<Rates>,
}

static SHIPPED: LazyLock<(RegexSet, Vec<Model>)> = LazyLock::new(|| {
    let Table { models } = serde_json::from_str(include_str!("prices.json")).expect("the table is generated");
    (RegexSet::new(models.iter().map(|model| &model.names)).expect("its patterns are valid"), models)
});

/// The rates of one request, unless its model has no price.
pub fn rates(operator: &[Price], model: &str, prompt_tokens: u64) -> Option<Rates> {
    let matching = operator.iter().filter(|price| super::matches(&price.model, model));
    let shipped = shipped(model, prompt_tokens);
    let Some(price) = matching.max_by_key(|price| (price.model == model, price.model.len())) else {
        return shipped;
    };
    let in_proportion = |rate: fn(Rates) -> u64| {
        let scaled = shipped.and_then(|usual| price.input.checked_mul(rate(usual))?.checked_div(usual.input));
        scaled.unwrap_or(price.input)
    };
    let cache_write = price.cache_write.unwrap_or_else(|| in_proportion(|usual| usual.cache_write));
    let has_dearer_hour = shipped.is_some_and(|usual| usual.cache_write_1h > usual.cache_write);
    Some(Rates {
        above: 0,
        input: price.input,
        output: price.output,
        cache_read: price.cache_read.unwrap_or_else(|| in_proportion(|usual| usual.cache_read)),
        cache_write,
        cache_write_1h: if has_dearer_hour {
            in_proportion(|usual| usual.cache_write_1h)
        } else {
            cache_write
        },
    })
}

fn shipped(model: &str, prompt_tokens: u64) -> Option<Rates> {
    // A proxy's name for a model may start with its provider's, as in `anthropic/claude-opus-5-6`.
    let (name, (names, models)) = (model.rsplit('/').next()?.to_lowercase(), &*SHIPPED);
    let tiers = &models[names.matches(&name).iter().next()?].tiers;
    tiers.iter().rfind(|tier| prompt_tokens > tier.above).or(tiers.first()).copied()
}

impl Rates {
    /// In millionths of a millionth of a dollar, so that sums round once.
    pub fn exact_cost(self, tokens: Tokens) -> u128 {
        let for_an_hour = tokens.cache_write_1h.min(tokens.cache_write);
        let parts = [
            (tokens.input, self.input),
            (tokens.output, self.output),
            (tokens.cache_read, self.cache_read),
            (tokens.cache_write - for_an_hour, self.cache_write),
            (for_an_hour, self.cache_write_1h),
        ];
        parts.iter().fold(0, |sum, &(count, rate)| sum.saturating_add(u128::from(count) * u128::from(rate)))
    }

    /// The most that a request of this size can cost, in the same unit.
    pub fn worst_cost(self, input: u64, output: u64) -> u128 {
        let dearest = self.input.max(self.cache_write).max(self.cache_write_1h);
        Self { input: dearest, ..self }.exact_cost(Tokens { input, output, ..Tokens::default() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The figures are those of `genai_prices.calc_price`.
    #[test]
    fn a_request_costs_what_its_provider_charges() {
        let tokens = |input, cache_read, cache_write, cache_write_1h| Tokens {
            input,
            output: 1000,
            cache_read,
            cache_write,
            cache_write_1h,
        };
        let half_price =
            Price { model: "claude-*".into(), input: 2_000_000, output: 10_000_000, ..Price::default() };
        for (operator, model, tokens, micros) in [
            (None, "claude-opus-5-6", tokens(1000, 100_000, 10_000, 0), Some(94_000)),
            (None, "claude-opus-5-6-20261201", tokens(1000, 100_000, 10_000, 4000), Some(106_000)),
            (None, "anthropic/Claude-Opus-5-6", tokens(1000, 0, 0, 0), Some(24_000)),
            (None, "gpt-6.2-sol", tokens(2000, 260_000, 10_000, 0), Some(65_000)),
            (None, "gpt-6.2-sol", tokens(3000, 260_000, 10_000, 0), Some(129_000)),
            (None, "a-local-model", tokens(1000, 0, 0, 0), None),
            (Some(half_price.clone()), "claude-opus-5-6", tokens(1000, 100_000, 10_000, 4000), Some(53_000)),
            (Some(half_price), "claude-of-our-own", tokens(1000, 1000, 1000, 500), Some(16_000)),
        ] {
            let rates = rates(operator.as_slice(), model, tokens.prompt());
            assert_eq!(rates.map(|rates| rates.exact_cost(tokens) / 1_000_000), micros, "{model} {tokens:?}");
        }
    }
}
