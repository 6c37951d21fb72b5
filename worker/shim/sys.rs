//! The few system calls that the standard library lacks.
#![allow(unsafe_code, reason = "the shim is built without crates, so it calls the C library itself")]

use std::{
    ffi::{c_int, c_short, c_ulong},
    io,
    os::{
        fd::{AsRawFd, IntoRawFd},
        unix::net::UnixStream,
    },
    sync::atomic::{AtomicI32, Ordering},
};

pub const SIGKILL: c_int = 9;
const SIGCHLD: c_int = 17;
const PR_SET_DUMPABLE: c_int = 4;
const F_SETFL: c_int = 4;
const O_NONBLOCK: c_int = 0o4000;
const WNOHANG: c_int = 1;
const POLLIN: c_short = 1;
const POLLOUT: c_short = 4;

unsafe extern "C" {
    pub safe fn kill(pid: c_int, signal: c_int) -> c_int;
    fn signal(signal: c_int, handler: extern "C" fn(c_int)) -> usize;
    safe fn waitpid(pid: c_int, status: &mut c_int, options: c_int) -> c_int;
    safe fn __errno_location() -> *mut c_int;
    fn prctl(option: c_int, ...) -> c_int;
    fn fcntl(fd: c_int, command: c_int, ...) -> c_int;
    fn poll(fds: *mut Interest, count: c_ulong, timeout: c_int) -> c_int;
    fn write(fd: c_int, bytes: *const u8, count: usize) -> isize;
}

/// Keeps processes of the same user from tracing the shim or writing to its stream.
pub fn forbid_tracing() -> io::Result<()> {
    // SAFETY: this option takes one integer.
    checked(unsafe { prctl(PR_SET_DUMPABLE, 0 as c_ulong) })
}

pub fn set_nonblocking(fd: &impl AsRawFd) -> io::Result<()> {
    // SAFETY: this command takes one integer.
    checked(unsafe { fcntl(fd.as_raw_fd(), F_SETFL, O_NONBLOCK) })
}

/// A socket that becomes readable whenever a child ends.
pub fn child_signals() -> io::Result<UnixStream> {
    static BELL: AtomicI32 = AtomicI32::new(-1);
    extern "C" fn ring(_: c_int) {
        // SAFETY: errno is this thread's own, and `write` may be called from a handler.
        unsafe {
            let errno = *__errno_location();
            write(BELL.load(Ordering::Relaxed), &0, 1);
            *__errno_location() = errno;
        }
    }
    let (heard, bell) = UnixStream::pair()?;
    heard.set_nonblocking(true)?;
    bell.set_nonblocking(true)?;
    BELL.store(bell.into_raw_fd(), Ordering::Relaxed);
    // SAFETY: `ring` only writes to a socket, as a signal handler may.
    unsafe { signal(SIGCHLD, ring) };
    Ok(heard)
}

/// The pid and exit code of a child that has ended, if there is one.
pub fn reap() -> Option<(c_int, u8)> {
    let mut status = 0;
    let pid = waitpid(-1, &mut status, WNOHANG);
    let signal = (status & 0x7f) as u8;
    (pid > 0).then_some((pid, if signal == 0 { (status >> 8) as u8 } else { 128 + signal }))
}

/// Returns once the shim is the container's only process.
pub fn end_all_processes() {
    kill(-1, SIGKILL);
    while waitpid(-1, &mut 0, 0) > 0 || io::Error::last_os_error().kind() == io::ErrorKind::Interrupted {}
}

#[repr(C)]
pub struct Interest {
    fd: c_int,
    events: c_short,
    happened: c_short,
}

impl Interest {
    pub fn read(fd: &impl AsRawFd) -> Self {
        Self { fd: fd.as_raw_fd(), events: POLLIN, happened: 0 }
    }

    pub fn write(fd: &impl AsRawFd) -> Self {
        Self { events: POLLOUT, ..Self::read(fd) }
    }

    pub fn is_ready(&self) -> bool {
        self.happened != 0
    }
}

pub fn wait_for(interests: &mut [Interest]) -> io::Result<()> {
    // SAFETY: `Interest` is laid out as `struct pollfd`, and the count is the slice's.
    match checked(unsafe { poll(interests.as_mut_ptr(), interests.len() as c_ulong, -1) }) {
        Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(()),
        result => result,
    }
}

fn checked(result: c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
