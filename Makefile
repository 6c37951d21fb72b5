# Programs on PATH win over those that scripts/install downloads.
export PATH := $(PATH):$(CURDIR)/.tools/bin

.PHONY: demo test chaos soak bench fuzz images test-images tools test-tools schemas prices fixture dist

demo: tools images
	cargo build --workspace
	@target/debug/gantry-demo

test: test-tools
ifdef GANTRY_TEST_DATA
	cargo test --workspace -- --include-ignored
else
	cargo test --workspace
	@echo "GANTRY_TEST_DATA is not set, so nothing was held against GitHub's own API description: see CONTRIBUTING.md"
endif

# SEED repeats a run's faults.
chaos: tools test-images
	cargo build --release --workspace
	target/release/gantry-chaos $(SEED)

soak: tools test-images
	cargo build --release --workspace
	target/release/gantry-chaos takeover
	target/release/gantry-chaos soak

bench: tools images test-images
	cargo build --release --workspace
	target/release/gantry-bench $(ONLY)

# TARGET names folders in fuzz/seeds, all by default. Each runs for SECONDS.
fuzz:
	@scripts/install cc
	@fuzz/run $(or $(SECONDS),600) $(TARGET)

# The program needs nothing else from the source tree: `gantry image` builds the default image.
dist:
	cargo build --release --locked --workspace --bin gantry
	@name=$$(target/release/gantry --version | tr ' ' -)-linux-$$(uname -m) && mkdir -p dist/$$name && \
	  cp -r target/release/gantry LICENSE README.md CHANGELOG.md CONTRIBUTING.md docs deploy dist/$$name && \
	  cp -r --parents proto/gantry dist/$$name && \
	  tar -C dist -czf dist/$$name.tar.gz $$name && rm -r dist/$$name && echo dist/$$name.tar.gz

images:
	@images/agent.sh

test-images:
	@images/host.sh
	@images/test-busybox.sh
	@images/test-toolchains.sh

schemas:
	for name in lanes plugin config; do cargo run -q -p gantry -- schema $$name > docs/schemas/$$name.schema.json; done

prices:
	python3 -m venv .tools/prices && .tools/prices/bin/pip install --quiet genai-prices==0.4.2
	.tools/prices/bin/python scripts/prices > .tools/prices.json && mv .tools/prices.json worker/src/gateway/prices.json

# Records what Gantry stores today in tests/formats/, for later versions to prove that they still read it.
fixture: tools
	GANTRY_RECORD_FORMAT=1 cargo test --workspace --test e2e fleet::format

tools:
	@scripts/install cc git redis

# Programs come before images, so that one that needs root is named at once.
test-tools: tools
	@scripts/install chromium compose systemd gitea valkey seaweedfs grpcurl grpc-python
	@$(MAKE) --no-print-directory images test-images
