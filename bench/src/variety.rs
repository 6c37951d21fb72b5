//! Tickets on repositories that nothing was tuned to, and on many repositories and images in turn.

use std::path::{Path, PathBuf};

use gantry_testkit::Repo;

use crate::measure::{figure, median, site};
use crate::sample::{self, IMAGE, TURN, lane, repository};
use crate::tickets::{REST, first_and_warm, plain, run};

/// Those that `REPOSITORIES` lists, as `PATH` does, or else this one.
pub async fn real_repositories() {
    let listed = std::env::var_os("REPOSITORIES").map(|paths| std::env::split_paths(&paths).collect());
    let own = || vec![Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("")];
    let sources: Vec<PathBuf> = listed.unwrap_or_else(own);
    for source in sources {
        let repo = Repo::bare_clone_of(&source);
        repo.shell("git update-ref refs/heads/main HEAD; git symbolic-ref HEAD refs/heads/main");
        sample::commit(&repo, [vec![sample::lanes_file(&lane(TURN))]]);
        let plain = median(3, REST, async |_| plain(&repo).await).await;
        let site = site();
        let _up = site.start(&["up"]).await;
        let [first, warm] = first_and_warm(&site, &repo).await;
        let files = repo.git(&["ls-tree", "-r", "main"]).lines().count();
        let commits = repo.git(&["rev-list", "--count", "main"]);
        figure(
            &format!("{}: {files} files, {commits} commits", source.display()),
            format!("first {first:.0} ms, warm {warm:.0} ms, {:.1}× faster", plain / warm),
            format!("{plain:.0} ms"),
        );
    }
}

/// Each ticket is for the repository that has waited longest, which no cache likes.
pub async fn rotation() {
    let images = [IMAGE, "gantry/test-busybox", "gantry/test-toolchains"];
    let with_image = |number: usize| {
        let mut lane = lane(TURN);
        lane["run"]["image"] = images[number % images.len()].into();
        repository(1500 + number, 1, &lane)
    };
    for count in [10, 50] {
        let (site, repos): (_, Vec<_>) = (site(), (0..count).map(with_image).collect());
        let plain = median(3, REST, async |_| plain(&repos[0]).await).await;
        let _up = site.start(&["up"]).await;
        for repo in &repos {
            run(&site, repo).await;
        }
        let again = median(count.min(21), REST, async |number| run(&site, &repos[number]).await).await;
        figure(
            &format!("{count} repositories on {} images, in rotation", images.len()),
            format!("{again:.0} ms, {:.1}× faster", plain / again),
            format!("{plain:.0} ms"),
        );
    }
}
