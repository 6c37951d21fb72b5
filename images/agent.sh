#!/usr/bin/env bash
# Builds gantry/agent, unless it was already built from this recipe.
#
# It starts from a Debian image, which GANTRY_BASE_IMAGE may name. Root on Debian needs no registry: there the
# system comes from the machine's own apt sources. The script reads no other file, so
# `bash -c "$text"` runs it too. Other scripts source it for its functions.
set -euo pipefail

say() { echo "gantry: $*" >&2; }
die() { say "$@"; exit 1; }
have() { command -v "$1" >/dev/null; }

# need_root COMMAND...: stops, naming the command, where there is no way to become root.
need_root() { [[ $EUID -eq 0 ]] || have sudo || die "this user has no sudo: have root run '$*', then try again"; }

as_root() {
  need_root "$@"
  if [[ $EUID -eq 0 ]]; then "$@"; else sudo --preserve-env=http_proxy,https_proxy,no_proxy "$@"; fi
}

apt_install() {
  need_root apt-get install "$@"
  say "installing $* with apt-get"
  as_root apt-get update -qq >&2 || say "some apt sources did not answer; trying with the others"
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" >/dev/null
}

need_docker() {
  have docker || die "Docker is not installed: see https://docs.docker.com/engine/install/"
  docker version >/dev/null 2>&1 ||
    die "Docker does not answer: start it, and check that this user may use it (the docker group)"
}

can_be_root() { [[ $EUID -eq 0 ]] || sudo --non-interactive true 2>/dev/null; }
bootstraps() { [[ -z ${GANTRY_BASE_IMAGE:-} ]] && grep -qsx ID=debian /etc/os-release && can_be_root; }

# Debian's own archives among the machine's apt sources.
debian_sources() {
  # shellcheck disable=SC2016
  apt-get indextargets --format 'deb $(REPO_URI) $(RELEASE) main' 'Origin: Debian' 'Component: main' | sort -u
}

# Starts $container, a Debian system with the given apt packages.
start_debian() {
  if ! bootstraps; then
    start_from "${GANTRY_BASE_IMAGE:-debian:bookworm-slim}"
    inside sh -c 'apt-get update -qq && apt-get install -qq --no-install-recommends "$@" >/dev/null &&
      rm -rf /var/lib/apt/lists/*' sh "$@"
    return
  fi
  have mmdebstrap || apt_install mmdebstrap
  [[ -n $(debian_sources) ]] || as_root apt-get update -qq >&2
  [[ -n $(debian_sources) ]] || die "apt has no Debian source: add one, or set GANTRY_BASE_IMAGE"
  # The hook keeps a mirror's password out of the image.
  # shellcheck disable=SC2016
  base=$(debian_sources | as_root mmdebstrap --quiet --variant=apt --include="$*" \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-include=/usr/share/doc/*/copyright' \
    --dpkgopt='path-exclude=/usr/share/locale/*' \
    --customize-hook='sed -i "s|//[^/]*@|//|" "$1/etc/apt/sources.list"' \
    "$(. /etc/os-release && echo "$VERSION_CODENAME")" - - | docker import -)
  start_from "$base"
}

start_from() { container=$(docker run --detach "$1" sleep 7200); }
inside() { docker exec --env DEBIAN_FRONTEND=noninteractive "$container" "$@" >&2; }

# Unpacks wheels into a folder of $container. The machine's pip is preferred: it knows the index to use.
pip_into() {
  local folder=$1 requirements=$2 python
  local install=(install --quiet --disable-pip-version-check --no-compile --only-binary :all: "${@:3}")
  if python3 -m pip --version >/dev/null 2>&1; then
    python=$(docker exec "$container" python3 -c 'import platform; print(platform.python_version())')
    echo "$requirements" >"$scratch/requirements.txt"
    PIP_ROOT_USER_ACTION=ignore python3 -m pip "${install[@]}" --no-warn-conflicts --python-version "$python" \
      --target "$scratch/wheels" --requirement "$scratch/requirements.txt" >&2
    chmod -R a+rX "$scratch/wheels"
    inside mkdir -p "$folder"
    tar -cC "$scratch/wheels" --owner=0 --group=0 . | docker cp - "$container:$folder"
  else
    docker exec --interactive "$container" python3 -m pip "${install[@]}" --target "$folder" \
      --requirement /dev/stdin <<<"$requirements" >&2
  fi
}

clean_up() {
  [[ -z $container ]] || docker rm --force "$container" >/dev/null
  # This fails, as it should, once a finished image stands on the base.
  [[ -z $base ]] || docker rmi "$base" >/dev/null 2>&1 || true
  rm -rf "$scratch"
}

# image NAME FUNCTION...: the first function fills $container, and the text of all of them is the recipe.
image() (
  name=$1
  recipe=$(declare -f "${@:2}" start_debian pip_into | sha256sum | cut -c-16)
  built=$(docker image inspect --format '{{index .Config.Labels "gantry.recipe"}}' "$name" 2>/dev/null) || true
  [[ $built != "$recipe" ]] || exit 0
  say "building the image $name, which takes a minute or two"
  container='' base='' scratch=$(mktemp -d)
  trap clean_up EXIT
  "$2"
  docker commit --change "LABEL gantry.recipe=$recipe" --change 'CMD ["/bin/sh"]' --change 'ENV LANG=C.UTF-8' \
    --change 'ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin' \
    "$container" "$name" >/dev/null
)

agent() {
  local claude=claude-agent-sdk==0.2.205 codex=openai-codex-cli-bin==0.173.0
  if [[ $(uname -m) == x86_64 ]]; then
    claude+=' --hash=sha256:54c62ab2fca0ba1ecb5c6b90949e2bd67a0de24390534252a5170a984974ffa8'
    codex+=' --hash=sha256:c10e066ed3a12b0e7d41fb276118ca3b9b08201f64b43e4292f3421e5e3893ec'
  fi
  start_debian ca-certificates curl file git jq less make patch procps python3 python3-pip python3-venv \
    ripgrep unzip xz-utils
  say "adding Claude Code and Codex from PyPI"
  pip_into /tmp/wheels "$claude"$'\n'"$codex" --no-deps
  inside sh -ec 'mkdir -p /opt/gantry/agents/claude && cd /opt/gantry/agents
    mv /tmp/wheels/claude_agent_sdk/_bundled/claude claude/
    mv /tmp/wheels/codex_cli_bin codex
    chmod 755 claude/claude codex/bin/* codex/codex-path/*
    rm -r /tmp/wheels
    claude/claude --version && codex/bin/codex --version
    rm -rf /root/.claude* /root/.codex'
}

if ! (return 2>/dev/null); then
  need_docker
  image gantry/agent agent
fi
