# Programs on PATH win over those that scripts/install downloads.
export PATH := $(PATH):$(CURDIR)/.tools/bin

.PHONY: demo test chaos soak bench images test-images tools schemas fixture

demo: tools images
	cargo build --workspace
	@target/debug/gantry-demo

test: tools images test-images
	@scripts/install gitea valkey seaweedfs grpcurl grpc-python compose systemd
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

# Records what Gantry stores today in tests/formats/, for later versions to prove that they still read it.
fixture: tools
	GANTRY_RECORD_FORMAT=1 cargo test -p gantry --test e2e fleet::format

tools:
	@scripts/install cc git redis
