# Programs on PATH win over those that scripts/install downloads.
export PATH := $(PATH):$(CURDIR)/.tools/bin

.PHONY: demo test bench images test-images tools

demo: tools images
	cargo build --workspace
	demo/run

test: tools images test-images
	@scripts/install gitea
	cargo test --workspace

bench: tools images
	cargo build --release --workspace
	target/release/gantry-bench

images:
	@images/agent.sh

test-images:
	@images/test-busybox.sh
	@images/test-toolchains.sh

tools:
	@scripts/install cc git redis
