//! The `gantry.v1` protocol, and the few facts that both of its ends must agree on.

mod connect;
pub mod trace;

pub use connect::{ConnectError, Connection, Target, is_loopback};

#[allow(clippy::large_enum_variant)]
pub mod v1 {
    tonic::include_proto!("gantry.v1");
}

/// The compiled `.proto` files, for server reflection.
pub const DESCRIPTOR: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptor.bin"));

/// The worker protocol versions that this build speaks.
pub const PROTOCOL: std::ops::RangeInclusive<u32> = 1..=1;

/// The most bytes that one part of a streamed upload or download carries.
pub const CHUNK_BYTES: usize = 1 << 20;

/// The arguments that run a check or a set-up command as CI systems do: in bash if the image has it, and
/// stopping at the first command that fails, in a pipeline too.
pub fn script(commands: &str) -> Vec<String> {
    // One command of plain words means the same to every shell, and bash is slow to load in a new container.
    let is_plain = |word: &str| {
        !matches!(word, "." | "source" | "time" | "==")
            && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-./=:,@+".contains(&byte))
    };
    if commands.trim_end().split(' ').all(is_plain) {
        return ["/bin/sh", "-c", commands].map(String::from).into();
    }
    // On one line, so that the shell's messages count the lines of `commands`.
    let launch = "command -v bash >/dev/null && exec bash -eo pipefail -c \"$1\"; \
                  (set -o pipefail) 2>/dev/null && exec /bin/sh -eo pipefail -c \"$1\"; exec /bin/sh -ec \"$1\"";
    ["/bin/sh", "-c", launch, "sh", commands].map(String::from).into()
}

/// Where things are inside a job's container.
pub mod paths {
    pub const CHECKOUT: &str = "/checkout";
    pub const RUN_DIR: &str = "/gantry/run";
    pub const TASK_FILE: &str = "/gantry/run/task.md";
    pub const HARNESS: &str = "/gantry/harness";
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_one_plain_command_goes_without_bash() {
        for (commands, is_plain) in [
            ("CI=1 go test ./...\n", true),
            ("make lint\nmake test", false),
            ("make test | tee log", false),
            ("source ci.sh", false),
            ("pytest tests/{a,b}", false),
        ] {
            assert_eq!(super::script(commands).len() == 3, is_plain, "{commands}");
        }
    }
}
