//! A git repository on disk, made and read with the `git` program.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

pub struct Repo(TempDir);

impl Repo {
    pub const LANES: &str = ".agents/factory/lanes.yaml";

    /// One commit on `main`. Files that start with `#!` are executable.
    pub fn new(files: &[(&str, &str)]) -> Self {
        let repo = Self(TempDir::new().unwrap());
        repo.git(&["init", "-q", "-b", "main"]);
        repo.commit(files);
        repo
    }

    pub fn bare_clone(&self) -> Self {
        Self::bare_clone_of(self.path())
    }

    pub fn bare_clone_of(source: &Path) -> Self {
        let clone = Self(TempDir::new().unwrap());
        clone.git(&["clone", "-q", "--bare", source.to_str().unwrap(), "."]);
        clone
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn name(&self) -> &str {
        self.path().to_str().unwrap()
    }

    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        let (path, content) = (self.path().join(path), content.as_ref());
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, content).unwrap();
        let mode = if content.starts_with(b"#!") { 0o755 } else { 0o644 };
        std::fs::set_permissions(path, std::fs::Permissions::from_mode(mode)).unwrap();
    }

    /// Commits these files and whatever else has changed, and returns the commit.
    pub fn commit(&self, files: &[(&str, &str)]) -> String {
        files.iter().for_each(|(path, content)| self.write(path, content));
        self.git(&["add", "-A", "--force"]);
        self.git(&["commit", "-q", "--allow-empty", "-m", "Change the sample"]);
        self.git(&["rev-parse", "HEAD"])
    }

    fn output(&self, program: &str, args: &[&str]) -> Vec<u8> {
        let mut command = Command::new(program);
        command
            .args(args)
            .current_dir(self.path())
            .envs([("GIT_CONFIG_GLOBAL", "/dev/null"), ("GIT_CONFIG_NOSYSTEM", "1")]);
        for role in ["AUTHOR", "COMMITTER"] {
            command
                .env(format!("GIT_{role}_NAME"), "Test")
                .env(format!("GIT_{role}_EMAIL"), "test@example.invalid");
        }
        let output = command.output().unwrap();
        assert!(output.status.success(), "{program} {args:?}: {}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    }

    pub fn git(&self, args: &[&str]) -> String {
        String::from_utf8_lossy(&self.output("git", args)).trim_end().to_owned()
    }

    pub fn shell(&self, script: &str) -> String {
        String::from_utf8_lossy(&self.output("sh", &["-ec", script])).trim_end().to_owned()
    }

    pub fn show(&self, revision: &str, path: &str) -> String {
        self.git(&["show", &format!("{revision}:{path}")])
    }

    /// What `revision` changes against its first parent, as `A path` lines.
    pub fn changes(&self, revision: &str) -> Vec<String> {
        let listing = self.git(&["diff", "--name-status", "--no-renames", &format!("{revision}^"), revision]);
        listing.lines().map(|line| line.replace('\t', " ")).collect()
    }

    /// The branches besides `main`.
    pub fn proposals(&self) -> Vec<String> {
        let names = self.git(&["for-each-ref", "--format=%(refname:short)", "refs/heads"]);
        names.lines().filter(|name| *name != "main").map(String::from).collect()
    }
}
