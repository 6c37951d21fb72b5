//! Keeps a ticket's labels and its one status comment in step with its item.

use super::{Engine, Error, Result};
use crate::flow::{Announced, Item, proposal};
use crate::forge::Previous;
use crate::ticket::{CommentId, TicketRef};

impl Engine {
    /// With `interrupted`, an earlier attempt may have written a comment that the item does not know of.
    pub(super) async fn announce(&self, item: &Item, interrupted: bool) -> Announced {
        let comment = match self.tell_forge(item, interrupted).await {
            Ok(comment) => comment,
            Err(error @ Error::Unavailable(_)) => return Announced::Postponed { until: error.retry_at() },
            Err(error) => {
                tracing::warn!(item = %item.id, "cannot update the ticket: {error}");
                None
            }
        };
        Announced::Done { revision: item.notice.revision, moments: item.notice.moments.len(), comment }
    }

    async fn tell_forge(&self, item: &Item, interrupted: bool) -> Result<Option<u64>> {
        let Some((forge, number)) = self.forges.get(&item.request.repository).zip(item.request.ticket.number)
        else {
            return Ok(None);
        };
        let labels = item.pending_labels();
        if !labels.add.is_empty() || !labels.remove.is_empty() {
            match forge
                .tracker
                .relabel(&TicketRef::issue(number), &labels.add, &labels.remove)
                .await
                .map_err(Error::from)
            {
                Err(error @ Error::Unavailable(_)) => return Err(error),
                Err(error) => tracing::warn!(item = %item.id, "cannot change the ticket's labels: {error}"),
                Ok(()) => {}
            }
        }
        let previous = match item.notice.comment {
            Some(id) => Previous::Id(CommentId(id.to_string())),
            None if interrupted || item.notice.failures > 0 || item.notice.revision > 1 => Previous::Unknown,
            None => Previous::Never,
        };
        Ok(forge
            .tracker
            .upsert_comment(
                &TicketRef::issue(number),
                &item.id.to_string(),
                previous,
                &proposal::status_comment(item),
            )
            .await?
            .0
            .parse()
            .ok())
    }
}
