//! Answers the requests of one set-up.

use std::{
    collections::BTreeSet,
    io,
    sync::{Arc, Mutex},
};

use http::{HeaderMap, Method, Request, Response, StatusCode, header};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Semaphore;
use url::Url;

use super::{
    Egress, PORT,
    authority::Authority,
    dial::PrivateAddress,
    rules::{Tunnel, host_of},
};
use crate::{
    threads::{lock, spawn},
    wire::{self, Reply},
};

const MAX_DENIED_HOSTS: usize = 100;
const MAX_CONNECTIONS: usize = 512;
const MAX_HOST_NAME_BYTES: usize = 253;
const NOT_ALLOWED: &str = "add it to the lane's egress.allow";

const CA_BUNDLE: &str = "/gantry/run/ca.pem";
const APT_CONFIG: &str = "/gantry/run/apt.conf";

const PROXY_VARIABLES: [&str; 4] = ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"];
const CA_VARIABLES: [&str; 7] = [
    "SSL_CERT_FILE",
    "CARGO_HTTP_CAINFO",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
];

/// Headers that belong to one connection, and cookies, which could stand in for a credential.
const DROPPED_HEADERS: [&str; 11] = [
    "connection",
    "host",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "set-cookie",
    "te",
    "transfer-encoding",
    "upgrade",
    "x-http-method-override",
];

pub struct Proxy {
    egress: Egress,
    authority: Authority,
    pub(super) ca_bundle: String,
    connections: Arc<Semaphore>,
    allow: Vec<String>,
    denied: Mutex<BTreeSet<String>>,
}

impl Proxy {
    pub(super) fn new(egress: Egress, allow: &[String], trusted_pem: &str) -> anyhow::Result<Self> {
        let authority = Authority::new()?;
        Ok(Self {
            egress,
            ca_bundle: authority.pem() + trusted_pem,
            authority,
            connections: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            allow: allow.iter().map(|host| host.to_ascii_lowercase()).collect(),
            denied: Mutex::default(),
        })
    }

    /// Serves one connection from the container until it closes or becomes a tunnel, which lasts until `io` ends.
    pub async fn serve(self: Arc<Self>, io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        let Ok(_connection) = self.connections.clone().try_acquire_owned() else { return };
        wire::serve(io, move |request| self.clone().answer(request)).await;
    }

    /// The variables that make package managers use the proxy. For set-up's commands only, not for the image.
    pub fn env(&self) -> Vec<(String, String)> {
        let address = format!("http://127.0.0.1:{PORT}");
        (PROXY_VARIABLES.map(|name| (name, address.as_str())).into_iter())
            .chain(["no_proxy", "NO_PROXY"].map(|name| (name, "localhost,127.0.0.1,::1")))
            .chain(CA_VARIABLES.map(|name| (name, CA_BUNDLE)))
            .chain([("APT_CONFIG", APT_CONFIG)])
            .map(|(name, value)| (name.into(), value.into()))
            .collect()
    }

    /// Files to place before set-up runs, as absolute path and content. All are under `/gantry/run`.
    pub fn files(&self) -> Vec<(String, Vec<u8>)> {
        // apt would switch to a user of its own, which takes capabilities.
        let apt = format!("Acquire::https::CAInfo \"{CA_BUNDLE}\";\nAPT::Sandbox::User \"root\";\n");
        vec![(CA_BUNDLE.into(), self.ca_bundle.as_bytes().into()), (APT_CONFIG.into(), apt.into())]
    }

    /// The hosts that were refused, sorted.
    pub fn denied_hosts(&self) -> Vec<String> {
        lock(&self.denied).iter().cloned().collect()
    }

    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Reply {
        if request.method() != Method::CONNECT {
            return self.forward(request.uri().to_string(), request).await;
        }
        match parse(&format!("https://{}", request.uri())) {
            Some(url) => self.tunnel(&url, request).await.unwrap_or_else(|error| self.failed(&url, &error)),
            None => text(StatusCode::BAD_REQUEST, "CONNECT needs a host and a port"),
        }
    }

