#!/usr/bin/env bash
# Builds gantry/host: what a coordinator, a worker or Redis needs around it. `gantry` itself is mounted in.
# shellcheck source=images/agent.sh
. "$(dirname "$0")/agent.sh"

host() { start_debian ca-certificates git openssh-client redis-server; }

need_docker
image gantry/host host
