//! The APIs that agents speak: their routes, what a request may contain, and how an answer's token counts and
//! errors are read. A dialect knows no address and no credential, and does no I/O.

mod allowed;
pub mod failure;
pub mod meter;
pub mod request;
mod shape;

use gantry_proto::v1::Provider;

/// A job's grant names a dialect. Which upstream serves it is the worker's own choice.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumIter)]
#[strum(serialize_all = "lowercase")]
pub enum Dialect {
    Anthropic,
    Openai,
}

impl Dialect {
    pub fn of(provider: Provider) -> Self {
        match provider {
            Provider::Anthropic | Provider::Unspecified => Self::Anthropic,
            Provider::Openai => Self::Openai,
        }
    }

    pub fn provider(self) -> Provider {
        match self {
            Self::Anthropic => Provider::Anthropic,
            Self::Openai => Provider::Openai,
        }
    }

    /// A variable that this API's SDKs read, such as `OPENAI_API_KEY`.
    pub fn variable(self, suffix: &str) -> String {
        format!("{self}_{suffix}").to_uppercase()
    }

    /// The start of every route's path that the SDKs expect in the base URL instead.
    pub fn base_path(self) -> &'static str {
        match self {
            Self::Anthropic => "",
            Self::Openai => "/v1",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumString)]
pub enum Route {
    #[strum(to_string = "/v1/messages")]
    Messages,
    #[strum(to_string = "/v1/messages/count_tokens")]
    CountTokens,
    #[strum(to_string = "/v1/responses")]
    Responses,
    #[strum(to_string = "/v1/chat/completions")]
    Chat,
}

impl Route {
    pub fn dialect(self) -> Dialect {
        match self {
            Self::Messages | Self::CountTokens => Dialect::Anthropic,
            Self::Responses | Self::Chat => Dialect::Openai,
        }
    }

    /// Counting tokens costs nothing and many compatible servers lack it, so its failures do not count either.
    pub fn is_free(self) -> bool {
        self == Self::CountTokens
    }
}
