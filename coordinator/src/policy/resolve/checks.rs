//! Turns a harness's sensors and a lane's `checks` into checks, reviewers and required CI results.

use std::collections::BTreeMap;

use super::{Resolver, read_only_agent};
use crate::policy::document::unknown;
use crate::policy::format::Category;
use crate::policy::harness::{OnMissing, SensorRole, Source};
use crate::policy::plan::{Check, Plan, RequiredCi, Runner, Stage, Tolerance, Vendor};
use crate::policy::values::{Either, Shell, text};
use crate::policy::{Refusal, placeholders, scope, scripts};

impl Resolver<'_> {
    pub(super) fn add_sensors(
        &mut self,
        plan: &mut Plan,
        profile: Option<&str>,
        vendor: Vendor,
    ) -> Result<(), Refusal> {
        let Some((harness, agent)) = self.harness.zip(self.lane.written.run.agent()) else { return Ok(()) };
        let Some(sensors) = harness.sensors.get(&profile.map(str::to_owned)) else {
            let profiles = harness.manifest.profiles.keys().map(String::as_str);
            self.agent_misfit("profile", unknown("profile", profile.unwrap_or_default(), profiles));
            return Ok(());
        };
        let sensors = sensors.as_ref().map_err(|problems| Refusal::Unfit(problems.to_string()))?;
        self.sensors = Some(sensors);

        for (name, (sensor, place)) in sensors {
            let blocking = sensor.tolerance == Tolerance::Blocking;
            let verifier = sensor.role == Some(SensorRole::ConvergenceVerifier);
            let mut cannot =
                |why: &str| self.agent_misfit("harness", format!("the sensor `{name}` ({place}) {why}"));
            match &sensor.source {
                Source::Command(command) => plan.checks.push(Check {
                    name: name.clone(),
                    command: command.0.clone(),
                    tolerance: sensor.tolerance,
                    behaviour: Category::is_behaviour(sensor.category),
                    matches: text(&sensor.output.matches),
                    ratchet: sensor.ratchet,
                    version_command: text(&sensor.version_command),
                    verifier,
                    ..Check::default()
                }),
                Source::Files(_) | Source::Focus(_) if verifier => {
                    cannot("cannot be a convergence-verifier without a command")
                }
                Source::Files(_) if blocking => cannot(
                    "judges files by their age, which a git tree lacks; give it a command, or the tolerance `report`",
                ),
                Source::Focus(focus) => {
                    let focus = match focus {
                        Either::Short(name) => self.focus("harness", name),
                        Either::Long(focus) => Some(focus),
                    };
                    let runner =
                        Runner::Agent(read_only_agent(vendor, focus.map_or("", |focus| &focus.prompt)));
                    let stage = Stage { name: name.clone(), runner, ..Stage::default() };
                    plan.review.reviewers.push(Stage { advisory: !blocking, required: blocking, ..stage });
                }
                Source::GithubStatus(ci) | Source::GithubCheck(ci) if blocking => {
                    let on_head = ci.repo.is_none() && ci.reference.as_ref().is_none_or(|it| it == "HEAD");
                    let wants_success = ci.require.as_ref().is_none_or(|state| state == "success");
                    match ci.context.as_ref().or(ci.name.as_ref()) {
                        Some(name) if on_head && wants_success => plan.required_ci.push(RequiredCi {
                            name: name.clone(),
                            app: ci.app.clone(),
                            may_be_missing: ci.on_missing == Some(OnMissing::Pass),
                        }),
                        _ => cannot(
                            "must name a context or a check, and can only require success on the proposal's own head",
                        ),
                    }
                }
                Source::Files(_) | Source::GithubStatus(_) | Source::GithubCheck(_) => {}
            }
        }
        self.narrow(&mut plan.checks, &agent.sensor_scope);
        Ok(())
    }

    fn narrow(&mut self, checks: &mut [Check], scopes: &BTreeMap<String, Shell>) {
        for (name, template) in scopes {
            let key = format!("sensor_scope.{name}");
            let Some(check) = checks.iter_mut().find(|check| check.name == *name) else {
                let names = checks.iter().map(|check| check.name.as_str());
                self.agent_misfit(&key, unknown("command sensor", name, names));
                continue;
            };
            let widens = |scope: &str| {
                let why = scope::narrows(&check.command, scope).err()?;
                Some(format!("`{scope}` does not narrow `{}`: {why}", check.command))
            };
            let sample = placeholders::substitute(&template.0, |_| Ok("x".to_owned())).unwrap_or_default();
            let command = self.fill(&template.0);
            if let Some(why) = widens(&sample) {
                self.agent_misfit(&key, why);
            } else if let Some(why) = widens(&command).filter(|_| self.labels.is_some()) {
                self.label_refusal.get_or_insert(Refusal::Label(format!("with this ticket's labels, {why}")));
            }
            check.command = command;
        }
    }

    pub(super) fn is_sensor(&self, name: &str) -> bool {
        self.sensors.is_some_and(|sensors| sensors.contains_key(name))
    }

    pub(super) fn add_checks(&mut self, plan: &mut Plan) {
        for (name, written) in &self.lane.written.checks {
            if self.is_sensor(&name.0) {
                let why =
                    "the harness has a sensor of this name, and a lane cannot replace it; rename the check";
                self.misfit(format!("checks.{}", name.0), why);
            }
            let check = match written {
                Either::Short(command) => Check { command: self.fill(&command.0), ..Check::default() },
                Either::Long(check) => Check {
                    command: self.fill(&check.command.0),
                    tolerance: check.tolerance,
                    behaviour: Category::is_behaviour(check.category),
                    matches: text(&check.matches),
                    ratchet: check.ratchet,
                    version_command: text(&check.version_command),
                    timeout: check.timeout,
                    ..Check::default()
                },
            };
            if check.timeout.is_some_and(|timeout| timeout.0.is_zero()) {
                self.misfit(format!("checks.{}.timeout", name.0), "a timeout must be more than zero");
            }
            plan.checks.push(Check { name: name.0.clone(), disclosed: true, ..check });
        }
        plan.rules.check_scripts =
            scripts::check_scripts(plan.checks.iter().map(|check| check.command.as_str()));
    }
}
