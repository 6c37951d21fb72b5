//! Dialling a coordinator.

use std::error::Error;
use std::iter::successors;
use std::net::IpAddr;
use std::time::Duration;

use secrecy::{ExposeSecret, SecretString};
use tonic::metadata::AsciiMetadataValue;
use tonic::service::{Interceptor, interceptor::InterceptedService};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How often a connection is pinged, and how long the answer may take.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

/// What the generated clients run on.
pub type Connection = InterceptedService<Channel, Bearer>;

/// A coordinator's address (`unix:///path`, `http://host:port` or `https://host:port`) and its token.
#[derive(Clone, Debug, Default)]
pub struct Target {
    pub url: String,
    pub token: Option<SecretString>,
    /// The PEM certificate of the only authority to trust. Without it, the system's are trusted.
    pub authority: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("`{0}` is not a coordinator address; use unix:///path/to/socket or https://host:port")]
    Address(String),
    #[error("the token has characters that a header cannot carry; copy it again")]
    Token,
    #[error("{0} would carry the token in the clear; use https://")]
    Unencrypted(String),
    #[error("cannot reach the coordinator at {url}; {}", fix_for(source))]
    Unreachable { url: String, source: tonic::transport::Error },
}

fn fix_for(error: &(dyn Error + 'static)) -> &'static str {
    let mut causes = successors(Some(error), |&error| error.source());
    match causes.any(|cause| cause.to_string().contains("ertificate")) {
        true => "its certificate must name that host, and come from the authority in GANTRY_CA",
        false => "start it, or correct GANTRY_URL",
    }
}

/// Whether a URL's host is this machine.
pub fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

impl Target {
    pub async fn connect(&self) -> Result<Connection, ConnectError> {
        let unreachable = |source| ConnectError::Unreachable { url: self.url.clone(), source };
        let mut endpoint = Some(&self.url)
            .filter(|url| ["unix://", "http://", "https://"].iter().any(|scheme| url.starts_with(scheme)))
            .and_then(|url| Endpoint::from_shared(url.clone()).ok())
            .ok_or_else(|| ConnectError::Address(self.url.clone()))?
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(KEEP_ALIVE)
            .keep_alive_timeout(KEEP_ALIVE);
        if self.url.starts_with("https://") {
            let tls = match &self.authority {
                Some(authority) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(authority)),
                None => ClientTlsConfig::new().with_native_roots(),
            };
            endpoint = endpoint.tls_config(tls.timeout(CONNECT_TIMEOUT)).map_err(unreachable)?;
        } else if self.url.starts_with("http://") && !endpoint.uri().host().is_some_and(is_loopback) {
            return Err(ConnectError::Unencrypted(self.url.clone()));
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
