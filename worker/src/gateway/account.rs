//! One job's spend, and what follows from it. No I/O happens here.

use std::collections::BTreeMap;

use gantry_proto::v1::{
    Allowance, Fault, FaultKind, ModelGrant, Price, Provider, Stop, StopKind, Usage, job_result::End,
};

use super::{failure::ProviderFailure, meter::Tokens, request::Call, settings::Names};
use crate::fault::stop;

/// After this many failures in a row the turn stops. Left alone, the CLIs retry for minutes or for ever.
const MAX_OUTAGES: u32 = 6;

#[derive(Clone, Copy, Default)]
pub struct Amount {
    tokens: u128,
    cost_micros: u128,
}

pub enum Admission {
    /// The amount is held for the call until it is released.
    Go(Amount),
    /// The calls in flight could use up the allowance.
    Wait,
    /// A cap is reached, unless the allowance grows.
    Spent(End),
    Halted(End),
}

pub struct Account {
    provider: Provider,
    prices: Vec<Price>,
    pub allowance: Allowance,
    pub usage: Usage,
    /// The cost before rounding, in millionths of `cost_micros`.
    exact_cost: u128,
    held: Amount,
    pub in_flight: usize,
    output_by_model: BTreeMap<String, u64>,
    outages: u32,
    /// Set while the latest call is one that failed.
    last_failure: Option<End>,
    pub halt: Option<End>,
}

impl Account {
    pub fn new(grant: &ModelGrant) -> Self {
        Self {
            provider: grant.provider(),
            prices: grant.prices.clone(),
            allowance: grant.allowance.unwrap_or_default(),
            usage: Usage::default(),
            exact_cost: 0,
            held: Amount::default(),
            in_flight: 0,
            output_by_model: BTreeMap::new(),
            outages: 0,
            last_failure: None,
            halt: None,
        }
    }

    /// A call starts only while the allowance covers the worst case of the others, so at most one passes a cap.
    pub fn admit(&mut self, call: &Call) -> Admission {
        let cap = self.allowance;
        let price = self.price(&call.model);
        let worst = Amount {
            tokens: u128::from(call.body_bytes) + u128::from(call.max_output),
            cost_micros: price.map_or(0, |price| {
                let input = price.input.max(price.cache_write);
                cost([(call.body_bytes, input), (call.max_output, price.output)]).div_ceil(1_000_000)
            }),
        };
        if price.is_none() && cap.cost_micros.is_some() {
            let detail = format!("a cost cap applies but {} has no price: add it to the prices", call.model);
            self.halt.get_or_insert(stop(StopKind::UnknownPrice, detail));
        }
        if let Some(end) = &self.halt {
            return Admission::Halted(end.clone());
        }
        if let Some(end) = self.past_cap(Amount::default()) {
            return Admission::Spent(end);
        }
        if self.in_flight > 0 && (cap.shared || self.past_cap(self.held).is_some()) {
            return Admission::Wait;
        }
        self.held.tokens += worst.tokens;
        self.held.cost_micros += worst.cost_micros;
        self.in_flight += 1;
        Admission::Go(worst)
    }

    fn past_cap(&self, more: Amount) -> Option<End> {
        let tokens = u128::from(self.usage.input_tokens) + u128::from(self.usage.output_tokens);
        if tokens + more.tokens >= self.allowance.tokens.into() {
            let detail = format!("the turn used {tokens} tokens, and {} were left", self.allowance.tokens);
            return Some(stop(StopKind::Tokens, detail));
        }
        let (spent, cap) = (self.usage.cost_micros, self.allowance.cost_micros?);
        (u128::from(spent) + more.cost_micros >= cap.into()).then(|| {
            let [spent, cap] = [spent, cap].map(|micros| micros as f64 / 1e6);
            stop(StopKind::Cost, format!("the turn cost ${spent:.4}, and ${cap:.4} was left"))
        })
    }

