//! `gantry certs`.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::pki_types::{CertificateDer, pem::PemObject};

use crate::config::read_text;
use crate::failure::{Exit, Failure, Result};
use crate::home::{OWNER_ONLY, WORLD_READABLE, write_whole};
use crate::output;

const DAY: Duration = Duration::from_secs(86_400);
const AUTHORITY: &str = "Gantry authority";
const AUTHORITY_DAYS: u32 = 3650;

#[derive(clap::Args)]
pub struct Certs {
    /// The names and IP addresses that callers dial
    #[arg(value_name = "HOST", required = true, value_parser = host)]
    hosts: Vec<String>,
    /// Where ca.pem, ca.key, server.pem and server.key go
    #[arg(long, value_name = "DIR")]
    dir: PathBuf,
    /// How long the certificate lasts; run the command again to renew it
    #[arg(long, default_value_t = 825, value_parser = clap::value_parser!(u32).range(1..=AUTHORITY_DAYS.into()))]
    days: u32,
}

fn host(text: &str) -> Result<String, &'static str> {
    let name = rustls::pki_types::ServerName::try_from(text.strip_prefix("*.").unwrap_or(text));
    name.map(|_| text.into()).map_err(|_| "give a host's name or IP address, with no scheme or port")
}

impl From<rcgen::Error> for Failure {
    fn from(error: rcgen::Error) -> Self {
        Exit::Invalid.because(format!("cannot make a certificate ({error}); use an empty folder"))
    }
}

fn parameters(name: &str, hosts: &[String], days: u32) -> Result<CertificateParams> {
    let mut parameters = CertificateParams::new(hosts)?;
    parameters.distinguished_name.push(DnType::CommonName, name);
    // A day early, for machines whose clocks are behind.
    parameters.not_before = (SystemTime::now() - DAY).into();
    parameters.not_after = (SystemTime::now() + DAY * days).into();
    Ok(parameters)
}

/// A certificate issued under another name or key would not be trusted by those who trust this one.
fn is_ours(certificate: &str, key: &KeyPair) -> bool {
    CertificateDer::from_pem_slice(certificate.as_bytes()).is_ok_and(|encoded| {
        let has = |part: &[u8]| encoded.windows(part.len()).any(|window| window == part);
        has(AUTHORITY.as_bytes()) && has(key.public_key_raw())
    })
}

pub fn execute(Certs { hosts, dir, days }: &Certs) -> Result<Exit> {
    let mut authority = parameters(AUTHORITY, &[], AUTHORITY_DAYS)?;
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    if !dir.join("ca.pem").exists() {
        let key = KeyPair::generate()?;
        write_whole(&dir.join("ca.key"), &key.serialize_pem(), OWNER_ONLY)?;
        write_whole(&dir.join("ca.pem"), &authority.self_signed(&key)?.pem(), WORLD_READABLE)?;
    }
    let key = KeyPair::from_pem(&read_text(&dir.join("ca.key"))?)?;
    if !is_ours(&read_text(&dir.join("ca.pem"))?, &key) {
        let why = "ca.pem is not an authority that this command made with ca.key; have your own issue the \
                   certificate, or use an empty folder";
        return Err(Exit::Invalid.because(why));
    }
    let issuer = Issuer::new(authority, key);

    let (mut server, key) = (parameters("Gantry server", hosts, *days)?, KeyPair::generate()?);
    server.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    server.use_authority_key_identifier_extension = true;
    write_whole(&dir.join("server.key"), &key.serialize_pem(), OWNER_ONLY)?;
    write_whole(&dir.join("server.pem"), &server.signed_by(&key, &issuer)?.pem(), WORLD_READABLE)?;

    let dir = std::path::absolute(dir)?;
    let [certificate, key, ca] = ["server.pem", "server.key", "ca.pem"].map(|name| dir.join(name));
    output::line(format!(
        "coordinator:\n  tls:\n    certificate: {certificate:?}\n    key: {key:?}\n    ca: {ca:?}"
    ));
    output::note(
        "Add that to the configuration. Clients need only ca.pem, in GANTRY_CA; no server needs ca.key.",
    );
    Ok(Exit::Success)
}
