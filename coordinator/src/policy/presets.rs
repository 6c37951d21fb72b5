//! Built-in choices: the default image, and the package hosts of the common ecosystems.

pub const DEFAULT_IMAGE: &str = "gantry/agent";

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, schemars::JsonSchema, strum::VariantArray,
)]
#[serde(rename_all = "snake_case")]
pub enum Preset {
    Go,
    Rust,
    Python,
    Node,
    Debian,
    Ubuntu,
    Alpine,
}

impl Preset {
    pub fn hosts(self) -> &'static [&'static str] {
        match self {
            // The module proxy redirects large downloads to Google's storage.
            Self::Go => &["proxy.golang.org", "sum.golang.org", "storage.googleapis.com"],
            Self::Rust => &["crates.io", "index.crates.io", "static.crates.io", "static.rust-lang.org"],
            Self::Python => &["pypi.org", "files.pythonhosted.org"],
            Self::Node => &["registry.npmjs.org", "registry.yarnpkg.com", "repo.yarnpkg.com", "nodejs.org"],
            Self::Debian => &["deb.debian.org", "security.debian.org"],
            Self::Ubuntu => &["archive.ubuntu.com", "security.ubuntu.com", "ports.ubuntu.com"],
            Self::Alpine => &["dl-cdn.alpinelinux.org"],
        }
    }
}