    /// Ends an admitted call.
    pub fn release(&mut self, held: Amount) {
        self.held.tokens -= held.tokens;
        self.held.cost_micros -= held.cost_micros;
        self.in_flight -= 1;
    }

    /// Notes how a call went. `tokens` is `None` when the provider did no work.
    pub fn record(&mut self, model: &str, tokens: Option<Tokens>, failure: Option<ProviderFailure>) {
        if let Some(tokens) = tokens {
            self.charge(model, tokens);
        }
        self.outages = match failure {
            Some(ProviderFailure::Outage(_) | ProviderFailure::Limit { .. }) => self.outages + 1,
            _ => 0,
        };
        let lasting =
            self.outages >= MAX_OUTAGES || failure.as_ref().is_some_and(ProviderFailure::is_lasting);
        self.last_failure = failure.map(|failure| self.end_for(failure));
        if lasting && self.halt.is_none() {
            self.halt = self.last_failure.clone();
        }
    }

    fn charge(&mut self, model: &str, tokens: Tokens) {
        let cost = self.price(model).map(|price| {
            cost([
                (tokens.input, price.input),
                (tokens.output, price.output),
                (tokens.cache_read, price.cache_read),
                (tokens.cache_write, price.cache_write),
            ])
        });
        self.exact_cost = self.exact_cost.saturating_add(cost.unwrap_or(0));
        let usage = &mut self.usage;
        usage.cost_micros = self.exact_cost.div_ceil(1_000_000).try_into().unwrap_or(u64::MAX);
        usage.requests += 1;
        usage.unpriced_requests += u32::from(cost.is_none());
        for (total, more) in [
            (&mut usage.input_tokens, tokens.input),
            (&mut usage.output_tokens, tokens.output),
            (&mut usage.cache_read_tokens, tokens.cache_read),
            (&mut usage.cache_write_tokens, tokens.cache_write),
            (self.output_by_model.entry(model.into()).or_default(), tokens.output),
        ] {
            *total = total.saturating_add(more);
        }
    }

    fn price(&self, model: &str) -> Option<&Price> {
        let matching = self.prices.iter().filter(|price| super::matches(&price.model, model));
        matching.max_by_key(|price| (price.model == model, price.model.len()))
    }

    fn end_for(&self, failure: ProviderFailure) -> End {
        match failure {
            ProviderFailure::KeyRejected => {
                let Names { setting, key_env, .. } = Names::of(self.provider);
                let detail = format!(
                    "the {setting} API rejected the key: set a valid {key_env} or key_file on the worker"
                );
                End::Fault(Fault { kind: FaultKind::Credential.into(), detail })
            }
            ProviderFailure::Limit { detail, reset } => End::Stop(Stop {
                kind: StopKind::ProviderLimit.into(),
                detail,
                retry_after_ms: reset.as_millis() as u64,
            }),
            ProviderFailure::Outage(detail) | ProviderFailure::Rejected(detail) => {
                stop(StopKind::ProviderError, detail)
            }
        }
    }

    /// If nothing else has been asked, the turn has had no model, whatever it claims.
    pub fn refused(&mut self, why: &str) {
        if self.usage.requests == 0 && self.last_failure.is_none() {
            self.last_failure =
                Some(stop(StopKind::ProviderError, format!("the gateway refused it: {why:.300}")));
        }
    }

    pub fn main_model(&self) -> String {
        let most = self.output_by_model.iter().max_by_key(|(_, output)| **output);
        most.map(|(model, _)| model.clone()).unwrap_or_default()
    }

    pub fn verdict(&self) -> Option<End> {
        self.halt.clone().or_else(|| self.last_failure.clone())
    }
}

fn cost<const N: usize>(tokens_and_rates: [(u64, u64); N]) -> u128 {
    let products = tokens_and_rates.map(|(tokens, rate)| u128::from(tokens) * u128::from(rate));
    products.into_iter().fold(0, u128::saturating_add)
}
