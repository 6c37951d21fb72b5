//! Gantry as its users run it.
