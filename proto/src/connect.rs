//! Dialling a coordinator.

use std::time::Duration;

use secrecy::{ExposeSecret, SecretString};
use tonic::metadata::AsciiMetadataValue;
use tonic::service::{Interceptor, interceptor::InterceptedService};
use tonic::transport::{Channel, ClientTlsConfig, Endpoint};

/// What the generated clients run on.
pub type Connection = InterceptedService<Channel, Bearer>;

/// A coordinator's address (`unix:///path`, `http://host:port` or `https://host:port`) and its token.
#[derive(Clone, Debug)]
pub struct Target {
    pub url: String,
    pub token: Option<SecretString>,
}

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("`{0}` is not a coordinator address; use unix:///path/to/socket or https://host:port")]
    Address(String),
    #[error("the token has characters that a header cannot carry; copy it again")]
    Token,
    #[error("cannot reach the coordinator at {url}; start it, or correct GANTRY_URL")]
    Unreachable { url: String, source: tonic::transport::Error },
}

impl Target {
    pub async fn connect(&self) -> Result<Connection, ConnectError> {
        let unreachable = |source| ConnectError::Unreachable { url: self.url.clone(), source };
        let mut endpoint = Some(&self.url)
            .filter(|url| ["unix://", "http://", "https://"].iter().any(|scheme| url.starts_with(scheme)))
            .and_then(|url| Endpoint::from_shared(url.clone()).ok())
            .ok_or_else(|| ConnectError::Address(self.url.clone()))?
            .connect_timeout(Duration::from_secs(5))
            .http2_keep_alive_interval(Duration::from_secs(10))
            .keep_alive_timeout(Duration::from_secs(10));
        if self.url.starts_with("https://") {
            endpoint =
                endpoint.tls_config(ClientTlsConfig::new().with_native_roots()).map_err(unreachable)?;
        }
        let header = self.token.as_ref().map(|token| format!("Bearer {}", token.expose_secret()).parse());
        let bearer = Bearer(header.transpose().map_err(|_| ConnectError::Token)?);
        Ok(InterceptedService::new(endpoint.connect().await.map_err(unreachable)?, bearer))
    }
}

/// Adds the token to each call.
#[derive(Clone)]
pub struct Bearer(Option<AsciiMetadataValue>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: tonic::Request<()>) -> Result<tonic::Request<()>, tonic::Status> {
        if let Some(header) = &self.0 {
            request.metadata_mut().insert("authorization", header.clone());
        }
        Ok(request)
    }
}
