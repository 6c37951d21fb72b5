//! Puts a recording back, as if its coordinator had been stopped a few minutes ago.

use std::collections::HashMap;
use std::process::Command;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use gantry_testkit::forges::Outcome;
use gantry_testkit::output_of;

use super::scene::*;
use super::*;

/// Long enough for every routine timer to be due, and short of every deadline.
const DOWNTIME_SECONDS: u64 = 600;
const DAY_SECONDS: u64 = 86_400;

/// A deployment with no coordinator running. `site.start(&["coordinator"])` starts one.
pub struct Restored {
    pub site: Site,
    pub redis: Redis,
    pub forge: TestForge,
    /// The ids and secrets that the recording's users and worker kept.
    pub facts: Value,
    /// The lines of `answers.jsonl`, in today's names and times.
    pub answers: String,
}

pub async fn restore(folder: &Path) -> Restored {
    let read = |name| std::fs::read_to_string(folder.join(name)).unwrap();
    let facts: Value = serde_json::from_str(&read("facts.json")).unwrap();
    let repo = unbundle(folder);
    let main = repo.git(&["rev-parse", "main"]);
    repo.git(&["update-ref", "refs/heads/main", text(&facts["first_commit"])]);
    let forge = TestForge::create(Kind::GitHub, repo.path()).await;

    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    let shift = Shift { from: facts["recorded_at"].as_u64().unwrap(), to: now - DOWNTIME_SECONDS };
    let translated = |name, comment_ids: &HashMap<u64, u64>| {
        let shifted = shift.apply(&read(name), comment_ids);
        placeholders(&forge).iter().fold(shifted, |text, (mark, real)| text.replace(mark, real))
    };
    let mut comment_ids = HashMap::new();
    for (recorded, today) in read("forge.jsonl").lines().zip(translated("forge.jsonl", &comment_ids).lines())
    {
        let [recorded, today] = [recorded, today].map(|line| serde_json::from_str::<Value>(line).unwrap());
        let recorded_ids =
            recorded["comments"].as_array().unwrap().iter().map(|it| it["id"].as_u64().unwrap());
        comment_ids.extend(recorded_ids.zip(reopen(&forge, &today).await));
        if today["title"] == title(ABANDONED) {
            forge.close(today["number"].as_u64().unwrap()).await;
        }
    }
    // The merge has been made again, as another commit than the one that the items know.
    repo.git(&["push", "-qf", &forge.direct_url(), &format!("{main}:refs/heads/main")]);

    let redis = load_redis(&translated("redis.jsonl", &comment_ids)).await;
    let site = machine(PROGRAM, &redis, &forge);
    copy_blobs(folder, &site.home().join("coordinator"));
    Restored { answers: translated("answers.jsonl", &comment_ids), site, redis, forge, facts }
}

/// Makes an issue or a pull request again, and returns its comments' new ids.
async fn reopen(forge: &TestForge, ticket: &Value) -> Vec<u64> {
    let people = [Person::Writer, Person::Outsider, Person::Bot];
    let author = people.into_iter().find(|person| ticket["author"] == person.login()).unwrap();
    let (title, body) = (text(&ticket["title"]), text(&ticket["body"]));
    let number = match ticket["branch"].as_str() {
        Some(branch) => forge.open_pull(author, branch, title, body).await,
        None => forge.open_issue(author, title, body).await,
    };
    assert_eq!(ticket["number"], number);
    for label in ticket["labels"].as_array().unwrap() {
        forge.label(number, text(label)).await;
    }
    for comment in ticket["comments"].as_array().unwrap() {
        forge.comment(Person::Bot, number, text(&comment["body"])).await;
    }
    if let Some(head) = ticket["head"].as_str() {
        let outcome = if ticket["green"] == true { Outcome::Success } else { Outcome::Pending };
        forge.report_ci(head, "build", outcome, "").await;
    }
    if ticket["merged"] == true {
        forge.merge(number).await;
    }
    forge.comments(number).await.iter().map(|comment| comment.id).collect()
}

/// Moves every instant in a text, knowing it only by its look. Both ends are seconds since 1970.
struct Shift {
    from: u64,
    to: u64,
}

impl Shift {
    /// The stand-in's comment ids look like seconds, so `comment_ids` gives their replacements.
    fn apply(&self, text: &str, comment_ids: &HashMap<u64, u64>) -> String {
        let (mut shifted, mut rest) = (String::new(), text);
        while let Some(start) = rest.find(|c: char| c.is_ascii_alphanumeric()) {
            shifted += &rest[..start];
            rest = &rest[start..];
            let word = rest.split(|c: char| !c.is_ascii_alphanumeric()).next().unwrap();
            let number = word.parse().ok().and_then(|n| comment_ids.get(&n).copied().or(self.number(n)));
            let new = self.date(rest).or(number.map(|number| (word.len(), number.to_string())));
            let (length, new) = new.unwrap_or((word.len(), word.into()));
            shifted += &new;
            rest = &rest[length..];
        }
        shifted + rest
    }

    /// Milliseconds, seconds or days since 1970.
    fn number(&self, number: u64) -> Option<u64> {
        let [from, to] = [self.from, self.to];
        let is_near = |seconds| (from - DAY_SECONDS..from + 500 * DAY_SECONDS).contains(&seconds);
        let day = from / DAY_SECONDS;
        if is_near(number / 1000) {
            Some(number + to * 1000 - from * 1000)
        } else if is_near(number) {
            Some(number + to - from)
        } else {
            (day - 1..=day).contains(&number).then(|| number + to / DAY_SECONDS - day)
        }
    }

    /// The length of the RFC 3339 time, to the second, with which `text` starts, and its replacement.
    fn date(&self, text: &str) -> Option<(usize, String)> {
        const LENGTH: usize = "1970-01-01T00:00:00".len();
        let time = humantime::parse_rfc3339(&format!("{}Z", text.get(..LENGTH)?)).ok()?;
        let time = time + Duration::from_secs(self.to) - Duration::from_secs(self.from);
        Some((LENGTH, humantime::format_rfc3339_seconds(time).to_string()[..LENGTH].into()))
    }
}

pub fn unbundle(folder: &Path) -> Repo {
    let (repo, bundle) = (Repo::new(&[]), folder.join("repository.bundle"));
    repo.git(&["fetch", "-q", "--update-head-ok", bundle.to_str().unwrap(), "+refs/heads/*:refs/heads/*"]);
    repo
}

pub async fn load_redis(commands: &str) -> Redis {
    let redis = Redis::start().await;
    for line in commands.lines() {
        let command: Vec<String> = serde_json::from_str(line).unwrap();
        assert_lacks(redis.call(&command.iter().map(String::as_str).collect::<Vec<_>>()), "ERR");
    }
    redis
}

/// Copies the folder `blobs` from one folder into another, and returns the copy.
pub fn copy_blobs(from: &Path, into: &Path) -> PathBuf {
    std::fs::create_dir_all(into).unwrap();
    output_of(Command::new("cp").arg("-r").arg(from.join("blobs")).arg(into));
    into.join("blobs")
}
