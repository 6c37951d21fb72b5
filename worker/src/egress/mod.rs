//! The only way from set-up to package hosts.
