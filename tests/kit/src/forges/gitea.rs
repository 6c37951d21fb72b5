//! One real Gitea for the whole test process, on loopback, with every way out switched off.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::Person;
use super::serve::client;
use crate::{DEADLINE, free_port};

const NOBODY: u32 = 65534;
const PASSWORD: &str = "only-for-tests";

/// Its standard input closes however the test process ends, and then it clears up.
const SUPERVISOR: &str = r#"
    (./gitea migrate && ./gitea admin user create --admin --username root --email root@example.invalid \
        --password "$1" --must-change-password=false && exec ./gitea web) </dev/null >log 2>&1 &
    read -r _
    kill -9 $!; wait
    rm -rf "$HOME" || { sleep 2; rm -rf "$HOME"; }"#;

pub struct Gitea {
    pub url: String,
    /// In the order of [`Person::ALL`].
    pub tokens: Vec<String>,
    _supervisor: Child,
}

pub async fn instance() -> &'static Gitea {
    static INSTANCE: OnceCell<Gitea> = OnceCell::const_new();
    INSTANCE.get_or_init(start).await
}

async fn start() -> Gitea {
    let path = std::env::var_os("PATH").unwrap();
    let program = std::env::split_paths(&path).map(|folder| folder.join("gitea")).find(|file| file.is_file());
    let program = program.expect("the tests need `gitea` on PATH").canonicalize().unwrap();
    let home = tempfile::Builder::new().prefix("gantry-gitea-").tempdir().unwrap().keep();
    let url = format!("http://127.0.0.1:{}", free_port());
    let supervisor = spawn(&program, &home, &url);

    let client = client();
    let post = async |user: &str, path: &str, body: Value| {
        let request = client.post(format!("{url}/api/v1/{path}")).basic_auth(user, Some(PASSWORD));
        request.json(&body).send().await.unwrap().error_for_status().unwrap().json::<Value>().await.unwrap()
    };
    let ready = async {
        while client.get(format!("{url}/api/healthz")).send().await.is_err() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    if tokio::time::timeout(DEADLINE, ready).await.is_err() {
        panic!("Gitea did not start:\n{}", std::fs::read_to_string(home.join("log")).unwrap_or_default());
    }
    let mut tokens = Vec::new();
    for person in Person::ALL {
        let login = person.login();
        let user = json!({ "username": login, "email": format!("{login}@example.invalid"), "password": PASSWORD,
            "must_change_password": false });
        post("root", "admin/users", user).await;
        // The bot gets the least that Gantry needs.
        let scopes = if person == Person::Bot {
            vec!["write:repository", "write:issue", "read:user"]
        } else {
            vec!["all"]
        };
        let token =
            post(login, &format!("users/{login}/tokens"), json!({ "name": "tests", "scopes": scopes })).await;
        tokens.push(token["sha1"].as_str().unwrap().to_owned());
    }
    Gitea { url, tokens, _supervisor: supervisor }
}

fn spawn(program: &Path, home: &Path, url: &str) -> Child {
    // Gitea refuses root, and another user may not be able to reach the program where it lies.
    let link = home.join("gitea");
    std::fs::hard_link(program, &link).or_else(|_| std::fs::copy(program, &link).map(drop)).unwrap();
    let configuration: PathBuf = home.join("custom/conf/app.ini");
    std::fs::create_dir_all(configuration.parent().unwrap()).unwrap();
    std::fs::write(&configuration, settings(url)).unwrap();

    let mut shell = Command::new("sh");
    shell.args(["-c", SUPERVISOR, "sh", PASSWORD]).current_dir(home).process_group(0);
    shell.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("USER", "gitea");
    shell.envs(["HOME", "TMPDIR", "GITEA_WORK_DIR"].map(|name| (name, home)));
    if rustix::process::geteuid().is_root() {
        for path in configuration.ancestors().take_while(|path| path.starts_with(home)) {
            std::os::unix::fs::chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
        }
        shell.uid(NOBODY).gid(NOBODY);
    }
    shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
}

fn settings(url: &str) -> String {
    let port = url.rsplit(':').next().unwrap();
    format!(
        "[server]\nHTTP_ADDR = 127.0.0.1\nHTTP_PORT = {port}\nROOT_URL = {url}/\nOFFLINE_MODE = true\nDISABLE_SSH = true\n\
         LFS_START_SERVER = true\n\
         [database]\nDB_TYPE = sqlite3\nSQLITE_JOURNAL_MODE = WAL\nSQLITE_TIMEOUT = 20000\n\
         [security]\nINSTALL_LOCK = true\n\
         [indexer]\nISSUE_INDEXER_TYPE = db\n\
         [log]\nLEVEL = Warn\n\
         [time]\nDEFAULT_UI_LOCATION = Asia/Kolkata\n\
         [webhook]\nALLOWED_HOST_LIST = loopback\nDELIVER_TIMEOUT = 60\n\
         [cron.update_checker]\nENABLED = false\n\
         [repository]\nDISABLE_MIGRATIONS = true\n\
         [mirror]\nENABLED = false\n\
         [actions]\nENABLED = false\n\
         [oauth2]\nENABLED = false\n"
    )
}
