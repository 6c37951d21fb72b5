//! What a lane's jobs run in, checked against the operator's lists.

use super::Resolver;
use crate::policy::format;
use crate::policy::harness::Harness;
use crate::policy::operator::admits;
use crate::policy::plan::{Environment, Runner, Service};
use crate::policy::presets::DEFAULT_IMAGE;
use crate::policy::values::{Commands, text, texts};
use crate::policy::ynf::{GATEWAY_NAMES, MODEL_HOSTS};

impl Resolver<'_> {
    pub(super) fn environment(&mut self, profile: Option<&str>, runner: &Runner) -> Environment {
        let (run, shared) = (&self.lane.written.run, &*self.lane.shared);
        let (defaults, operator) = (&shared.defaults, &shared.operator);
        let operators_image = text(&operator.image).unwrap_or_else(|| DEFAULT_IMAGE.to_owned());
        let commands_image = run.command().and_then(|command| text(&command.image));
        let image = commands_image.or(text(&run.image)).or(text(&defaults.image));
        let setup = run.setup.as_ref().or(defaults.setup.as_ref()).or(operator.setup.as_ref());
        let setup = setup.map(Commands::texts).unwrap_or_default();
        let egress = run.egress.as_ref().or(defaults.egress.as_ref()).or(operator.egress.as_ref());
        let hosts = egress.filter(|_| !setup.is_empty()).into_iter().flat_map(format::Egress::hosts);
        let mut env = texts(&run.env);
        env.retain(|name| runner.grant().is_none() || !GATEWAY_NAMES.contains(&name.as_str()));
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
            env,
            hosts: hosts.filter(|host| !MODEL_HOSTS.contains(&host.as_str())).collect(),
            setup,
            lockfiles: run.lockfiles.as_deref().map(texts),
            services: services.collect(),
            history: run.history,
            allow_dependency_changes: run.allow_dependency_changes,
            worker_labels: run.worker_labels.clone(),
        };

        let services = environment.services.iter();
        let images = services.map(|it| (format!("run.services.{}.image", it.name), &it.image));
        for (path, image) in images.chain([("run.image".to_owned(), &environment.image)]) {
            if *image != operators_image && !admits(&self.ceiling.images, image) {
                self.misfit(path, format!("the image {image} is not among the operator's `images`"));
            }
        }
        let beyond = self.ceiling.hosts_beyond(&environment.hosts).join(", ");
        if !beyond.is_empty() {
            self.over_ceiling("run.egress", format!("the operator's `setup_hosts` do not allow {beyond}"));
        }
        let passed = self.harness.map(|Harness { manifest, .. }| {
            let of_profile = profile.and_then(|name| manifest.profiles.get(name)?.env_passthrough.as_ref());
            of_profile.unwrap_or(&manifest.env_passthrough)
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
