//! Which part of the stand-in answers a call.

use serde_json::json;

use super::repo::Repo;
use super::{Answer, Call, FORBIDDEN, NOT_FOUND, World, text, user};
use crate::forges::serve::git;

impl World {
    pub fn route(&mut self, call: &Call) -> Answer {
        match (call.method, call.path) {
            ("GET", ["user"]) if call.who.only.is_some() => Err(FORBIDDEN),
            ("GET", ["user"]) => Ok((200, user(&call.who.login))),
            ("POST", ["graphql"]) => Ok((200, self.graphql(call))),
            ("POST", ["user", "repos"]) => {
                let branch = text(&call.body["default_branch"]);
                self.create(call, &text(&call.body["name"]), &["init", "--initial-branch", &branch], &branch)
            }
            (_, ["repos", owner, name, path @ ..]) => {
                let repo = self.repos.get_mut(&format!("{owner}/{name}"));
                let repo = repo.filter(|repo| repo.visible_to(call.who)).ok_or(NOT_FOUND)?;
                if path != ["forks"] {
                    return repo.route(&Call { path, ..*call });
                }
                let (source, branch) = (repo.folder.display().to_string(), repo.default_branch.clone());
                self.create(call, name, &["clone", &source], &branch)
            }
            _ => Err(NOT_FOUND),
        }
    }

    fn create(&mut self, call: &Call, name: &str, command: &[&str], default_branch: &str) -> Answer {
        let name = format!("{}/{name}", call.who.login);
        let folder = self.folder.join(format!("{name}.git"));
        git(&self.folder, &[command, &["--bare", "--template=", folder.to_str().unwrap()]].concat());
        let repo = Repo {
            id: self.repos.len() as u64 + 1,
            name: name.clone(),
            url: self.url.clone(),
            folder,
            default_branch: default_branch.into(),
            roles: [(call.who.login.clone(), "admin".into())].into(),
            ..Repo::default()
        };
        self.repos.insert(name.clone(), repo);
        Ok((201, json!({ "full_name": name })))
    }
}

impl Repo {
    fn route(&mut self, call: &Call) -> Answer {
        match (call.method, call.path) {
            // "Get a repository" in GitHub's REST reference.
            ("GET", []) => Ok((200, json!({ "full_name": self.name, "archived": false }))),
            ("PUT", ["collaborators", login]) => {
                self.roles.insert((*login).into(), text(&call.body["permission"]));
                Ok((201, json!({})))
            }
            ("GET", ["collaborators", login, "permission"]) => {
                Ok((200, json!({ "permission": self.roles.get(*login).map_or("none", String::as_str) })))
            }
            ("POST", ["hooks"]) => {
                self.hooks.push(call.body["config"].clone());
                Ok((201, json!({})))
            }
            (_, ["issues", ..]) => self.issue_route(call),
            (_, ["pulls", ..]) => self.pull_route(call),
            (_, ["branches" | "branch_protections" | "rules", ..]) => self.protection_route(call),
            _ => self.ci_route(call),
        }
    }
}