    async fn tunnel(self: &Arc<Self>, url: &Url, request: Request<Incoming>) -> anyhow::Result<Reply> {
        let connection = self.connections.clone().try_acquire_owned()?;
        let client = async { anyhow::Ok((TokioIo::new(hyper::upgrade::on(request).await?), connection)) };
        let tunnel = match self.egress.rules.tunnel(&self.allow, url) {
            Tunnel::Denied => return Ok(self.deny(url, NOT_ALLOWED)),
            Tunnel::Blind => {
                let mut server = self.egress.dialler.stream(url).await?;
                spawn(async move {
                    let (mut client, _connection) = client.await?;
                    anyhow::Ok(tokio::io::copy_bidirectional(&mut client, &mut server).await.map(drop)?)
                })
            }
            Tunnel::Opened => {
                let acceptor = self.authority.acceptor(host_of(url))?;
                let (proxy, origin) = (self.clone(), url.origin().ascii_serialization());
                spawn(async move {
                    let (client, _connection) = client.await?;
                    // The tunnel's host counts, whatever host a request inside it names.
                    let answer = move |request: Request<Incoming>| {
                        let path = request.uri().path_and_query().map_or("", |path| path.as_str());
                        proxy.clone().forward(format!("{origin}/{}", path.trim_start_matches('/')), request)
                    };
                    wire::serve(acceptor.accept(client).await?, answer).await;
                    anyhow::Ok(())
                })
            }
        };
        tunnel.detach();
        Ok(Reply::default())
    }

    async fn forward(self: Arc<Self>, url: String, request: Request<Incoming>) -> Reply {
        match parse(&url) {
            Some(url) => self.fetch(&url, request).await.unwrap_or_else(|error| self.failed(&url, &error)),
            None => text(StatusCode::BAD_REQUEST, "a request needs an absolute URL, with no login in it"),
        }
    }

    async fn fetch(&self, url: &Url, request: Request<Incoming>) -> anyhow::Result<Reply> {
        let (head, body) = request.into_parts();
        let Some(to) = self.egress.rules.destination(&self.allow, &head.method, url) else {
            return Ok(self.deny(url, NOT_ALLOWED));
        };
        let mut headers = passed_on(head.headers);
        if let Some(credential) = to.credential {
            headers.insert(header::AUTHORIZATION, credential.clone());
        }
        let request = self.egress.dialler.client(&to).await?.request(head.method, to.url.clone());
        let answer = request.headers(headers).body(reqwest::Body::wrap(body)).send().await;
        let (head, body) = Response::from(answer.map_err(reqwest::Error::without_url)?).into_parts();
        if to.credential.is_some() && head.status.as_u16() >= 400 {
            // An error page may quote the credential.
            return Ok(text(head.status, &format!("{} answered {}", host_of(url), head.status)));
        }
        let mut reply = Response::new(body.map_err(io::Error::other).boxed_unsync());
        (*reply.status_mut(), *reply.headers_mut()) = (head.status, passed_on(head.headers));
        Ok(reply)
    }

    fn failed(&self, url: &Url, error: &anyhow::Error) -> Reply {
        if error.chain().any(|cause| cause.is::<PrivateAddress>()) {
            return self.deny(url, &PrivateAddress.to_string());
        }
        let why = format!("cannot reach {}: {error:#}", host_of(url));
        // Package managers seldom show a proxy's answer.
        tracing::warn!("set-up {why}");
        text(StatusCode::BAD_GATEWAY, &why)
    }

    fn deny(&self, url: &Url, fix: &str) -> Reply {
        let mut denied = lock(&self.denied);
        if denied.len() < MAX_DENIED_HOSTS {
            denied.insert(host_of(url).into());
        }
        text(StatusCode::FORBIDDEN, &format!("set-up may not reach {}: {fix}", host_of(url)))
    }
}

fn parse(url: &str) -> Option<Url> {
    Url::parse(url).ok().filter(|url| {
        let has_login = !url.username().is_empty() || url.password().is_some();
        matches!(url.scheme(), "http" | "https") && !has_login && host_of(url).len() <= MAX_HOST_NAME_BYTES
    })
}

fn passed_on(mut headers: HeaderMap) -> HeaderMap {
    for name in DROPPED_HEADERS {
        headers.remove(name);
    }
    headers
}

fn text(status: StatusCode, why: &str) -> Reply {
    wire::reply(status, "text/plain; charset=utf-8", format!("Gantry's proxy: {why}\n"))
}
