//! A real Gitea and a stand-in for GitHub.
