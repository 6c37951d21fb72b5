//! What is in deploy/, and the examples in the operator's manual.

use std::path::PathBuf;
use std::process::Command;

use gantry_testkit::{free_port, output_of};

use super::*;

fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// Takes the deployment down, whatever happens.
struct Deployment(PathBuf);

impl Drop for Deployment {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let _ = Command::new(self.0.join("compose")).arg("logs").status();
        }
        let _ = Command::new(self.0.join("compose")).args(["down", "--timeout", "20"]).output();
    }
}

#[tokio::test]
async fn compose_starts_a_deployment_that_proposes_a_change() {
    let (host, address) = (site(), format!("127.0.0.1:{}", free_port()));
    let deployment = Deployment(host.home());
    let path =
        format!("{}:{}", Path::new(PROGRAM).parent().unwrap().display(), std::env::var("PATH").unwrap());
    let mut up = Command::new(project("deploy/compose/up"));
    output_of(up.arg(host.home()).env("PATH", path).env("GANTRY_PUBLISH", &address));

    let (repo, state) = (repo(command("touch made"), &[]), host.home().join("coordinator"));
    repo.git(&["clone", "-q", "--bare", ".", state.join("sample.git").to_str().unwrap()]);
    let client = site()
        .env("GANTRY_URL", format!("https://{address}"))
        .env("GANTRY_CA", state.join("ca.pem").display());
    let client = client.env("GANTRY_TOKEN", std::fs::read_to_string(state.join("admin-token")).unwrap());
    client.gantry(&["run", "--repo", "/state/sample.git", "--title", "Make it"]).await.exits(0);
    drop(deployment);
    assert_eq!(host.containers(), [""; 0]);
}

#[test]
fn systemd_finds_nothing_wrong_with_the_units() {
    let site = site();
    for name in ["gantry-coordinator.service", "gantry-worker.service"] {
        let unit = std::fs::read_to_string(project("deploy/systemd").join(name)).unwrap();
        let unit = site.file(name, unit.replace("/usr/local/bin/gantry", PROGRAM));
        let output = Command::new("systemd-analyze").args(["verify", &unit]).output().unwrap();
        // A key that it does not know is only a warning.
        assert_lacks(String::from_utf8_lossy(&output.stderr), name);
        assert!(output.status.success(), "{output:?}");
    }
}

#[tokio::test]
async fn python_and_grpcurl_submit_a_lane_and_wait() {
    let (fleet, repo) = (Fleet::start(json!({})).await, repo(command("true"), &[]));
    let _worker = fleet.site.start(&["worker"]).await;
    let token = fleet.token("ci", &["--role", "submit-inline", "--repo", repo.name()]).await;
    let inline = lanes(command("touch made"));

    let python = || {
        let mut python = Command::new("grpc-python");
        python.env_clear().current_dir(fleet.site.home()).env("PATH", std::env::var("PATH").unwrap());
        python.envs([
            ("PYTHONPATH", "."),
            ("GANTRY_URL", &fleet.url),
            ("GANTRY_CA", &fleet.ca),
            ("GANTRY_TOKEN", &token),
        ]);
        python
    };
    let generate =
        ["--python_out=.", "--grpc_python_out=.", "gantry/v1/operator.proto", "gantry/v1/usage.proto"];
    output_of(python().args(["-m", "grpc_tools.protoc", "-I"]).arg(project("proto")).args(generate));
    let arguments = [repo.name(), "fix", "Make it", &fleet.site.file("inline.yaml", &inline)];
    let printed = output_of(python().arg(project("deploy/python/submit.py")).args(arguments));
    assert_eq!(printed, format!("STATE_PROPOSED {}", repo.proposals()[0]));

    let grpcurl = |method: &str, request: Value| {
        let mut grpcurl = Command::new("grpcurl");
        grpcurl.args([
            "-cacert",
            &fleet.ca,
            "-H",
            &format!("authorization: Bearer {token}"),
            "-d",
            &request.to_string(),
        ]);
        output_of(
            grpcurl.args([fleet.url.trim_start_matches("https://"), &format!("gantry.v1.Operator/{method}")]),
        )
    };
    let request = json!({ "repository": repo.name(), "lanes_yaml": inline, "text": { "title": "Make it" } });
    let item: Value = serde_json::from_str(&grpcurl("Submit", request)).unwrap();
    assert_has(grpcurl("Watch", json!({ "id": item["id"] })), "STATE_PROPOSED");
    assert_eq!(repo.proposals().len(), 2);
}

#[test]
fn the_manual_names_every_key_of_the_coordinators_section() {
    let read = |path| std::fs::read_to_string(project(path)).unwrap();
    let schema: Value = serde_json::from_str(&read("docs/schemas/config.schema.json")).unwrap();
    let manual = read("docs/configuration.md");
    let top = text(&schema["properties"]["coordinator"]["$ref"]).trim_start_matches("#/$defs/");
    for section in [top, "Redis", "Sentinel", "Tls", "S3", "CallerLimits"] {
        for key in schema["$defs"][section]["properties"].as_object().unwrap().keys() {
            assert!(manual.contains(&format!("{key}`")) || manual.contains(&format!("`{key}.")), "{key}");
        }
    }
}
