//! What a signed webhook says. A delivery only says where to look: the evidence is always read from the API.

use crate::ids::ObjectId;
use crate::ticket::TicketRef;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Delivery {
    /// The repository's name.
    pub repository: String,
    /// The same when a delivery is repeated.
    pub id: String,
    /// The issues and pull requests concerned.
    pub subjects: Vec<TicketRef>,
    /// The commit that was pushed or checked.
    pub head: Option<ObjectId>,
    pub hint: Hint,
}

/// What kind of thing happened. A hint only saves API calls that would find nothing, as after Gantry's own writes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Hint {
    Closed,
    IssueChanged,
    PullOpened,
    /// A pull request or its CI changed.
    PullChanged,
    Reviewed,
    Commented,
    /// Gantry's own comment, a run that has not finished, or a push, for which a pull request gets its own delivery.
    Chatter,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the signature is missing or wrong; give the webhook the forge's `webhook_secret`")]
    Signature,
    #[error("the delivery has no id or is not JSON; set the webhook's content type to application/json")]
    Malformed,
    #[error("the delivery concerns no enrolled repository; add it to the forge's `repositories`")]
    NotEnrolled,
}
