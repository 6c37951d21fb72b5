//! Finds the scripts that checks run, without running them.

use super::placeholders::is_safe;
use super::scope::assignments;

/// The repository's scripts that these commands run as checks. A script counts only if its path says that it
/// checks something, since `sh greet.sh | grep hello` runs the very thing that a ticket asks to fix.
pub fn check_scripts<'a>(commands: impl Iterator<Item = &'a str>) -> Vec<String> {
    const INTERPRETERS: [&str; 8] = ["sh", "bash", "python", "python3", "node", "ruby", "perl", "."];
    const TELLING: [&str; 9] =
        ["test", "tests", "check", "checks", "lint", "verify", "validate", "ci", "runtests"];
    let script = |simple: &'a str| {
        let mut words = assignments(simple).1.split_whitespace().map(|word| word.trim_matches(['\'', '"']));
        let program = words.next()?;
        let path = if INTERPRETERS.contains(&program) {
            words.find(|word| !word.starts_with('-')).filter(|word| word.contains(['.', '/']))?
        } else {
            Some(program).filter(|program| program.contains('/'))?
        };
        let telling = path.split(['/', '.', '-', '_']).any(|part| TELLING.contains(&part));
        let is_test = crate::gate::classify(path.as_bytes()) == crate::gate::Class::Test;
        (telling && !is_test && is_safe(path)).then(|| path.trim_start_matches("./").to_owned())
    };
    let mut scripts: Vec<_> =
        commands.flat_map(|command| command.split([';', '|', '&', '\n', '('])).filter_map(script).collect();
    scripts.sort();
    scripts.dedup();
    scripts
}
