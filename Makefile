# Programs on PATH win over those that scripts/install downloads.
export PATH := $(PATH):$(CURDIR)/.tools/bin

.PHONY: demo test chaos soak bench images test-images tools schemas

demo: tools images
	cargo build --workspace
	@target/debug/gantry-demo

test: tools images test-images
	@scripts/install gitea valkey seaweedfs
	@scripts/install-chromium
	cargo test --workspace

# SEED repeats a run's faults.
chaos: tools test-images
	cargo build --workspace
	target/debug/gantry-chaos $(SEED)

soak: tools test-images
	cargo build --workspace
	target/debug/gantry-chaos takeover
	target/debug/gantry-chaos soak

bench: tools images
	cargo build --release --workspace
	target/release/gantry-bench $(ONLY)

images:
	@images/agent.sh

test-images:
	@images/host.sh
	@images/test-busybox.sh
	@images/test-toolchains.sh

schemas:
	for name in lanes plugin config; do cargo run -q -p gantry -- schema $$name > docs/schemas/$$name.schema.json; done

tools:
	@scripts/install cc git redis
