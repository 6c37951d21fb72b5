//! What a lane's `when` entries mean in Gantry.

use crate::policy::format;
use crate::policy::plan::{Action, Kind, Reaction, Trigger};
use crate::policy::values::{Either, UpTo};

/// Only work that converged is proposed, and only in the way that suits the lane's kind.
pub fn action(kind: Kind, trigger: Trigger, written: format::Action) -> Action {
    use format::Action::*;
    match (written, kind) {
        (OpenPr, Kind::Originate) | (PushCommit, Kind::Adopt) if trigger == Trigger::Converged => {
            Action::Propose
        }
        (OpenPr | PushCommit | Escalate | RequestReview, _) => Action::Escalate,
        (Quarantine, _) => Action::Quarantine,
        (Comment, _) => Action::Comment,
        (Close, _) => Action::Close,
    }
}

/// The bound on `resume_with` when a lane gives none.
pub const MAX_RESUMES: u32 = 10;

pub fn reaction(kind: Kind, trigger: Trigger, written: &Either<format::Action, format::Repeat>) -> Reaction {
    match written {
        Either::Short(written) => Reaction::Act(action(kind, trigger, *written)),
        Either::Long(repeat) => {
            let then = repeat.then.map_or(Action::Escalate, |written| action(kind, trigger, written));
            match repeat.resume_with {
                // The trigger decides what the agent is shown, whichever evidence the lane names.
                Some(_) => Reaction::Resume { max: repeat.max.map_or(MAX_RESUMES, UpTo::small), then },
                None => Reaction::Retry { times: repeat.retry.map_or(0, UpTo::small), then },
            }
        }
    }
}
