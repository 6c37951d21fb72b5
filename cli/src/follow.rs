//! Follows an item, across restarts of the coordinator: live on a terminal, and in plain lines elsewhere.

use std::cell::Cell;
use std::io::IsTerminal;
use std::time::Duration;

use backon::{ConstantBuilder, RetryableWithContext};
use futures::future::OptionFuture;
use gantry_proto::v1::watch_response::Update;
use gantry_proto::v1::{self, Item, ItemRequest, State, Until, WatchRequest};
use indicatif::{ProgressBar, ProgressStyle};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{Instant, sleep};

use crate::client::Client;
use crate::failure::{Exit, Failure, Result};
use crate::output::{Format, Width, headline, note, printable};
use crate::view;
use crate::wait::Wait;

/// How long a coordinator may stay away before following gives up. The item goes on regardless.
const MAX_OUTAGE: Duration = Duration::from_secs(120);
const RECONNECT_DELAY: Duration = Duration::from_millis(200);

/// Off a terminal, a wait that lasts this long is worth a line.
const NOTICEABLE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Start {
    Submitted,
    Existing,
}

/// Passes on each update until the item gets as far as `until`.
pub async fn watch<'a, F: FnMut(Update)>(
    client: &'a mut Client,
    id: &str,
    until: Until,
    on: F,
) -> Result<()> {
    let entries_seen = &Cell::new(0);
    let outage_began = &Cell::new(None);
    let attempt = |(client, mut on): (&'a mut Client, F)| async move {
        let stream = async {
            if outage_began.get().is_some() {
                client.reconnect().await;
            }
            let request = WatchRequest { id: id.to_owned(), skip: entries_seen.get(), until: until.into() };
            let mut updates = client.operator.watch(request).await?.into_inner();
            let broke = |_: &_| outage_began.set(Some(Instant::now()));
            while let Some(message) = updates.message().await.inspect_err(broke)? {
                entries_seen
                    .update(|seen| seen + u32::from(matches!(message.update, Some(Update::Entry(_)))));
                message.update.map(&mut on);
            }
            Ok(())
        };
        let ended = stream.await;
        ((client, on), ended)
    };
    let may_pass = |failure: &Failure| {
        let began = outage_began.get().unwrap_or_else(Instant::now);
        outage_began.set(Some(began));
        failure.exit == Exit::Unreachable && began.elapsed() < MAX_OUTAGE
    };
    let delays = ConstantBuilder::new().with_delay(RECONNECT_DELAY).without_max_times();
    attempt.retry(delays).context((client, on)).when(may_pass).await.1
}

