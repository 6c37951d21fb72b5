//! Removes known secrets from output.
