use gantry_testkit::packages::{HOSTS, Packages};
use http::{Method, StatusCode};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use url::Url;

use super::{authority::Authority, rules::Destination, *};
use crate::{testing::listen, wire};

const TOKEN: &str = "made-up-registry-token";

fn egress(settings: serde_json::Value) -> anyhow::Result<Egress> {
    Egress::new(&serde_json::from_value(settings)?, &|name| (name == "TOKEN").then(|| TOKEN.into()))
}

fn strings(texts: &[&str]) -> Vec<String> {
    texts.iter().map(|&text| text.into()).collect()
}

async fn greet(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
    wire::serve(stream, |_| async { wire::reply(StatusCode::OK, "text/plain", "hello") }).await;
}

/// A client that is set up as a container's package manager is.
async fn open(settings: serde_json::Value, allow: &[&str]) -> (Arc<Proxy>, reqwest::Client, Url) {
    let proxy = egress(settings).unwrap().open(&strings(allow)).unwrap();
    let served = proxy.clone();
    let port = listen(move |stream| served.clone().serve(stream)).await;
    let url: Url = format!("http://127.0.0.1:{port}").parse().unwrap();
    let roots = Certificate::from_pem_bundle(&proxy.files()[0].1).unwrap();
    let client = wire::client().proxy(reqwest::Proxy::all(url.clone()).unwrap()).tls_certs_only(roots);
    (proxy, client.build().unwrap(), url)
}

/// Zero stands for a tunnel that was refused.
async fn status(request: reqwest::RequestBuilder) -> u16 {
    request.send().await.map_or(0, |answer| answer.status().as_u16())
}

#[test]
fn private_addresses_need_the_operators_word() {
    let rules =
        egress(serde_json::json!({ "private": ["10.1.0.0/16", "fd00::1", "*.corp.test"] })).unwrap().rules;
    let allowed =
        "1.1.1.1 172.32.0.1 2606:4700::1 ::ffff:1.1.1.1 64:ff9b::101:101 10.1.2.3 ::ffff:10.1.2.3 fd00::1";
    let refused = "0.0.0.0 127.0.0.1 10.2.0.1 172.31.0.1 192.168.0.1 169.254.1.1 100.64.0.1 224.0.0.1 \
        255.255.255.255 :: ::1 fe80::1 fd00::2 ff02::1 ::ffff:127.0.0.1 64:ff9b::a00:1 2002:a00:1::1";
    for (addresses, expected) in [(allowed, true), (refused, false)] {
        for address in addresses.split(' ') {
            assert_eq!(rules.may_dial("a.test", address.parse().unwrap()), expected, "{address}");
            assert!(rules.may_dial("a.corp.test", address.parse().unwrap()));
        }
    }
}

#[test]
fn requests_are_routed_by_the_allow_list_and_mirrors() {
    let credential = serde_json::json!({ "token_env": "TOKEN" });
    let settings = serde_json::json!({
        "mirrors": { "public.test": "https://mirror.test/repo", "other.test": "https://mirror.test/other" },
        "credentials": { "mirror.test": credential, "private.test": credential },
    });
    let rules = egress(settings).unwrap().rules;
    let allow = strings(&["public.test", "private.test", "*.cdn.test"]);
    for (method, url, expected) in [
        (Method::GET, "https://A.cdn.test./x", "https://a.cdn.test./x"),
        (Method::GET, "https://cdn.test/", "denied"),
        (Method::GET, "https://xcdn.test/", "denied"),
        (Method::GET, "https://public.test.evil.test/", "denied"),
        (Method::GET, "https://public.test/@a%2fb?c", "https://mirror.test/repo/@a%2fb?c with login"),
        (Method::GET, "https://public.test/../other/x", "https://mirror.test/repo/other/x with login"),
        (Method::GET, "https://public.test/%2E.%2Fother/x", "denied"),
        (Method::HEAD, "https://mirror.test/repo/x", "https://mirror.test/repo/x with login"),
        (Method::GET, "https://mirror.test/other/x", "denied"),
        (Method::GET, "https://private.test/x", "https://private.test/x with login"),
        (Method::PUT, "https://private.test/x", "https://private.test/x"),
        (Method::GET, "http://private.test/x", "http://private.test/x"),
    ] {
        let to = rules.destination(&allow, &method, &url.parse().unwrap());
        let found = to.map(|to| format!("{}{}", to.url, to.credential.map_or("", |_| " with login")));
        assert_eq!(found.as_deref().unwrap_or("denied"), expected, "{method} {url}");
    }
}

