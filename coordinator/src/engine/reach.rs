//! With what access one repository's files may have another repository read: as a submodule, a harness or for LFS.

use super::{Engine, Error, Repository, Result, remote_of};
use crate::Settings;
use crate::flow::LOCAL_ADMINISTRATOR;
use crate::gate::Globs;
use crate::policy::RepositoryDefaults;
use crate::repo::{Access, Lasting, Remote, is_local, web_address};

/// What the operator allows one repository.
#[derive(Debug)]
pub(super) struct Reach {
    may_read: Vec<String>,
    harnesses: Vec<String>,
    /// The repository is on this machine, and so is its administrator, whose disk it is.
    pub owns_disk: bool,
}

/// What names the other repository.
#[derive(Clone, Copy)]
pub(super) enum Referrer<'a> {
    Harness,
    /// A file of the repository at this address.
    File(&'a str),
}

impl Reach {
    pub fn new(settings: &Settings, repository: &str, by: &str) -> Self {
        Self {
            may_read: RepositoryDefaults::may_read(&settings.repositories, repository),
            harnesses: settings.ceiling.named_harnesses(),
            owns_disk: Self::owns_disk(repository, by),
        }
    }

    pub fn owns_disk(repository: &str, by: &str) -> bool {
        by == LOCAL_ADMINISTRATOR && (repository.starts_with('/') || repository.starts_with("file:"))
    }

    /// Differs for any two reaches that differ.
    pub fn scope(&self) -> String {
        serde_json::json!([self.may_read, self.harnesses, self.owns_disk]).to_string()
    }

    /// `name` is the one name of the repository at `url`.
    fn allows(&self, name: &str, url: &str, referrer: Referrer) -> bool {
        let (is_harness, is_from_disk) = match referrer {
            Referrer::Harness => (true, true),
            Referrer::File(parent) => (false, is_local(parent)),
        };
        let mut globs = self.may_read.iter().chain(self.harnesses.iter().filter(|_| is_harness));
        // A path is judged only by where it leads.
        let names = if is_local(url) { &[name][..] } else { &[name, url] };
        (self.owns_disk && is_from_disk && is_local(url))
            || globs.any(|glob| names.iter().any(|name| is_named(glob, name)))
    }
}

/// Only a glob for paths names a path, and `..` could lead out of any.
fn is_named(glob: &str, name: &str) -> bool {
    let glob = glob.strip_prefix("file://").unwrap_or(glob);
    let is_path = name.starts_with('/');
    let fold = |text: &str| if is_path { text.to_owned() } else { text.to_lowercase() };
    glob.starts_with('/') == is_path
        && !name.contains("..")
        && (is_path || !name.contains('%'))
        && Globs::new(&[fold(glob)]).matches(fold(name).trim_start_matches('/').as_bytes())
}

/// Another repository, ready to be read.
pub(super) struct Reached {
    pub remote: Remote,
    /// What the operator would add to allow more than anyone may read. Empty if that is allowed.
    lines: String,
}

impl Reached {
    /// Explains the failure to read `what`. One that will last is a mistake for a person to mend.
    pub fn failure(&self, what: &str, error: anyhow::Error) -> Error {
        match (error.is::<Lasting>(), self.lines.as_str()) {
            (false, _) => error.context(format!("cannot fetch {what}")).into(),
            (true, "") => Error::Invalid(format!("cannot fetch {what}: {error:#}")),
            (true, lines) => Error::Invalid(format!(
                "cannot fetch {what} without a credential ({error:#}); if it is private, {lines}"
            )),
        }
    }
}

impl Engine {
    pub(super) async fn reach(
        &self,
        repository: &Repository,
        url: &str,
        referrer: Referrer<'_>,
    ) -> Result<Reached> {
        let forge = self.forges.at(url);
        let name = match &forge {
            Some(forge) => forge.code.name().to_owned(),
            None if is_local(url) => {
                let path = url.strip_prefix("file://").unwrap_or(url);
                std::fs::canonicalize(path)
                    .map_or_else(|_| path.into(), |path| path.to_string_lossy().into_owned())
            }
            None => url.trim_end_matches('/').trim_end_matches(".git").to_owned(),
        };
        let own = repository.remote(None).await?;
        let address = forge.as_ref().map_or_else(|| url.to_owned(), |forge| forge.code.clone_url());
        let allowed = |remote| Ok(Reached { remote, lines: String::new() });
        if address == own.url {
            return allowed(own);
        } else if repository.reach.allows(&name, url, referrer) {
            return allowed(match forge {
                Some(forge) => remote_of(&*forge.code).await?,
                None => Remote { url: if is_local(url) { name } else { address }, access: Access::Ambient },
            });
        }
        let [reader, other] =
            [&repository.name, &name].map(|name| serde_json::json!([globset::escape(name)]));
        let lines = format!(
            "the operator can merge these lines into the configuration, and restart:\ncoordinator:\n  repositories:\n    \
             - {{ repositories: {reader}, may_read: {other} }}"
        );
        let url = match web_address(&address) {
            Some(_) if address.starts_with("git://") => address,
            Some(web) => web.into(),
            None => {
                return Err(Error::Invalid(format!(
                    "{url} is on the coordinator's disk, or is no URL; {lines}"
                )));
            }
        };
        Ok(Reached { remote: Remote { url, access: Access::Anonymous }, lines })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_operator_names_is_read_with_the_coordinators_access() {
        let (remote, local) = (Referrer::File("https://forge.test/acme/shop"), Referrer::File("/srv/shop"));
        for (glob, by, name, referrer, allowed) in [
            ("acme/payroll", "ci", "Acme/Payroll", remote, true),
            ("acme/*", "ci", "other/payroll", remote, false),
            ("acme/*", "ci", "/acme/payroll", remote, false),
            ("**", "ci", "/srv/private", local, false),
            ("/srv/git/*", "ci", "/srv/git/lib", remote, true),
            ("/srv/git/**", "ci", "/srv/git/../private", local, false),
            ("https://other.test/open/**", "ci", "https://other.test/open/%2e%2e/private", remote, false),
            ("none", "ci", "/srv/harness", Referrer::Harness, true),
            ("none", "ci", "/srv/harness", local, false),
            ("none", "ci", "/srv/private", Referrer::Harness, false),
            ("none", "local", "/srv/private", local, true),
            ("none", "local", "/srv/private", Referrer::Harness, true),
            ("none", "local", "/srv/private", remote, false),
            ("none", "local", "acme/payroll", local, false),
        ] {
            let owns_disk = Reach::owns_disk("/srv/shop", by);
            let reach =
                Reach { may_read: vec![glob.into()], harnesses: vec!["/srv/harness".into()], owns_disk };
            let url = if name.contains(':') || name.starts_with('/') {
                name.into()
            } else {
                format!("git@forge.test:{name}")
            };
            assert_eq!(reach.allows(name, &url, referrer), allowed, "{glob} {by} {name}");
        }
        assert!(!Reach::owns_disk("acme/shop", "local"));
    }
}
