//! Answers the requests of one set-up.

use std::{
    collections::BTreeSet,
    io,
    sync::{Arc, Mutex, MutexGuard},
};

use http::{HeaderMap, Method, Request, Response, StatusCode, header};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tokio::sync::Semaphore;
use url::Url;

use super::{
    Egress,
    authority::Authority,
    dial::PrivateAddress,
    rules::{Tunnel, host_of},
};
use crate::{
    threads::lock,
    wire::{self, Reply},
};

const MAX_DENIED_HOSTS: usize = 100;
const MAX_CONNECTIONS: usize = 512;
const NOT_ALLOWED: &str = "add it to the lane's egress.allow";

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
    pub egress: Egress,
    pub authority: Authority,
    pub connections: Arc<Semaphore>,
    allow: Vec<String>,
    denied: Mutex<BTreeSet<String>>,
}

impl Proxy {
    pub fn new(egress: Egress, allow: &[String]) -> anyhow::Result<Self> {
        Ok(Self {
            egress,
            authority: Authority::new()?,
            connections: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            allow: allow.iter().map(|host| host.to_ascii_lowercase()).collect(),
            denied: Mutex::default(),
        })
    }

    pub fn denied(&self) -> MutexGuard<'_, BTreeSet<String>> {
        lock(&self.denied)
    }

    pub async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Reply {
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
        match self.egress.rules.tunnel(&self.allow, url) {
            Tunnel::Denied => return Ok(self.deny(url, NOT_ALLOWED)),
            Tunnel::Blind => {
                let mut server = self.egress.dialler.stream(url).await?;
                tokio::spawn(async move {
                    let (mut client, _connection) = client.await?;
                    anyhow::Ok(tokio::io::copy_bidirectional(&mut client, &mut server).await?)
                });
            }
            Tunnel::Opened => {
                let acceptor = self.authority.acceptor(host_of(url))?;
                let (proxy, origin) = (self.clone(), url.origin().ascii_serialization());
                tokio::spawn(async move {
                    let (client, _connection) = client.await?;
                    // The tunnel's host counts, whatever host a request inside it names.
                    let answer = move |request: Request<Incoming>| {
                        let path = request.uri().path_and_query().map_or("", |path| path.as_str());
                        proxy.clone().forward(format!("{origin}/{}", path.trim_start_matches('/')), request)
                    };
                    wire::serve(acceptor.accept(client).await?, answer).await;
                    anyhow::Ok(())
                });
            }
        }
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
        let mut denied = self.denied();
        if denied.len() < MAX_DENIED_HOSTS {
            denied.insert(host_of(url).into());
        }
        text(StatusCode::FORBIDDEN, &format!("set-up may not reach {}: {fix}", host_of(url)))
    }
}

fn parse(url: &str) -> Option<Url> {
    Url::parse(url).ok().filter(|url| {
        let has_login = !url.username().is_empty() || url.password().is_some();
        matches!(url.scheme(), "http" | "https") && !has_login && host_of(url).len() <= 253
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
