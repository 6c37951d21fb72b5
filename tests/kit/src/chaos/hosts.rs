//! Two coordinators, three workers, three Redis servers, three Sentinels and two git servers, each in a container on a
//! private network. They use TLS, passwords and join tokens, as a real fleet does.

use std::net::Ipv4Addr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use gantry_proto::Target;
use serde_json::json;

use crate::model::Model;
use crate::{Repo, Site, eventually, output_of};

pub const WORKERS: [&str; 3] = ["worker-0", "worker-1", "worker-2"];
const COORDINATORS: [&str; 2] = ["coordinator-0", "coordinator-1"];
const SERVERS: [&str; 3] = ["redis-0", "redis-1", "redis-2"];
const SENTINELS: [&str; 3] = ["sentinel-0", "sentinel-1", "sentinel-2"];
const SILENT: &str = "git-silent";
const SECRET: &str = "made-up-for-this-run";

#[derive(Clone, Copy, Debug)]
pub enum Part {
    Coordinator,
    Worker,
    Primary,
    Replica,
    Sentinel,
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Kill,
    Pause,
    CutOff,
}

pub struct Hosts {
    network: String,
    subnet: Ipv4Addr,
    program: PathBuf,
    pub site: Site,
    pub repo: Repo,
}

fn docker(args: &[&str]) -> String {
    output_of(Command::new("docker").args(args))
}

fn all() -> Vec<&'static str> {
    [&["git", SILENT][..], &SERVERS, &SENTINELS, &COORDINATORS, &WORKERS].concat()
}

impl Hosts {
    /// Makes the network.
    pub fn new(program: &Path, repo: Repo) -> Self {
        let network = format!("gantry-chaos-{:08x}", fastrand::u32(..));
        // A host keeps its address only in a subnet that was asked for by name, so Docker first picks a free one.
        docker(&["network", "create", "--internal", &network]);
        let subnet =
            docker(&["network", "inspect", "--format", "{{(index .IPAM.Config 0).Subnet}}", &network]);
        docker(&["network", "rm", &network]);
        docker(&["network", "create", "--internal", "--subnet", &subnet, &network]);
        let subnet = subnet.split('/').next().unwrap().parse().unwrap();
        Self { network, subnet, program: program.into(), site: Site::new(program), repo }
    }

