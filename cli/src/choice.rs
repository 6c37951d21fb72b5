//! Options that take one of a few names.

use clap::builder::{PossibleValuesParser, TypedValueParser};

/// Parses values of a type from another crate, which cannot derive `ValueEnum`.
pub fn one_of<T: Copy + Send + Sync>(choices: &'static [(&str, T)]) -> impl TypedValueParser<Value = T> {
    let value = |given: String| choices.iter().find(|(name, _)| *name == given).map(|(_, value)| *value);
    let names = PossibleValuesParser::new(choices.iter().map(|(name, _)| name));
    names.try_map(move |given| value(given).ok_or("there is no such choice"))
}
