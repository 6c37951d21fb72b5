//! What the statistics and the web page read.
