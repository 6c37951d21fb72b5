//! The migration from format 1, when things go wrong around it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, UnixStream};
use tokio::task::JoinSet;

use super::*;

/// Where a coordinator was cut off from Redis.
#[derive(PartialEq)]
enum Cut {
    OnTheWay,
    BeforeTheLastStep,
}

/// Relays connections to Redis until they have sent `budget` bytes in all, or the migration's last command.
async fn relay(listener: &TcpListener, redis: &Redis, budget: usize) -> Cut {
    let (sent, mut connections) = (Arc::new(AtomicUsize::new(0)), JoinSet::new());
    loop {
        let client = tokio::select! {
            accepted = listener.accept() => accepted.unwrap().0,
            Some(Ok(Some(cut))) = connections.join_next() => return cut,
        };
        let server = UnixStream::connect(redis.url().trim_start_matches("unix://")).await.unwrap();
        let ((mut commands, mut to_client), (mut replies, mut to_server)) =
            (client.into_split(), server.into_split());
        connections.spawn(async move { tokio::io::copy(&mut replies, &mut to_client).await.ok().and(None) });
        let sent = sent.clone();
        connections.spawn(async move {
            let mut chunk = Vec::new();
            while commands.read_buf(&mut chunk).await.ok()? > 0 {
                if String::from_utf8_lossy(&chunk).contains("DEL\r\n$12\r\ngantry:holds") {
                    return Some(Cut::BeforeTheLastStep);
                }
                let room = budget.saturating_sub(sent.fetch_add(chunk.len(), Ordering::SeqCst));
                to_server.write_all(&chunk[..room.min(chunk.len())]).await.ok()?;
                if room < chunk.len() {
                    return Some(Cut::OnTheWay);
                }
                chunk.clear();
            }
            None
        });
    }
}

#[tokio::test]
async fn a_migration_that_is_killed_again_and_again_loses_nothing() {
    let restored = restore(&fixtures().join("1-full")).await;
    let count = "local old = 0; for _, key in ipairs(redis.call('keys', 'gantry:item:*')) do
        old = old + 1 - redis.call('hexists', key, 'kind') end; return old";
    let mut left_in_format_1 = Vec::new();
    for budget in (0..).step_by(400) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut command = restored.site.command(&["coordinator"]);
        command.env("GANTRY_REDIS_URL", format!("redis://{}", listener.local_addr().unwrap()));
        let coordinator = Process::spawn(command);
        let cut = in_time("a cut", relay(&listener, &restored.redis, budget)).await;
        coordinator.kill();
        left_in_format_1.push(restored.redis.call(&["eval", count, "0"]));
        if cut == Cut::BeforeTheLastStep {
            break;
        }
    }
    left_in_format_1.dedup();
    assert!(left_in_format_1.len() > 5 && left_in_format_1.last().unwrap() == "0", "{left_in_format_1:?}");
    verify(restored).await;
}

#[tokio::test]
async fn nothing_is_migrated_under_a_coordinator_that_is_still_running() {
    let restored = restore(&fixtures().join("1-full")).await;
    let mut older = UnixStream::connect(restored.redis.url().trim_start_matches("unix://")).await.unwrap();
    older.write_all(b"SUBSCRIBE gantry:signals\r\n").await.unwrap();
    older.read_u8().await.unwrap();
    let refused = restored.site.gantry(&["coordinator"]).await;
    assert_ne!(refused.says("stop every coordinator").code, 0);
    assert_eq!(restored.redis.call(&["get", "gantry:format"]), "1");
}
