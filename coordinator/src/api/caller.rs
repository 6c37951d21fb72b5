//! What an operator may do.

use std::sync::Arc;

use tonic::Status;

use super::auth::admitted;
use crate::api::Services;
use crate::flow::Item;
use crate::gate::Globs;

/// In place of a repository's name. Only a token with no list of repositories matches it.
pub const EVERY_REPOSITORY: &str = "";

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Role {
    View,
    Submit,
    SubmitInline,
    Approve,
    Admin,
}

impl Role {
    pub fn to_submit(lanes_yaml: &str) -> Self {
        if lanes_yaml.is_empty() { Self::Submit } else { Self::SubmitInline }
    }
}

/// A person or a CI system.
#[derive(Clone)]
pub struct Caller {
    /// Recorded with every change that it makes.
    pub name: String,
    pub roles: Vec<Role>,
    /// Globs. Empty: every repository that is served.
    pub repositories: Vec<String>,
}

impl Caller {
    pub fn of<T>(request: &tonic::Request<T>) -> Result<Self, Status> {
        admitted(request)
    }

    pub fn sees(&self, repository: &str) -> bool {
        let matches = |glob: &String| {
            // `Globs` drops a pattern's leading slash, which here marks a path on this machine.
            let name = if glob.starts_with('/') { repository.strip_prefix('/') } else { Some(repository) };
            name.is_some_and(|name| Globs::new(std::slice::from_ref(glob)).matches(name.as_bytes()))
        };
        self.repositories.is_empty() || (!repository.is_empty() && self.repositories.iter().any(matches))
    }

    fn has(&self, role: Role) -> bool {
        self.roles.iter().any(|granted| match (*granted, role) {
            (Role::Admin, _) | (_, Role::View) | (Role::SubmitInline, Role::Submit) => true,
            (granted, role) => granted == role,
        })
    }

    pub fn require(&self, role: Role, repository: &str) -> Result<(), Status> {
        let denied = || {
            let scope = if repository.is_empty() { "every repository" } else { "this repository" };
            Status::permission_denied(format!("the token `{}` lacks the role `{role}` on {scope}", self.name))
        };
        (self.has(role) && self.sees(repository)).then_some(()).ok_or_else(denied)
    }

    pub fn require_admin(&self) -> Result<(), Status> {
        self.require(Role::Admin, EVERY_REPOSITORY)
    }

    /// The item, if the caller has `role` on its repository.
    pub async fn item(&self, services: &Services, role: Role, id: &str) -> Result<Arc<Item>, Status> {
        let item = services.items.named(id).await?;
        self.require(role, &item.request.repository).map(|()| item)
    }

    /// As [`Caller::require`], for a repository that the caller named and the coordinator is about to open.
    pub fn require_to_open(&self, services: &Services, role: Role, repository: &str) -> Result<(), Status> {
        match services.forges.get(repository) {
            Some(forge) => self.require(role, forge.code.name()),
            None => self.require_off_forge(role, repository),
        }
    }

    /// A repository that is on no forge is reached with the coordinator's own access to disks and hosts,
    /// so only an administrator, or a token that names it, may use one. With `..`, a name can match a glob
    /// and still lead outside it.
    fn require_off_forge(&self, role: Role, repository: &str) -> Result<(), Status> {
        self.require(role, repository)?;
        let is_named = !self.repositories.is_empty() && !repository.contains("..");
        if is_named { Ok(()) } else { self.require_admin() }
    }
}

#[cfg(test)]
mod tests {
    use super::{Caller, Role};

    #[test]
    fn a_repository_on_no_forge_needs_a_glob_that_holds_it_or_an_unlimited_administrator() {
        for (role, glob, repository, allowed) in [
            (Role::Admin, None, "/srv/git/../private", true),
            (Role::Submit, None, "/srv/git/shop", false),
            (Role::Submit, Some("/srv/git/**"), "/srv/git/shop", true),
            (Role::Submit, Some("/srv/git/**"), "/srv/private", false),
            (Role::Submit, Some("/srv/git/**"), "/srv/git/../private", false),
            (Role::Admin, Some("/srv/git/**"), "/srv/git/../private", false),
            (Role::View, Some("/srv/git/**"), "/srv/git/shop", false),
        ] {
            let repositories = Vec::from_iter(glob.map(String::from));
            let caller = Caller { name: "ci".into(), roles: vec![role], repositories };
            let answer = caller.require_off_forge(Role::Submit, repository);
            assert_eq!(answer.is_ok(), allowed, "{role:?} {glob:?} {repository}");
        }
    }
}