    /// This machine's, on the hosts' network.
    pub fn own_address(&self) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.subnet.to_bits() + 1)
    }

    pub async fn start(&self, provider: &Model) {
        self.repo.git(&["config", "core.logAllRefUpdates", "always"]);
        self.serve("git", &self.repo);
        self.start_redis().await;
        self.start_gantry(provider).await;
    }

    fn serve(&self, host: &str, repo: &Repo) -> String {
        let daemon =
            ["git", "daemon", "--reuseaddr", "--export-all", "--enable=receive-pack", "--max-connections=0"];
        self.run(
            host,
            &[repo.name()],
            &[],
            &[&daemon[..], &[&format!("--base-path={}", repo.name())]].concat(),
        );
        format!("git://{}/", self.address(host))
    }

    /// Serves a copy from the usual git server, and returns its URL.
    pub fn serve_beside(&self, name: &str, repo: &Repo) -> String {
        self.repo.git(&["clone", "-q", "--bare", repo.name(), name]);
        self.remote() + name
    }

    /// Serves a repository from the server that can fall silent, and returns its URL.
    pub fn serve_apart(&self, repo: &Repo) -> String {
        self.serve(SILENT, repo)
    }

    /// While silent, it takes connections and answers nothing.
    pub fn silence(&self, is_silent: bool) {
        docker(&[if is_silent { "pause" } else { "unpause" }, &self.container(SILENT)]);
    }

    async fn start_redis(&self) {
        let first = self.address(SERVERS[0]);
        for host in SERVERS {
            let follow = if host == SERVERS[0] { String::new() } else { format!("replicaof {first} 6379") };
            let login = format!("requirepass {SECRET}\nmasterauth {SECRET}");
            let durable = "appendonly yes\nappendfsync always\nrepl-diskless-sync-delay 0";
            self.run_redis(host, &format!("{durable}\n{login}\n{follow}"), &[]);
        }
        eventually("the replicas", async || self.is_whole(SERVERS[0]).then_some(())).await;
        for host in SENTINELS {
            let rules = [
                &format!("monitor gantry {first} 6379 2"),
                &format!("auth-pass gantry {SECRET}"),
                "down-after-milliseconds gantry 1500",
                "failover-timeout gantry 4000",
            ];
            let rules = rules.map(|rule| format!("sentinel {rule}\n")).concat();
            self.run_redis(host, &format!("port 6379\nrequirepass {SECRET}\n{rules}"), &["--sentinel"]);
        }
    }

    fn run_redis(&self, host: &str, config: &str, more: &[&str]) {
        std::fs::write(self.folder(host).join("redis.conf"), config).unwrap();
        self.run(host, &[], &[], &[&["redis-server", "redis.conf"], more].concat());
    }

    async fn start_gantry(&self, provider: &Model) {
        let (shared, addresses) = (self.folder("shared"), COORDINATORS.map(|host| self.address(host)));
        let shared = shared.to_str().unwrap();
        self.site.gantry(&["certs", "--dir", shared, &addresses[0], &addresses[1]]).await.exits(0);
        let (file, password) = (|name| format!("{shared}/{name}"), json!({ "env": "GANTRY_TOKEN" }));
        let urls = SENTINELS.map(|host| format!("redis://{}", self.address(host)));
        let config = json!({ "coordinator": {
            "listen": "0.0.0.0:7420",
            "tls": { "certificate": file("server.pem"), "key": file("server.key"), "ca": file("ca.pem") },
            "redis": { "password": password, "sentinel": { "name": "gantry", "urls": urls, "password": password } },
            "blobs": file("blobs"),
            "lease": "4s",
        } });
        for host in COORDINATORS {
            std::fs::write(self.folder(host).join("config.yaml"), config.to_string()).unwrap();
            // As a service manager would: a coordinator that finds no Redis exits.
            let options = ["--restart=on-failure", &format!("--env=GANTRY_TOKEN={SECRET}")];
            self.run(host, &[shared], &options, &["gantry", "coordinator"]);
        }
        let urls = addresses.map(|address| format!("https://{address}:7420"));
        let operator = Site::new(&self.program).env("GANTRY_URL", urls.join(","));
        let operator = operator.env("GANTRY_TOKEN", SECRET).env("GANTRY_CA", file("ca.pem"));
        let invite = async || {
            Some(operator.gantry(&["workers", "invite", "--uses", "3"]).await).filter(|it| it.code == 0)
        };
        let invitation = eventually("a coordinator", invite).await.stdout;

        let socket =
            std::env::var("DOCKER_HOST").unwrap_or("/var/run/docker.sock".into()).replace("unix://", "");
        for (number, host) in WORKERS.into_iter().enumerate() {
            let options = [
                &format!("--volume={socket}:/var/run/docker.sock"),
                &format!("--group-add={}", std::fs::metadata(&socket).unwrap().gid()),
                &format!("--env=GANTRY_JOIN_TOKEN={}", invitation.trim()),
                &format!("--env=GANTRY_URL={},{}", urls[number % 2], urls[1 - number % 2]),
                &format!("--env=ANTHROPIC_BASE_URL={}", provider.url()),
                "--restart=on-failure",
            ];
            self.run(host, &[], &options, &["gantry", "worker", "--slots", "4"]);
        }
        let joined =
            async || operator.gantry(&["workers", "ls"]).await.stdout.matches(" ready ").count() == 3;
        eventually("the workers", async || joined().await.then_some(())).await;
    }

    fn run(&self, host: &str, shared: &[&str], options: &[&str], argv: &[&str]) {
        let folder = self.folder(host);
        let (owner, folder) = (folder.metadata().unwrap(), folder.to_str().unwrap());
        let mut command = Command::new("docker");
        command.args(["run", "--detach", "--init", "--name", &self.container(host), "--hostname", host]);
        command.args(["--network", &self.network, "--ip", &self.address(host), "--workdir", folder]);
        command
            .arg(format!("--user={}:{}", owner.uid(), owner.gid()))
            .arg(format!("--env=GANTRY_HOME={folder}"));
        command.arg(format!("--volume={}:/usr/local/bin/gantry:ro", self.program.display()));
        command.args(shared.iter().chain([&folder]).map(|path| format!("--volume={path}:{path}")));
        output_of(command.args(options).arg("gantry/host").args(argv));
    }

    fn container(&self, host: &str) -> String {
        format!("{}-{host}", self.network)
    }

    fn address(&self, host: &str) -> String {
        let place = all().iter().position(|known| *known == host).unwrap() as u32;
        Ipv4Addr::from_bits(self.subnet.to_bits() + 10 + place).to_string()
    }

    pub fn folder(&self, host: &str) -> PathBuf {
        let folder = self.site.home().join(host);
        std::fs::create_dir_all(&folder).unwrap();
        folder
    }

    pub fn remote(&self) -> String {
        format!("git://{}/", self.address("git"))
    }

    pub fn targets(&self) -> Vec<Target> {
        let authority = std::fs::read_to_string(self.folder("shared").join("ca.pem")).ok();
        let target = |host| Target {
            url: format!("https://{}:7420", self.address(host)),
            token: Some(SECRET.into()),
            authority: authority.clone(),
        };
        COORDINATORS.map(target).into()
    }

    fn ask(&self, host: &str, question: &[&str]) -> String {
        let mut command = Command::new("redis-cli");
        command.env("REDISCLI_AUTH", SECRET).args(["-h", &self.address(host)]).args(question);
        String::from_utf8_lossy(&command.output().unwrap().stdout).into_owned()
    }

    fn is_whole(&self, primary: &str) -> bool {
        self.ask(primary, &["info", "replication"]).matches("state=online").count() == 2
    }

    pub fn failovers(&self) -> usize {
        self.log(SENTINELS[0]).matches("+switch-master").count()
    }

    fn log(&self, host: &str) -> String {
        let output = Command::new("docker").args(["logs", &self.container(host)]).output().unwrap();
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned()
    }

    /// The promise is to survive one failure at a time, so Redis first recovers from its last one.
    pub async fn choose(&self, part: Part, pick: usize) -> String {
        let primary = async || SERVERS.into_iter().position(|host| self.is_whole(host));
        match part {
            Part::Coordinator => COORDINATORS[pick % 2],
            Part::Worker => WORKERS[pick % 3],
            Part::Sentinel => SENTINELS[pick % 3],
            Part::Primary => SERVERS[eventually("Redis to recover", primary).await],
            Part::Replica => SERVERS[(eventually("Redis to recover", primary).await + 1 + pick % 2) % 3],
        }
        .into()
    }

    pub async fn suffer(&self, host: &str, fault: Fault, lasting: Duration) {
        let (network, address) = (self.network.as_str(), self.address(host));
        let (harm, mend): (&[&str], &[&str]) = match fault {
            Fault::Kill => (&["kill"], &["start"]),
            Fault::Pause => (&["pause"], &["unpause"]),
            Fault::CutOff => {
                (&["network", "disconnect", network], &["network", "connect", "--ip", &address, network])
            }
        };
        docker(&[harm, &[&self.container(host)]].concat());
        tokio::time::sleep(lasting).await;
        docker(&[mend, &[&self.container(host)]].concat());
    }

    /// Stops the workers as an operator would, and removes every host.
    pub fn stop(&self) {
        let _ = Command::new("docker")
            .args(["stop", "-t", "30"])
            .args(WORKERS.map(|it| self.container(it)))
            .output();
        let containers = all().into_iter().map(|host| self.container(host));
        let _ = Command::new("docker").args(["rm", "--force"]).args(containers).output();
    }

    pub fn print_logs(&self) {
        for host in [&COORDINATORS[..], &WORKERS, &SENTINELS[..1]].concat() {
            let log = self.log(host);
            let lines: Vec<_> = log.lines().collect();
            eprintln!("--- {host}\n{}", lines[lines.len().saturating_sub(30)..].join("\n"));
        }
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.print_logs();
        }
        self.stop();
        let _ = Command::new("docker").args(["network", "rm", &self.network]).output();
    }
}
