//! One job's spend, and what follows from it. No I/O happens here.

use std::collections::BTreeMap;

use gantry_proto::v1::{
    Allowance, Fault, FaultKind, ModelGrant, Price, Reservation, Stop, StopKind, Usage, job_result::End,
};

use super::dialect::meter::{Prompt, Tokens};
use super::{Call, Dialect, dialect::failure::ProviderFailure, prices};
use crate::fault::stop;

/// After this many failures in a row the turn stops. Left alone, the CLIs retry for minutes or for ever.
const MAX_OUTAGES: u32 = 6;

/// Keeps sums of reservations from overflowing. No cap comes near it.
const MAX_RESERVED: u64 = 1 << 50;

pub enum Admission {
    /// The amount stays reserved for the call until it is released.
    Go(Reservation),
    /// The job's own calls in flight could use up the allowance.
    Wait,
    /// Other jobs' calls in flight could use up a shared allowance.
    Crowded,
    /// The ledger must be asked first, since the cap is shared or seems to be reached.
    Ask,
    Halted(End),
}

#[derive(Default)]
pub struct Account {
    prices: Vec<Price>,
    pub allowance: Allowance,
    pub usage: Usage,
    /// The cost before rounding, in millionths of `cost_micros`.
    exact_cost: u128,
    /// The calls in flight: what is reserved for each, and an estimate of its prompt.
    open: Vec<(Reservation, Usage)>,
    pub last_prompt: Prompt,
    output_by_model: BTreeMap<String, u64>,
    outages: u32,
    /// Set while the latest call is one that failed.
    last_failure: Option<End>,
    pub halt: Option<End>,
}

impl Account {
    pub fn new(grant: &ModelGrant) -> Self {
        let allowance = grant.allowance.unwrap_or_default();
        Self { prices: grant.prices.clone(), allowance, ..Self::default() }
    }

    /// The most that a call can use. No token is shorter than a byte.
    pub fn worst_case(&self, call: &Call) -> Reservation {
        let rates = prices::rates(&self.prices, &call.model, call.body_bytes);
        let cost = rates.map_or(0, |rates| rates.worst_cost(call.body_bytes, call.max_output));
        Reservation {
            tokens: call.body_bytes.saturating_add(call.max_output).min(MAX_RESERVED),
            cost_micros: micros(cost).min(MAX_RESERVED),
        }
    }

    pub fn in_flight(&self) -> usize {
        self.open.len()
    }

    fn reserved(&self) -> Reservation {
        self.open.iter().fold(Reservation::default(), |sum, (more, _)| Reservation {
            tokens: sum.tokens + more.tokens,
            cost_micros: sum.cost_micros + more.cost_micros,
        })
    }

    fn likely_prompt(&self, call: &Call) -> Usage {
        let tokens = self.last_prompt.grown_to(call);
        let cost =
            prices::rates(&self.prices, &call.model, tokens.prompt()).map(|rates| rates.exact_cost(tokens));
        Usage {
            input_tokens: tokens.input,
            cache_read_tokens: tokens.cache_read.min(MAX_RESERVED),
            cost_micros: micros(cost.unwrap_or(0)).min(MAX_RESERVED),
            requests: 1,
            unpriced_requests: u32::from(cost.is_none()),
            ..Usage::default()
        }
    }

    /// What the provider charges for the calls in flight and the `next`, even if no answer is ever read.
    pub fn owed(&self, next: Option<&Call>) -> Usage {
        let prompts =
            self.open.iter().map(|(_, prompt)| *prompt).chain(next.map(|call| self.likely_prompt(call)));
        prompts.fold(Usage::default(), |sum, more| Usage {
            input_tokens: sum.input_tokens + more.input_tokens,
            cache_read_tokens: sum.cache_read_tokens + more.cache_read_tokens,
            cost_micros: sum.cost_micros + more.cost_micros,
            requests: sum.requests + more.requests,
            unpriced_requests: sum.unpriced_requests + more.unpriced_requests,
            ..sum
        })
    }

    /// Under a shared cap a job has one reservation, and so one call at a time.
    pub fn has_reservation(&self) -> bool {
        self.allowance.shared && !self.open.is_empty()
    }

