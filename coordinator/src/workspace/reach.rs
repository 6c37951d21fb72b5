//! With what access one repository's files may have another repository read: as a submodule, a harness or for LFS.

use super::{Workspace, remote_of};
use crate::Settings;
use crate::error::{Error, Result};
use crate::flow::LOCAL_ADMINISTRATOR;
use crate::gate::Globs;
use crate::ids::ObjectId;
use crate::policy::RepositoryDefaults;
use crate::repo::{Access, PermanentError, Remote, is_local, web_address};

/// What the operator allows one repository.
#[derive(Debug)]
pub(super) struct ReadRights {
    may_read: Vec<String>,
    harnesses: Vec<String>,
    /// The repository is on this machine, and so is its administrator, whose disk it is.
    pub owns_disk: bool,
}

/// What names the other repository.
#[derive(Clone, Copy)]
pub enum Referrer<'a> {
    Harness,
    /// A file of the repository at this address.
    File(&'a str),
}

impl ReadRights {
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

    /// Differs for any two sets of rights that differ.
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
pub struct OtherRepository {
    pub remote: Remote,
    /// What the operator would add to allow more than anyone may read. Empty if that is allowed.
    fix: String,
}

impl OtherRepository {
    /// Explains the failure to read `what`. One that will last is a mistake for a person to mend.
    pub fn failure(&self, what: &str, error: anyhow::Error) -> Error {
        match (error.is::<PermanentError>(), self.fix.as_str()) {
            (false, _) => Error::Unavailable(error.context(format!("cannot fetch {what}"))),
            (true, "") => Error::Invalid(format!("cannot fetch {what}: {error:#}")),
            (true, fix) => Error::Invalid(format!(
                "cannot fetch {what} without a credential ({error:#}); if it is private, {fix}"
            )),
        }
    }
}

impl Workspace {
    /// Fetches the commit that a harness is pinned to, unless the mirror has it.
    pub async fn require_pin(&self, url: &str, reference: &str, commit: ObjectId) -> Result<()> {
        let source = self.reach(url, Referrer::Harness).await?;
        let fetch = || async {
            if !self.has(commit).await? {
                let fetched = self.mirror.fetch(&source.remote, &commit.to_string()).await;
                fetched.map_err(|error| source.failure(&format!("the harness {url}@{reference}"), error))?;
            }
            Ok(())
        };
        self.commits.get(commit, fetch).await
    }

    pub async fn reach(&self, url: &str, referrer: Referrer<'_>) -> Result<OtherRepository> {
        let forge = self.forges.at(url).map(|forge| forge.code);
        let name = match &forge {
            Some(forge) => forge.name().to_owned(),
            None if is_local(url) => {
                let path = url.strip_prefix("file://").unwrap_or(url);
                std::fs::canonicalize(path)
                    .map_or_else(|_| path.into(), |path| path.to_string_lossy().into_owned())
            }
            None => url.trim_end_matches('/').trim_end_matches(".git").to_owned(),
        };
        let own = self.remote(None).await?;
        let address = forge.as_ref().map_or_else(|| url.to_owned(), |forge| forge.clone_url());
        let allowed = |remote| Ok(OtherRepository { remote, fix: String::new() });
        if address == own.url {
            return allowed(own);
        } else if self.rights.allows(&name, url, referrer) {
            return allowed(match forge {
                Some(forge) => remote_of(&*forge).await?,
                None => Remote { url: if is_local(url) { name } else { address }, access: Access::Ambient },
            });
        }
        let [reader, other] = [&self.name, &name].map(|name| serde_json::json!([globset::escape(name)]));
        let fix = format!(
            "the operator can merge these lines into the configuration, and restart:\ncoordinator:\n  repositories:\n    \
             - {{ repositories: {reader}, may_read: {other} }}"
        );
        let url = match web_address(&address) {
            Some(_) if address.starts_with("git://") => address,
            Some(web) => web.into(),
            None => {
                return Err(Error::Invalid(format!(
                    "{url} is on the coordinator's disk, or is no URL; {fix}"
                )));
            }
        };
        Ok(OtherRepository { remote: Remote { url, access: Access::Anonymous }, fix })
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
            let owns_disk = ReadRights::owns_disk("/srv/shop", by);
            let reach =
                ReadRights { may_read: vec![glob.into()], harnesses: vec!["/srv/harness".into()], owns_disk };
            let url = if name.contains(':') || name.starts_with('/') {
                name.into()
            } else {
                format!("git@forge.test:{name}")
            };
            assert_eq!(reach.allows(name, &url, referrer), allowed, "{glob} {by} {name}");
        }
        assert!(!ReadRights::owns_disk("acme/shop", "local"));
    }
}
