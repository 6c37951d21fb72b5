//! Work on a tree, shared among the cores once there is enough of it.

use std::{
    io,
    sync::{Mutex, OnceLock},
    time::{Duration, Instant},
};

use crate::threads::{CORES, lock};

/// Work that ends sooner than this is not worth a thread.
const MAX_SOLO: Duration = Duration::from_micros(300);
const MAX_THREADS: usize = 8;

/// Runs `first` and every task that a task adds, up to the first failure. Each thread works with a `new_state`.
pub fn walk<T: Send, S: Send>(
    first: T,
    new_state: impl Fn() -> S + Sync,
    work: impl Fn(&mut S, T, &mut Vec<T>) -> io::Result<()> + Sync,
) -> io::Result<()> {
    let (mut tasks, mut state, started) = (vec![first], new_state(), Instant::now());
    while tasks.len() < 2 || started.elapsed() < MAX_SOLO {
        let Some(task) = tasks.pop() else { return Ok(()) };
        work(&mut state, task, &mut tasks)?;
    }
    let (idle_states, failure) = (Mutex::new(vec![state]), OnceLock::new());
    let run = |task| {
        let (idle, mut added) = (lock(&idle_states).pop(), Vec::new());
        let mut state = idle.unwrap_or_else(&new_state);
        if failure.get().is_none()
            && let Err(error) = work(&mut state, task, &mut added)
        {
            failure.get_or_init(|| error);
        }
        lock(&idle_states).push(state);
        added
    };
    // In a shared pool, a small checkout would wait for the whole of a large one.
    let pool = rayon::ThreadPoolBuilder::new().num_threads(MAX_THREADS.min(*CORES)).build();
    pool.map_err(io::Error::other)?.scope(|scope| spawn_all(scope, tasks, &run));
    failure.into_inner().map_or(Ok(()), Err)
}

fn spawn_all<'a, T: Send + 'a>(
    scope: &rayon::Scope<'a>,
    tasks: Vec<T>,
    run: &'a (impl Fn(T) -> Vec<T> + Sync),
) {
    for task in tasks {
        scope.spawn(move |scope| spawn_all(scope, run(task), run));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

    use super::*;

    const NODES: u32 = 1000;

    /// Visits a binary tree of numbered nodes. Every node but the root is visited by the pool.
    fn visit(each: impl Fn(u32) -> io::Result<()> + Sync) -> io::Result<()> {
        walk(1, Instant::now, |_, node, more| {
            let started = Instant::now();
            while node == 1 && started.elapsed() < MAX_SOLO {}
            more.extend([2 * node, 2 * node + 1].into_iter().filter(|child| *child <= NODES));
            each(node)
        })
    }

    #[test]
    fn every_task_runs_once() {
        let sum = AtomicU32::new(0);
        visit(|node| {
            sum.fetch_add(node, Relaxed);
            Ok(())
        })
        .unwrap();
        assert_eq!(sum.into_inner(), NODES * (NODES + 1) / 2);
    }

    #[test]
    fn a_failure_or_a_panic_reaches_the_caller() {
        let failed = visit(|node| if node == 77 { Err(io::Error::other("full")) } else { Ok(()) });
        assert_eq!(failed.unwrap_err().to_string(), "full");
        assert!(
            std::panic::catch_unwind(|| visit(|node| if node == 77 { panic!() } else { Ok(()) })).is_err()
        );
    }
}