    /// A call starts only while the allowance covers the worst case of the others, so at most one passes a cap.
    /// `asked_at` is the total at which the ledger has just been asked about this call.
    pub fn admit(&mut self, call: &Call, asked_at: Option<Usage>) -> Admission {
        if self.allowance.cost_micros.is_some() && prices::rates(&self.prices, &call.model, 0).is_none() {
            let detail =
                format!("a cost cap applies but {} has no price: add it to `coordinator.prices`", call.model);
            self.halt.get_or_insert(stop(StopKind::UnknownPrice, detail));
        }
        let (spent, is_current) = (self.past_cap(Reservation::default()), asked_at == Some(self.usage));
        if self.halt.is_none() && is_current {
            self.halt = spent.clone();
        }
        if let Some(end) = &self.halt {
            return Admission::Halted(end.clone());
        } else if self.has_reservation()
            || (!self.open.is_empty() && self.past_cap(self.reserved()).is_some())
        {
            return Admission::Wait;
        } else if !is_current && (self.allowance.shared || spent.is_some()) {
            return Admission::Ask;
        } else if is_current && self.allowance.wait {
            return Admission::Crowded;
        }
        let worst = self.worst_case(call);
        self.open.push((worst, self.likely_prompt(call)));
        Admission::Go(worst)
    }

    fn past_cap(&self, more: Reservation) -> Option<End> {
        let Usage { input_tokens, output_tokens, cache_write_tokens, cost_micros: spent, .. } = self.usage;
        let tokens = input_tokens.saturating_add(output_tokens).saturating_add(cache_write_tokens);
        if tokens.saturating_add(more.tokens) >= self.allowance.tokens {
            let detail = format!("the turn used {tokens} tokens, and {} were left", self.allowance.tokens);
            return Some(stop(StopKind::Tokens, detail));
        }
        let cap = self.allowance.cost_micros.or(self.allowance.default_cost_micros)?;
        (spent.saturating_add(more.cost_micros) >= cap).then(|| {
            let [spent, cap] = [spent, cap].map(|micros| micros as f64 / 1e6);
            stop(StopKind::Cost, format!("the turn cost ${spent:.4}, and ${cap:.4} was left"))
        })
    }

    /// Ends an admitted call.
    pub fn release(&mut self, reserved: Reservation) {
        self.open.extract_if(.., |(open, _)| *open == reserved).next();
    }

    /// Notes how a call went. `tokens` is `None` when the provider did no work.
    pub fn record(&mut self, call: &Call, tokens: Option<Tokens>, failure: Option<ProviderFailure>) {
        if let Some(tokens) = tokens {
            self.charge(&call.model, tokens);
            if failure.is_none() {
                self.last_prompt = Prompt { bytes: call.body_bytes, tokens: tokens.prompt() };
            }
        }
        self.outages = match failure {
            Some(ProviderFailure::Unavailable { .. }) => self.outages + 1,
            _ => 0,
        };
        let lasting =
            self.outages >= MAX_OUTAGES || failure.as_ref().is_some_and(ProviderFailure::is_lasting);
        self.last_failure = failure.map(|failure| end_for(failure, call.route.dialect()));
        if lasting {
            self.give_up();
        }
    }

    /// Stops the turn for its latest failure.
    pub fn give_up(&mut self) {
        self.halt = self.verdict();
    }

    fn charge(&mut self, model: &str, tokens: Tokens) {
        let cost = prices::rates(&self.prices, model, tokens.prompt()).map(|rates| rates.exact_cost(tokens));
        self.exact_cost = self.exact_cost.saturating_add(cost.unwrap_or(0));
        let usage = &mut self.usage;
        usage.cost_micros = micros(self.exact_cost);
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

    /// Notes a request that the gateway refused. A turn with only such requests fails, whatever the agent claims.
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

fn end_for(failure: ProviderFailure, dialect: Dialect) -> End {
    match failure {
        ProviderFailure::KeyRejected => {
            let key = dialect.variable("API_KEY");
            let detail =
                format!("the {dialect} API rejected the key: set a valid {key} or key_file on the worker");
            End::Fault(Fault { kind: FaultKind::Credential.into(), detail })
        }
        ProviderFailure::Unavailable { cause, detail, reset } => End::Stop(Stop {
            kind: StopKind::ProviderLimit.into(),
            detail,
            retry_after_ms: reset.unwrap_or_default().as_millis() as u64,
            cause: cause.into(),
        }),
        ProviderFailure::Rejected(detail) => stop(StopKind::ProviderError, detail),
    }
}

fn micros(exact_cost: u128) -> u64 {
    exact_cost.div_ceil(1_000_000).try_into().unwrap_or(u64::MAX)
}
