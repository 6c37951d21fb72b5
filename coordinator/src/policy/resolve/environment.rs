//! What a lane's jobs run in, held against the operator's lists.

use super::Resolver;
use crate::policy::format;
use crate::policy::harness::Harness;
use crate::policy::operator::admits;
use crate::policy::plan::{Environment, Service};
use crate::policy::presets::DEFAULT_IMAGE;
use crate::policy::values::{Commands, text, texts};

/// Lanes written for ynf list these hosts and names so that the agent reaches its model. Here the gateway does that.
const MODEL_HOSTS: [&str; 2] = ["api.anthropic.com", "api.openai.com"];
pub const GATEWAY_NAMES: [&str; 7] = [
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_AUTH_TOKEN",
    "ANTHROPIC_BASE_URL",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "OPENAI_API_KEY",
    "OPENAI_BASE_URL",
    "CODEX_API_KEY",
];

impl Resolver<'_> {
    pub(super) fn environment(&mut self, profile: Option<&str>, has_grant: bool) -> Environment {
        let (run, shared) = (&self.lane.written.run, &*self.lane.shared);
        let (defaults, operator) = (&shared.defaults, &shared.operator);
        let operators_image = text(&operator.image).unwrap_or_else(|| DEFAULT_IMAGE.to_owned());
        let image = run
            .command()
            .and_then(|command| text(&command.image))
            .or(text(&run.image))
            .or(text(&defaults.image));
        let setup = [&run.setup, &defaults.setup, &operator.setup]
            .into_iter()
            .flatten()
            .next()
            .map(Commands::texts)
            .unwrap_or_default();
        let egress = [&run.egress, &defaults.egress, &operator.egress]
            .into_iter()
            .flatten()
            .next()
            .filter(|_| !setup.is_empty());
        let hosts = egress
            .into_iter()
            .flat_map(format::Egress::hosts)
            .filter(|host| !MODEL_HOSTS.contains(&host.as_str()));
        let services = run.services.iter().map(|(name, service)| Service {
            name: name.0.clone(),
            image: service.image.0.clone(),
            env: service.env.clone(),
            argv: service.argv.clone(),
            ready: text(&service.ready).unwrap_or_default(),
        });
        let environment = Environment {
            image: image.unwrap_or_else(|| operators_image.clone()),
            image_user: run.command().is_some_and(|command| command.image_user),
            env: texts(&run.env)
                .into_iter()
                .filter(|name| !has_grant || !GATEWAY_NAMES.contains(&name.as_str()))
                .collect(),
            hosts: hosts.collect(),
            setup,
            lockfiles: run.lockfiles.as_deref().map(texts),
            services: services.collect(),
            history: run.history,
            allow_dependency_changes: run.allow_dependency_changes,
            worker_labels: run.worker_labels.clone(),
        };

        let images = environment
            .services
            .iter()
            .map(|service| (format!("run.services.{}.image", service.name), &service.image));
        for (path, image) in images.chain([("run.image".to_owned(), &environment.image)]) {
            if *image != operators_image && !admits(&self.ceiling.images, image) {
                self.misfit(path, format!("the image {image} is not among the operator's `images`"));
            }
        }
        let beyond = self.ceiling.hosts_beyond(&environment.hosts);
        if !beyond.is_empty() {
            self.over_ceiling(
                "run.egress",
                format!("the operator's `setup_hosts` do not allow {}", beyond.join(", ")),
            );
        }
        let passed = self.harness.map(|Harness { manifest, .. }| {
            profile
                .and_then(|name| manifest.profiles.get(name)?.env_passthrough.as_ref())
                .unwrap_or(&manifest.env_passthrough)
        });
        for name in run.env.iter().filter(|name| environment.env.contains(&name.0)) {
            if !self.ceiling.env.contains(name) {
                self.over_ceiling("run.env", format!("{} is not among the operator's `env` names", name.0));
            }
            if passed.is_some_and(|passed| !passed.contains(&name.0)) {
                self.misfit("run.env", format!("{} is not in the harness's env_passthrough", name.0));
            }
        }
        environment
    }
}
