//! Where a request of set-up may go. No I/O happens here.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr},
    sync::LazyLock,
};

use http::{HeaderValue, Method};
use ipnet::IpNet;
use url::Url;

/// The special-purpose ranges, which do not lead to a host on the internet.
static SPECIAL: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 168.63.129.16/32 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24
     192.0.2.0/24 192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3
     ::/3 2001::/23 2001:db8::/32 2002::/16 3fff::/20 4000::/2 8000::/1"
        .split_ascii_whitespace()
        .filter_map(|range| range.parse().ok())
        .collect()
});

/// The prefix of IPv6 addresses that a translator turns into IPv4 ones.
const NAT64: u128 = 0x64_ff9b << 64;

#[derive(Default)]
pub struct Rules {
    pub private_names: Vec<String>,
    pub private_ranges: Vec<IpNet>,
    /// Each URL ends in a slash.
    pub mirrors: BTreeMap<String, Url>,
    pub credentials: BTreeMap<String, HeaderValue>,
}

#[derive(Debug)]
pub struct Destination<'a> {
    pub url: Url,
    /// The operator chose this address, so it is not judged.
    pub mirrored: bool,
    pub credential: Option<&'a HeaderValue>,
}

/// What becomes of a CONNECT.
#[derive(Debug, PartialEq)]
pub enum Tunnel {
    Denied,
    Blind,
    /// TLS ends at the proxy, which judges each request inside.
    Opened,
}

impl Rules {
    /// Whether `host`, which resolved to `address`, may be dialled.
    pub fn may_dial(&self, host: &str, address: IpAddr) -> bool {
        let address = match address.to_canonical() {
            IpAddr::V6(v6) if v6.to_bits() >> 32 == NAT64 => Ipv4Addr::from_bits(v6.to_bits() as u32).into(),
            address => address,
        };
        let within = |ranges: &[IpNet]| ranges.iter().any(|range| range.contains(&address));
        !within(&SPECIAL) || within(&self.private_ranges) || listed(&self.private_names, host)
    }

    pub fn tunnel(&self, allow: &[String], url: &Url) -> Tunnel {
        let host = host_of(url);
        if self.allowed_mirrors(allow).any(|(_, mirror)| mirror.origin() == url.origin()) {
            Tunnel::Opened
        } else if !listed(allow, host) {
            Tunnel::Denied
        } else if self.mirrors.contains_key(host) || self.credentials.contains_key(host) {
            Tunnel::Opened
        } else {
            Tunnel::Blind
        }
    }

    pub fn destination(&self, allow: &[String], method: &Method, url: &Url) -> Option<Destination<'_>> {
        let host = host_of(url);
        // A mirror's answers often link to the mirror's own address.
        let mut mirrors = self.allowed_mirrors(allow);
        let own_address = mirrors.find(|(_, mirror)| url.as_str().starts_with(mirror.as_str()));
        let (public_host, url, mirrored) = match (own_address, self.mirrors.get(host)) {
            (Some((public_host, _)), _) => (public_host.as_str(), url.clone(), true),
            _ if !listed(allow, host) => return None,
            (None, Some(mirror)) => {
                let mut mirrored = mirror.clone();
                mirrored.set_path(&format!("{}{}", mirror.path(), url.path().trim_start_matches('/')));
                mirrored.set_query(url.query());
                (host, mirrored, true)
            }
            (None, None) => (host, url.clone(), false),
        };
        if mirrored && climbs(url.path()) {
            return None;
        }
        let confidential = mirrored || url.scheme() == "https" || listed(&self.private_names, host);
        let credential = [public_host, host_of(&url)].into_iter().find_map(|host| self.credentials.get(host));
        let credential = credential.filter(|_| confidential && matches!(*method, Method::GET | Method::HEAD));
        Some(Destination { url, mirrored, credential })
    }

    fn allowed_mirrors(&self, allow: &[String]) -> impl Iterator<Item = (&String, &Url)> {
        self.mirrors.iter().filter(|(host, _)| listed(allow, host))
    }
}

/// The name or address, in lower case and without brackets or a final dot.
pub fn host_of(url: &Url) -> &str {
    url.host_str().unwrap_or_default().trim_start_matches('[').trim_end_matches([']', '.'])
}

/// Whether `host` is one of `patterns`: `name` or `*.suffix`.
fn listed(patterns: &[String], host: &str) -> bool {
    patterns.iter().any(|pattern| match pattern.strip_prefix('*') {
        Some(suffix) => suffix.starts_with('.') && host.ends_with(suffix),
        None => pattern == host,
    })
}

/// Whether a server that decodes the path first would leave the mirror's folder.
fn climbs(path: &str) -> bool {
    let path = path.to_ascii_lowercase().replace("%2e", ".").replace("%2f", "/").replace("%5c", "/");
    path.split(['/', ';']).any(|segment| segment == "..")
}
