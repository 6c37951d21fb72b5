//! Statistics and the web page.
