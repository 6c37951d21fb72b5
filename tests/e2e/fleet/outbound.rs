//! Calls to the forge and the model from behind a company's proxy and authority.

use gantry_testkit::Front;

use super::*;

const CALL: &str = r#"wget -qO made --header 'content-type: application/json' "$ANTHROPIC_BASE_URL/v1/messages" \
  --post-data '{"model": "any", "max_tokens": 9, "messages": [{"role": "user", "content": "Hello"}]}'"#;

#[tokio::test(flavor = "multi_thread")]
async fn the_forges_api_git_and_the_gateway_honour_the_proxy_its_exceptions_and_a_private_authority() {
    let (model, holder) = (Model::start(|_| Reply::text("Done.")).await, site());
    let forge = TestForge::create(Kind::Gitea, repo(scripted(CALL), &[]).path()).await;
    let folder = holder.home();
    let names = ["forge.invalid", "model.invalid", "localhost", "127.0.0.1"];
    holder.gantry(&[&["certs", "--dir", folder.to_str().unwrap()][..], &names].concat()).await.exits(0);
    let (forge_url, model_url) = (forge.url().to_owned(), model.url().to_owned());
    let route = move |name: &str| {
        if matches!(name, "forge.invalid" | "localhost") { &forge_url } else { &model_url }.clone()
    };
    let front = Front::start(&folder, route).await;

    // Only the proxy can reach the first two, and `NO_PROXY` names the others.
    for (forge_host, model_host, is_proxied) in [(names[0], names[1], true), (names[2], names[3], false)] {
        let url = |host| format!("https://{host}:{}", front.port);
        let config = with(forge.config(), json!({ "url": url(forge_host) }));
        let site = site().model(&model).config(json!({ "coordinator": { "forges": [config] } }));
        let site = site.env("ANTHROPIC_BASE_URL", url(model_host)).env("NO_PROXY", "localhost,127.0.0.1");
        let site = site.env("HTTPS_PROXY", format!("http://127.0.0.1:{}", front.port));
        let ticket = format!("{}#{}", forge.name(), forge.open_issue(Person::Writer, "Make it", "").await);
        site.gantry(&["run", &ticket]).await.exits(20);
        site.env("SSL_CERT_FILE", folder.join("ca.pem").display()).gantry(&["run", &ticket]).await.exits(0);

        let tunnels = front.take_tunnels();
        assert_eq!(
            [forge_host, model_host, "git/"].map(|sign| tunnels.contains(sign)),
            [is_proxied; 3],
            "{tunnels}"
        );
    }
}
