//! The one place that knows every service: it builds them, and starts the background tasks.

use std::sync::Arc;

use tokio::sync::Notify;

use crate::api::{self, Limits, Services};
use crate::background::Supervisor;
use crate::dispatch::{Accounts, Auditor, Dispatcher, Fleet, Jobs};
use crate::forge::Forges;
use crate::intake::{Intake, Poller};
use crate::items::{Focus, Items, Watchers};
use crate::landing::Landing;
use crate::loader::PolicyLoader;
use crate::metrics::Gauges;
use crate::pacing::Pacer;
use crate::shadow::Shadows;
use crate::store::{Blobs, Store};
use crate::tasks::{ClaimKeeper, Handoff, Scheduler, SignalListener, Tasks, Timers};
use crate::tokens::Tokens;
use crate::workspace::{MirrorSweep, Workspaces};
use crate::{Host, Settings};

/// Builds a struct from shared handles of the same names, and then any other fields.
macro_rules! wire {
    ($service:ident { $($shared:ident),* $(; $($field:ident: $value:expr),*)? }) => {
        $service { $($shared: $shared.clone(),)* $($($field: $value),*)? }
    };
}

pub fn start(
    settings: Settings,
    host: &Host,
    store: Store,
    blobs: Blobs,
    forges: Forges,
) -> (Arc<Services>, Arc<Gauges>) {
    let (settings, store, blobs, forges) =
        (Arc::new(settings), Arc::new(store), Arc::new(blobs), Arc::new(forges));
    let (lease_term, max_open_proposals) = (settings.lease.0, settings.max_open_proposals);
    let supervisor = Supervisor::default();
    let watchers = Arc::new(Watchers::default());
    let focus = Arc::new(if host.is_standing { Focus::Everything } else { Focus::Only(Default::default()) });
    let only_providers = host.only_providers.as_deref().map(|offered| api::providers(offered).collect());

    let (items, claimed) = Items::new(store.clone(), focus.clone(), watchers.clone(), max_open_proposals);
    let items = Arc::new(items);
    let mirrors = host.state_dir.join("mirrors");
    let workspaces = Arc::new(Workspaces::new(settings.clone(), forges.clone(), blobs.clone(), mirrors));
    let policies = Arc::new(PolicyLoader::new(settings.clone(), store.clone(), only_providers));
    let fleet = Arc::new(Fleet::new(store.clone(), items.clone(), supervisor.clone(), lease_term));
    let accounts = Arc::new(wire!(Accounts { store, fleet }));
    let pacer = Arc::new(wire!(Pacer { store, policies, focus, max_open_proposals }));
    let intake = Arc::new(wire!(Intake { store, items, focus, workspaces, policies }));
    let tasks = wire!(Tasks {
        settings, store, blobs, forges, focus, items, workspaces, policies, pacer;
        auditor: wire!(Auditor { store, items, fleet, focus, workspaces, policies })
    });
    let scheduler = Scheduler::new(tasks, supervisor.clone());

    let wake_timers = Arc::new(Notify::new());
    supervisor.run(wire!(SignalListener { store, fleet, watchers, wake_timers; subscription: None }));
    supervisor.run(wire!(Timers { scheduler, fleet; wake: wake_timers }));
    supervisor.run(Handoff(scheduler.clone(), claimed));
    supervisor.run(ClaimKeeper(scheduler));
    supervisor.run(wire!(Dispatcher { store, items, fleet, focus }));
    supervisor.run(MirrorSweep(workspaces.clone()));
    for forge in forges.enrolled().into_iter().filter(|_| !focus.is_narrow()) {
        supervisor.run(Poller::new(intake.clone(), forge, settings.poll_interval.0));
    }
    let gauges = Arc::new(wire!(Gauges { store, forges, lease_term }));
    gauges.register();

    let services = wire!(Services {
        settings, supervisor, forges, items, workspaces, policies, fleet, accounts, pacer, intake;
        jobs: wire!(Jobs { store, blobs, items, workspaces, fleet, accounts }),
        landing: wire!(Landing { store, items, workspaces, policies }),
        shadows: wire!(Shadows { settings, items, workspaces, policies }),
        tokens: Tokens::new(store),
        limits: Limits::new(settings.limits),
        spool_dir: host.state_dir.clone()
    });
    (Arc::new(services), gauges)
}
