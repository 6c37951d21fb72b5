//! Reads commands without running them: placeholders, `sensor_scope` narrowing, and the scripts that checks run.

use gantry_proto::paths;

use super::Refusal;
use super::values::made_of;

/// Replaces each `{label.NAME}` with what `value` gives for NAME. Other braces stay.
pub fn substitute(
    template: &str,
    value: impl Fn(&str) -> Result<String, Refusal>,
) -> Result<String, Refusal> {
    let mut parts = template.split("{label.");
    let mut text = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        match part.split_once('}').filter(|(name, _)| made_of(name, "-") && *name == name.to_lowercase()) {
            Some((name, rest)) => text.extend([value(name)?.as_str(), rest]),
            None => text.extend(["{label.", part]),
        }
    }
    Ok(text)
}

/// What follows `NAME:` in the first such label, if that is safe to put in a command.
pub fn label_value(labels: &[String], name: &str) -> Result<String, Refusal> {
    let value = labels.iter().filter_map(|label| label.strip_prefix(name)?.strip_prefix(':')).min();
    match value {
        None => {
            Err(Refusal::Label(format!("this lane needs a label `{name}:VALUE`, and the ticket has none")))
        }
        Some(value) if is_safe(value) && !value.replace("...", "_").contains("..") => Ok(value.to_owned()),
        Some(value) => Err(Refusal::Label(format!(
            "the label {:?} is unsafe: its value may have only letters, digits and . _ / -, with no `..` and no leading - or /",
            format!("{name}:{value}")
        ))),
    }
}

fn is_safe(value: &str) -> bool {
    made_of(value, "._/-") && !value.starts_with(['-', '/']) && !value.split('/').any(|name| name == "..")
}

pub fn with_container_paths(template: &str) -> String {
    template.replace("{task_file}", paths::TASK_FILE).replace("{run_dir}", paths::RUN_DIR)
}

/// Checks that `scope` is the `declared` command, run on the same paths or fewer.
pub fn narrows(declared: &str, scope: &str) -> Result<(), String> {
    let ((declared_settings, declared), (settings, scope)) = (assignments(declared), assignments(scope));
    if settings != declared_settings {
        return Err("its leading NAME=value words differ from the sensor's".to_owned());
    }
    // Quoted in the scope, an operator of the sensor's would compare equal and become a mere argument.
    let declared =
        words(declared).ok_or("the sensor's command uses shell syntax, so it cannot be narrowed")?;
    let scope = words(scope).ok_or("it uses shell syntax other than quoting")?;

    let mut given = scope.iter().peekable();
    let mut has_path = false;
    for (index, word) in declared.iter().enumerate() {
        let Some(first) = given.next() else { return Err(format!("it leaves out `{word}`")) };
        let is_path = index > 0 && is_path_word(word);
        has_path |= is_path;
        if first != word && !(is_path && is_under(first, word)) {
            return Err(format!("it has `{first}` where the sensor has `{word}`"));
        }
        while is_path
            && given.next_if(|more| Some(*more) != declared.get(index + 1) && is_under(more, word)).is_some()
        {
        }
    }
    given.find(|extra| has_path || !is_safe(extra)).map_or(Ok(()), |extra| Err(format!("it adds `{extra}`")))
}

/// Splits off the leading `NAME=value` words, as they are written.
fn assignments(command: &str) -> (Vec<&str>, &str) {
    let (mut found, mut rest) = (Vec::new(), command.trim());
    while rest.split_once('=').is_some_and(|(name, _)| made_of(name, "_")) {
        let (mut quote, mut depth, mut escaped) = (None, 0, false);
        let end = rest.find(|c: char| {
            match (std::mem::take(&mut escaped), quote, c) {
                (true, ..) => {}
                (_, Some(open), _) if c == open => quote = None,
                (_, None | Some('"'), '\\') => escaped = true,
                (_, Some(_), _) => {}
                (.., '\'' | '"' | '`') => quote = Some(c),
                (.., '(' | '{') => depth += 1,
                (.., ')' | '}') => depth -= 1,
                _ => return depth <= 0 && " \t\n;|&<>".contains(c),
            }
            false
        });
        let (word, after) = rest.split_at(end.unwrap_or(rest.len()));
        found.push(word);
        rest = after.trim_start_matches([' ', '\t']);
    }
    (found, rest)
}

/// The words of a command in which the shell would do nothing but remove quotes.
fn words(command: &str) -> Option<Vec<String>> {
    let (mut quote, mut escaped, mut starts_word) = (None, false, true);
    for c in command.chars() {
        let was_escaped = std::mem::take(&mut escaped);
        match (quote, c) {
            (_, '\n') => return None,
            _ if was_escaped => {}
            (Some(open), _) if c == open => quote = None,
            (None | Some('"'), '\\') => escaped = true,
            (None | Some('"'), '$' | '`') => return None,
            (Some(_), _) => {}
            (None, '\'' | '"') => quote = Some(c),
            (None, _) if ";|&<>()*?[]{}!".contains(c) || starts_word && "#~".contains(c) => return None,
            (None, _) => {}
        }
        starts_word = !was_escaped && quote.is_none() && matches!(c, ' ' | '\t');
    }
    shlex::split(command).filter(|words| !words.is_empty())
}

fn is_path_word(word: &str) -> bool {
    let folder = word.rsplit_once('/').is_some_and(|(_, last)| last == "." || !last.contains('.'));
    word == "." || word.ends_with("...") || folder && !word.starts_with('-')
}

fn is_under(path: &str, root: &str) -> bool {
    fn names(path: &str) -> impl Iterator<Item = &str> {
        path.strip_suffix("...").unwrap_or(path).split('/').filter(|name| !matches!(*name, "" | "."))
    }
    let mut inner = names(path);
    is_safe(path) && !root.starts_with('/') && names(root).all(|name| inner.next() == Some(name))
}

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
