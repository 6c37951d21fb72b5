//! Opens connections. A name is resolved once, and the addresses that were judged are the ones dialled.

use std::{io, net::SocketAddr, sync::Arc};

use anyhow::{Context, ensure};
use bytes::Bytes;
use http::{Request, header};
use http_body_util::Empty;
use hyper_util::{
    client::proxy::matcher::{Intercept, Matcher},
    rt::TokioIo,
};
use reqwest::{
    Certificate, Client, NoProxy, Proxy,
    dns::{Addrs, Name, Resolve, Resolving},
};
use tokio::{net::TcpStream, sync::OnceCell};
use tokio_util::either::Either;
use url::Url;

use super::rules::{Destination, Rules, host_of};
use crate::wire;

#[derive(Debug, thiserror::Error)]
#[error("its address is private: name it in the worker's egress.private")]
pub struct PrivateAddress;

pub type Stream = Either<TcpStream, TokioIo<hyper::upgrade::Upgraded>>;

pub struct Dialler {
    rules: Arc<Rules>,
    proxy: Option<(Url, String)>,
    extra_roots: Vec<Certificate>,
    /// Dials only what the rules allow.
    guarded: OnceCell<Client>,
    /// For what the operator named: mirrors and the upstream proxy.
    trusting: OnceCell<Client>,
}

impl Dialler {
    pub fn new(rules: Arc<Rules>, proxy: Option<(Url, String)>, extra_roots: Vec<Certificate>) -> Self {
        Self { rules, proxy, extra_roots, guarded: OnceCell::new(), trusting: OnceCell::new() }
    }

    /// The client that may fetch from `to`.
    pub async fn client(&self, to: &Destination<'_>) -> anyhow::Result<&Client> {
        let trusting = to.mirrored || self.proxy_for(&to.url).await?.is_some();
        if !trusting && to.url.domain().is_none() {
            // reqwest skips the guarded resolver when the URL has an IP address, so check that address here.
            resolve(&self.rules, host_of(&to.url), 0).await?;
        }
        let build = || async {
            let builder = wire::client().no_proxy().tls_certs_merge(self.extra_roots.clone());
            let builder = match (trusting, &self.proxy) {
                (false, _) => builder.dns_resolver(Guard(self.rules.clone())),
                (true, None) => builder,
                (true, Some((url, bypass))) => {
                    builder.proxy(Proxy::all(url.clone())?.no_proxy(NoProxy::from_string(bypass)))
                }
            };
            Ok(tokio::task::spawn_blocking(|| builder.build()).await??)
        };
        if trusting { &self.trusting } else { &self.guarded }.get_or_try_init(build).await
    }

    /// A byte stream to the host and port of `url`.
    pub async fn stream(&self, url: &Url) -> anyhow::Result<Stream> {
        let port = url.port_or_known_default().unwrap_or_default();
        let dial = async {
            match self.proxy_for(url).await? {
                Some(proxy) => {
                    through(&proxy, &format!("{}:{port}", url.host_str().unwrap_or_default())).await
                }
                None => Ok(Either::Left(connect(&*resolve(&self.rules, host_of(url), port).await?).await?)),
            }
        };
        tokio::time::timeout(wire::CONNECT_TIMEOUT, dial).await?
    }

    /// The upstream proxy resolves names itself, and may be the only one that can. A name that is private
    /// here is refused all the same.
    async fn proxy_for(&self, url: &Url) -> anyhow::Result<Option<Intercept>> {
        let Some((proxy, bypass)) = &self.proxy else { return Ok(None) };
        let matcher = Matcher::builder().all(proxy.to_string()).no(bypass.clone()).build_strict()?;
        let Some(proxy) = matcher.intercept(&url.as_str().parse()?) else { return Ok(None) };
        match resolve(&self.rules, host_of(url), 0).await {
            Err(error) if error.is::<PrivateAddress>() => Err(error),
            _ => Ok(Some(proxy)),
        }
    }
}

async fn resolve(rules: &Rules, host: &str, port: u16) -> anyhow::Result<Vec<SocketAddr>> {
    let addresses = tokio::net::lookup_host((host, port)).await?;
    let allowed: Vec<_> = addresses.filter(|address| rules.may_dial(host, address.ip())).collect();
    if allowed.is_empty() { Err(PrivateAddress.into()) } else { Ok(allowed) }
}

async fn connect(addresses: impl tokio::net::ToSocketAddrs) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(addresses).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

async fn through(proxy: &Intercept, authority: &str) -> anyhow::Result<Stream> {
    let address =
        format!("{}:{}", proxy.uri().host().unwrap_or_default(), proxy.uri().port_u16().unwrap_or(80));
    let stream = connect(&address).await.with_context(|| format!("cannot reach the proxy {address}"))?;
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    crate::threads::spawn(connection.with_upgrades()).detach();
    let mut request =
        Request::connect(authority).header(header::HOST, authority).body(Empty::<Bytes>::new())?;
    request
        .headers_mut()
        .extend(proxy.basic_auth().map(|login| (header::PROXY_AUTHORIZATION, login.clone())));
    let answer = sender.send_request(request).await?;
    ensure!(answer.status().is_success(), "the proxy {address} answered {}", answer.status());
    Ok(Either::Right(TokioIo::new(hyper::upgrade::on(answer).await?)))
}

struct Guard(Arc<Rules>);

impl Resolve for Guard {
    fn resolve(&self, name: Name) -> Resolving {
        let rules = self.0.clone();
        Box::pin(async move {
            match resolve(&rules, name.as_str(), 0).await {
                Ok(addresses) => Ok(Box::new(addresses.into_iter()) as Addrs),
                Err(error) => Err(error.reallocate_into_boxed_dyn_error_without_backtrace()),
            }
        })
    }
}
