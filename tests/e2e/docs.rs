//! The manual's examples and links.

use std::path::Path;

use crate::fixture::*;

#[tokio::test]
async fn every_yaml_example_parses_and_every_link_leads_somewhere() {
    let (site, root) = (site(), Path::new(env!("CARGO_MANIFEST_DIR")).join(".."));
    let files = [root.clone(), root.join("docs")].into_iter().flat_map(|folder| folder.read_dir().unwrap());
    let mut examples = 0;
    for page in files.map(|file| file.unwrap().path()).filter(|path| path.extension() == Some("md".as_ref()))
    {
        let text = std::fs::read_to_string(&page).unwrap();
        for example in text.split("```yaml\n").skip(1).map(|rest| rest.split_once("```").unwrap().0) {
            examples += 1;
            if example.starts_with("version:") {
                site.gantry(&["lanes", "check", &site.file("lanes.yaml", example)]).await.exits(0);
                continue;
            }
            let config = site.file("config.yaml", example);
            let output = site
                .gantry(&["--config", &config, "lanes", "check", &site.file("lanes.yaml", lanes(claude()))])
                .await;
            assert_lacks(output.stderr, "gantry:");
        }
        for link in text.split("](").skip(1).map(|rest| rest.split([')', '#']).next().unwrap()) {
            assert!(
                link.is_empty() || link.contains("://") || page.with_file_name(link).exists(),
                "{page:?} links to {link}"
            );
        }
    }
    assert!(examples >= 10);
}