#[test]
fn mistakes_in_the_settings_are_named() {
    for (settings, why) in [
        (r#"{"private":["10.0.0.0/40"]}"#, "is not a host"),
        (r#"{"mirrors":{"https://a.test":"http://b.test"}}"#, "no scheme"),
        (r#"{"mirrors":{"a.test":"http://me:secret@b.test"}}"#, "egress.credentials"),
        (r#"{"credentials":{"a.test":{}}}"#, "token_file or token_env"),
        (r#"{"credentials":{"*.a.test":{"token_env":"TOKEN"}}}"#, "wildcard"),
        (r#"{"proxy":"socks5://a.test"}"#, "http:// URL"),
        (r#"{"ca_file":"/dev/null"}"#, "no PEM certificate"),
    ] {
        let error = format!("{:#}", egress(settings.parse().unwrap()).err().unwrap());
        assert!(error.contains(why) && !error.contains("secret"), "{error}");
    }
}

#[tokio::test]
async fn a_mirror_gets_the_credential_for_reads_only() {
    let packages = Packages::start(Some(TOKEN)).await;
    let settings = serde_json::json!({
        "mirrors": packages.mirrors(),
        "credentials": { "index.crates.io": { "token_env": "TOKEN" } },
    });
    let (proxy, client, _) = open(settings, &HOSTS[..4]).await;
    for (method, url, expected) in [
        (Method::GET, "https://index.crates.io/config.json", 200),
        (Method::HEAD, "http://index.crates.io/config.json", 200),
        (Method::PUT, "https://index.crates.io/config.json", 401),
        (Method::GET, "https://pypi.org/simple/gantrygreet/", 401),
        (Method::GET, "https://registry.npmjs.org/gantrygreet", 0),
        (Method::GET, "http://files.pythonhosted.org/", 403),
    ] {
        assert_eq!(status(client.request(method, url)).await, expected, "{url}");
    }
    assert_eq!(proxy.denied_hosts(), ["files.pythonhosted.org", "registry.npmjs.org"]);
    assert_eq!(packages.requests(), 4);
    let with_its_own = client.get("https://index.crates.io/config.json").bearer_auth("placeholder");
    assert_eq!(status(with_its_own).await, 200);
}

#[tokio::test]
async fn a_private_host_is_reached_only_when_named() {
    let authority = Authority::new().unwrap();
    let ca_file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&ca_file, authority.pem() + "-----BEGIN PRIVATE KEY-----\nAAAA\n-----END PRIVATE KEY-----\n")
        .unwrap();
    let plain = listen(greet).await;
    for host in ["localhost", "127.0.0.1"] {
        let acceptor = authority.acceptor(host).unwrap();
        let secure = listen(move |stream| {
            let handshake = acceptor.accept(stream);
            async { greet(handshake.await.unwrap()).await }
        })
        .await;
        let login = serde_json::json!({ host: { "token_env": "TOKEN" } });
        for (private, credentials, expected) in [
            (&[][..], serde_json::json!({}), [403, 0]),
            (&[], login.clone(), [403, 403]),
            (&[host], serde_json::json!({}), [200, 200]),
            (&["127.0.0.0/8"], login, [200, 200]),
        ] {
            let settings = serde_json::json!({ "private": private, "credentials": credentials, "ca_file": ca_file.path() });
            let (proxy, client, _) = open(settings, &[host]).await;
            let urls = [format!("http://{host}:{plain}"), format!("https://{host}:{secure}")];
            assert_eq!([status(client.get(&urls[0])).await, status(client.get(&urls[1])).await], expected);
            assert_eq!(proxy.denied_hosts().is_empty(), expected[0] == 200);
            assert!(!proxy.ca_bundle.contains("PRIVATE KEY"));
        }
    }
}

#[tokio::test]
async fn an_upstream_proxy_carries_requests_and_tunnels() {
    let url: Url = format!("http://127.0.0.1:{}", listen(greet).await).parse().unwrap();
    let settings = serde_json::json!({ "private": ["127.0.0.1"] });
    for (upstream_allows, reached) in [(&["127.0.0.1"][..], true), (&[], false)] {
        let (_, _, upstream) = open(settings.clone(), upstream_allows).await;
        let dialler = Dialler::new(
            egress(settings.clone()).unwrap().rules,
            Some((upstream, String::new())),
            Vec::new(),
        );
        let to = Destination { url: url.clone(), mirrored: false, credential: None };
        assert_eq!(status(dialler.client(&to).await.unwrap().get(url.clone())).await == 200, reached);
        let mut answer = String::new();
        if let Ok(mut tunnel) = dialler.stream(&url).await {
            tunnel.write_all(b"GET / HTTP/1.0\r\n\r\n").await.unwrap();
            tunnel.read_to_string(&mut answer).await.unwrap();
        }
        assert_eq!(answer.ends_with("hello"), reached);
    }
}
