//! Lanes, harness and ceilings become one resolved plan. No I/O.
