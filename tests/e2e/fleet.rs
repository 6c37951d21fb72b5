//! Access, failover and deployment.
