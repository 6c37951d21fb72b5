//! Work on a tree, shared among the cores once there is enough of it.

use std::{
    io,
    sync::{Condvar, Mutex, PoisonError},
    thread,
    time::{Duration, Instant},
};

use crate::threads::{CORES, lock};

/// Work that ends sooner than this is not worth a thread.
const ALONE: Duration = Duration::from_micros(300);

const MAX_THREADS: usize = 8;

struct Queue<T> {
    tasks: Vec<T>,
    busy: usize,
    failure: Option<io::Error>,
}

/// Runs `first` and every task that a task adds, up to the first failure. `tool` makes each thread's own state.
pub fn spread<T: Send, S>(
    first: T,
    tool: impl Fn() -> S + Sync,
    work: impl Fn(&mut S, T, &mut Vec<T>) -> io::Result<()> + Sync,
) -> io::Result<()> {
    let (mut tasks, mut own, started) = (vec![first], tool(), Instant::now());
    while tasks.len() < 2 || started.elapsed() < ALONE {
        let Some(task) = tasks.pop() else { return Ok(()) };
        work(&mut own, task, &mut tasks)?;
    }
    let (queue, changed) = (Mutex::new(Queue { tasks, busy: 0, failure: None }), Condvar::new());
    let help = |tool: &mut S| loop {
        let starved = |queue: &mut Queue<T>| queue.tasks.is_empty() && queue.busy > 0;
        let mut shared = changed.wait_while(lock(&queue), starved).unwrap_or_else(PoisonError::into_inner);
        let Some(task) = shared.tasks.pop().filter(|_| shared.failure.is_none()) else {
            shared.tasks.clear();
            changed.notify_all();
            return;
        };
        shared.busy += 1;
        drop(shared);
        let mut added = Vec::new();
        let result = work(tool, task, &mut added);
        let mut shared = lock(&queue);
        let awaited = shared.tasks.is_empty();
        shared.busy -= 1;
        shared.tasks.append(&mut added);
        shared.failure = shared.failure.take().or(result.err());
        if awaited {
            changed.notify_all();
        }
    };
    thread::scope(|scope| {
        for _ in 1..MAX_THREADS.min(*CORES) {
            scope.spawn(|| help(&mut tool()));
        }
        help(&mut own);
    });
    lock(&queue).failure.take().map_or(Ok(()), Err)
}
