//! Built-in choices: the default image, and the package hosts of the common ecosystems.

pub const DEFAULT_IMAGE: &str = "gantry/agent";
