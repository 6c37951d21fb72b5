//! A real Gitea and a stand-in for GitHub, which a test drives as the people and the CI.
//!
//! Gantry reaches either through a [`Proxy`]. What the people do goes around it, and is never counted or failed.

mod gitea;
mod github;
mod people;
mod proxy;
mod serve;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use http::Method;
use serde_json::{Value, json};

pub use people::{Comment, Outcome, PullRequest};
pub use proxy::{Call, Fault, Proxy};
pub use serve::client;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Gitea,
    GitHub,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Person {
    /// Owns the repository.
    Writer,
    /// May read, open issues, comment and review.
    Outsider,
    /// Gantry: it may write, and is no administrator.
    Bot,
}

impl Person {
    const ALL: [Self; 3] = [Self::Writer, Self::Outsider, Self::Bot];

    pub fn login(self) -> &'static str {
        ["writer", "outsider", "gantry-bot"][self as usize]
    }
}

/// One private repository on a forge. Dropping the last one on a GitHub stand-in panics
/// if any request or reply broke GitHub's API description.
pub struct TestForge {
    server: Arc<Server>,
    owner: Person,
    name: String,
    default_branch: String,
}

struct Server {
    kind: Kind,
    /// Not the proxy's.
    url: String,
    tokens: Vec<String>,
    proxy: Proxy,
    secrets: tempfile::TempDir,
    client: reqwest::Client,
    github: Option<github::GitHub>,
}

impl TestForge {
    const WEBHOOK_SECRET: &str = "webhook-secret-for-tests";

    /// A new repository with the branches of the git repository in `folder`, whose `HEAD` is the default.
    pub async fn create(kind: Kind, folder: &Path) -> Self {
        let github = (kind == Kind::GitHub).then(github::GitHub::start);
        let (url, tokens) = match &github {
            Some(github) => (github.url.clone(), github.tokens.clone()),
            None => {
                let gitea = gitea::instance().await;
                (gitea.url.clone(), gitea.tokens.clone())
            }
        };
        let secrets = tempfile::tempdir().unwrap();
        std::fs::write(secrets.path().join("token"), format!("{}\n", tokens[Person::Bot as usize])).unwrap();
        std::fs::write(secrets.path().join("webhook"), Self::WEBHOOK_SECRET).unwrap();
        let server =
            Server { kind, proxy: Proxy::start(&url), url, tokens, secrets, client: serve::client(), github };
        Self::create_on(Arc::new(server), folder).await
    }

    /// Another repository behind the same proxy.
    pub async fn sibling(&self, folder: &Path) -> Self {
        Self::create_on(self.server.clone(), folder).await
    }

    async fn create_on(server: Arc<Server>, folder: &Path) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(1);
        let name = format!("repo-{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let default_branch = serve::git(folder, &["symbolic-ref", "--short", "HEAD"]);
        let settings = json!({ "name": name, "private": true, "default_branch": default_branch });
        server.call(Person::Writer, Method::POST, "user/repos", settings).await.unwrap();
        let forge = Self { server, owner: Person::Writer, name: format!("writer/{name}"), default_branch };
        for (person, role) in [(Person::Bot, "write"), (Person::Outsider, "read")] {
            let path = format!("collaborators/{}", person.login());
            forge.act(Person::Writer, Method::PUT, &path, json!({ "permission": role })).await;
        }
        forge.git(folder, &["push", "--quiet", "--all", &forge.direct_url()]).await;
        // Gitea takes a push in after answering it.
        eventually(|| forge.try_act(forge.owner, Method::GET, "pulls", Value::Null)).await;
        forge
    }

    /// A fork that `owner` owns, behind the same proxy.
    pub async fn fork(&self, owner: Person) -> Self {
        let name =
            self.act(owner, Method::POST, "forks", json!({})).await["full_name"].as_str().unwrap().to_owned();
        Self { server: self.server.clone(), owner, name, default_branch: self.default_branch.clone() }
    }

    pub fn kind(&self) -> Kind {
        self.server.kind
    }

    /// `owner/name`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The forge's address for Gantry, which is the proxy's.
    pub fn url(&self) -> &str {
        &self.server.proxy.url
    }

    pub fn proxy(&self) -> &Proxy {
        &self.server.proxy
    }

    /// The bot's token.
    pub fn token(&self) -> &str {
        &self.server.tokens[Person::Bot as usize]
    }

    /// An entry for `forges:` that enrols this repository. Printed, it is one line of YAML.
    pub fn config(&self) -> Value {
        let file = |name| json!({ "file": self.server.secrets.path().join(name) });
        json!({ "kind": format!("{:?}", self.kind()).to_lowercase(), "url": self.url(), "token": file("token"),
            "webhook_secret": file("webhook"), "repositories": [self.name] })
    }

    /// As [`TestForge::config`], but as a GitHub App. It needs `openssl` to make the key.
    pub fn app_config(&self) -> Value {
        let key = self.server.secrets.path().join("app.pem");
        let mut config = self.config();
        config.as_object_mut().unwrap().remove("token");
        config["app"] = json!({ "id": self.github().install_app(&key), "private_key_file": key });
        config
    }

    /// Makes every token that the GitHub App has minted expire.
    pub fn expire_app_tokens(&self) {
        self.github().expire_app_tokens();
    }

    /// A clone URL that goes around the proxy and holds the owner's credential.
    pub fn direct_url(&self) -> String {
        let credential = format!("://{}:{}@", self.owner.login(), self.server.tokens[self.owner as usize]);
        format!("{}/{}.git", self.server.url.replace("://", &credential), self.name)
    }

    fn github(&self) -> &github::GitHub {
        self.server.github.as_ref().expect("only GitHub has Apps")
    }

    async fn git(&self, folder: &Path, arguments: &[&str]) -> String {
        let mut git = serve::git_command(folder);
        git.args(arguments);
        let output = tokio::process::Command::from(git).output().await.unwrap();
        assert!(output.status.success(), "git {}: {}", arguments[0], String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).trim_end().to_owned()
    }

    async fn act(&self, who: Person, method: Method, path: &str, body: Value) -> Value {
        self.try_act(who, method, path, body).await.unwrap()
    }

    async fn try_act(&self, who: Person, method: Method, path: &str, body: Value) -> Result<Value, String> {
        self.server.call(who, method, &format!("repos/{}/{path}", self.name), body).await
    }
}

impl Server {
    async fn call(&self, who: Person, method: Method, path: &str, body: Value) -> Result<Value, String> {
        let root = if self.kind == Kind::Gitea { "api/v1" } else { "people" };
        let request = self.client.request(method.clone(), format!("{}/{root}/{path}", self.url));
        let reply = request.bearer_auth(&self.tokens[who as usize]).json(&body).send().await.unwrap();
        let (status, text) = (reply.status(), reply.text().await.unwrap());
        match status.is_success() {
            true => Ok(serde_json::from_str(&text).unwrap_or_default()),
            false => Err(format!("{method} {path} as {who:?}: {status} {text}")),
        }
    }
}

/// Gitea does much of its work in queues, and announces none of it.
async fn eventually<T, F: Future<Output = Result<T, String>>>(attempt: impl Fn() -> F) -> T {
    let deadline = tokio::time::Instant::now() + crate::DEADLINE;
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(error) => assert!(tokio::time::Instant::now() < deadline, "{error}"),
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}
