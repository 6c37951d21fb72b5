#!/usr/bin/env bash
# Builds two images without Claude Code or Codex:
#   gantry/test-toolchains  Go, Rust, Python, Node and redis-server
#   gantry/test-mini-swe    the same with mini-swe-agent
# shellcheck source=images/agent.sh
. "$(dirname "$0")/agent.sh"

toolchains() {
  # Debian 12's plain cargo is too old for a sparse index.
  local cargo=cargo-web
  if bootstraps && ! grep -qx VERSION_CODENAME=bookworm /etc/os-release; then cargo=cargo; fi
  start_debian ca-certificates curl git make golang-go "$cargo" gcc libc6-dev python3 python3-pip python3-pytest \
    nodejs npm redis-server
}

mini_swe() {
  start_from gantry/test-toolchains
  local packages
  packages=$(docker exec "$container" python3 -c 'import site; print(site.getsitepackages()[0])')
  pip_into "$packages" mini-swe-agent==2.4.6
  # A job cannot write to the image, so it would compile the library anew on each start.
  inside python3 -m compileall -qq -j 0 "$packages" || true
  inside sh -c 'printf "#!/bin/sh\nexec python3 -I -m minisweagent.run.mini \"\$@\"\n" >/usr/local/bin/mini &&
    chmod 755 /usr/local/bin/mini'
}

need_docker
image gantry/test-toolchains toolchains
image gantry/test-mini-swe mini_swe toolchains