/// Completes at Ctrl-C, SIGTERM or the terminal's closing, which from now on no longer end the process.
pub fn interruption() -> Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut hang_up = (!ignores_hang_ups()).then(|| signal(SignalKind::hangup())).transpose()?;
    Ok(async move {
        tokio::select! {
            Some(_) = OptionFuture::from(hang_up.as_mut().map(Signal::recv)) => {}
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// Whether SIGHUP is ignored, as under `nohup`. Listening for it would undo that.
fn ignores_hang_ups() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    ignored.is_some_and(|signals| signals & 1 << (SignalKind::hangup().as_raw_value() - 1) != 0)
}

/// Follows an item to its end, prints it, and gives the exit code of `gantry run`.
pub async fn follow(
    client: &mut Client,
    item: Item,
    start: Start,
    wait: Wait,
    format: Format,
) -> Result<Exit> {
    let (id, interrupted) = (item.id.clone(), interruption()?);
    let display = Display::new(&item);
    let (latest, seen) = tokio::sync::watch::channel(item);
    let mut last_progress = String::new();
    let watched = watch(client, &id, wait.until, |update| match update {
        Update::Entry(entry) if display.keeps_progress() && repeats(&entry, &last_progress) => {}
        Update::Entry(entry) => display.line(&entry.message),
        Update::Progress(text) => {
            display.progress(&text);
            last_progress = text;
        }
        Update::Item(item) => drop(latest.send_replace(item)),
    });
    let mut credit = seen.clone();
    let cut_short = tokio::select! {
        Ok(()) = async { credit.wait_for(|item| item.out_of_credit).await.map(drop) } => Some(Exit::Unsuccessful),
        watched = watched => watched.map(|()| None)?,
        never = display.waits(seen.clone()) => never,
        () = wait.run_out() => Some(Exit::TimedOut),
        () = interrupted => Some(Exit::Interrupted),
    };
    drop(display);
    let mut item = seen.borrow().clone();
    let (wait_again, cancel) = (format!("`gantry items wait {id}`"), format!("`gantry items cancel {id}`"));
    if item.out_of_credit {
        let fix = format!("add some, then run `gantry providers resume` and {wait_again}");
        note(format!("the model account has no credit; {fix}"));
    } else if cut_short.is_some() {
        // An item that was left open would start up unasked under the next `gantry up`.
        let is_open = matches!(item.state(), State::Ready | State::Running);
        if client.is_own && start == Start::Submitted && is_open {
            item = client.operator.cancel(ItemRequest { id }).await.map_or(item, tonic::Response::into_inner);
        } else {
            note(format!("stopped following; {wait_again} goes on, and {cancel} stops the item"));
        }
    }
    view::item(&item, format);
    Ok(cut_short.unwrap_or(match item.state() {
        State::Proposed | State::InReview | State::Done => Exit::Success,
        State::Ignored => Exit::StartRefused,
        _ => Exit::Unsuccessful,
    }))
}

/// An agent's reply comes twice: as progress, on one line and perhaps cut short, and then in the log.
fn repeats(entry: &v1::LogEntry, progress: &str) -> bool {
    let squeezed = |text: &str| text.replace(|c: char| c.is_whitespace() || c.is_control(), "");
    let (reply, shown) = (squeezed(&entry.message), squeezed(progress));
    entry.r#type == "assistant_message"
        && (reply == shown || shown.strip_suffix('…').is_some_and(|start| reply.starts_with(start)))
}

/// A spinner under the log's lines, when standard error is a terminal.
struct Display(Option<ProgressBar>);

impl Display {
    fn new(item: &Item) -> Self {
        note(format!("item {}", item.id));
        Self(std::io::stderr().is_terminal().then(|| {
            let style = ProgressStyle::with_template("{spinner:.cyan} {elapsed:>3.dim} {wide_msg}");
            let spinner = ProgressBar::new_spinner()
                .with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()));
            spinner.enable_steady_tick(Duration::from_millis(100));
            spinner
        }))
    }

    fn keeps_progress(&self) -> bool {
        self.0.is_none()
    }

    fn line(&self, message: &str) {
        let text = format!("  {}", headline(message, Width::Line));
        match &self.0 {
            Some(spinner) => spinner.println(text),
            None => note(text),
        }
    }

    fn progress(&self, text: &str) {
        match &self.0 {
            Some(spinner) => spinner.set_message(headline(text, Width::Line)),
            None => self.line(&format!("  {text}")),
        }
    }

    /// Shows what the item is waiting for, whenever that changes.
    async fn waits<Never>(&self, mut item: tokio::sync::watch::Receiver<Item>) -> Never {
        loop {
            let waiting = format!("waiting for {}", printable(&item.borrow_and_update().waiting_for));
            let show = async {
                if self.keeps_progress() {
                    sleep(NOTICEABLE).await;
                }
                self.progress(&waiting);
                std::future::pending().await
            };
            tokio::select! {
                () = show => {}
                Ok(()) = item.changed() => {}
            }
        }
    }
}

impl Drop for Display {
    fn drop(&mut self) {
        self.0.iter().for_each(ProgressBar::finish_and_clear);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_reply_that_was_just_shown_as_progress_repeats_it() {
        for (kind, message, progress, repeats) in [
            ("assistant_message", "Done.\n\nAll  pass.", "Done. All pass.", true),
            ("assistant_message", "A long reply", "A long r…", true),
            ("assistant_message", "Done. All pass.", "Done.", false),
            ("assistant_message", "Done.", "", false),
            ("turn_end", "Done.", "Done.", false),
        ] {
            let entry =
                super::v1::LogEntry { r#type: kind.into(), message: message.into(), ..Default::default() };
            assert_eq!(super::repeats(&entry, progress), repeats, "{message:?} after {progress:?}");
        }
    }
}
