//! Statistics, worked out from daily counters.
