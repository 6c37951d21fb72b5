//! One suite for both forges.
