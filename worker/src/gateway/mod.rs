//! The only way from a job to a model.
