//! Changed entries and rules become a verdict. No I/O.
