#!/usr/bin/env bash
# Builds gantry/test-busybox: a shell and small tools, with no git and no C library.
# shellcheck source=images/agent.sh
. "$(dirname "$0")/agent.sh"

busybox_only() {
  start_debian busybox-static
  inside sh -ec 'mkdir /small && cd /small && mkdir bin etc && mkdir -m 1777 tmp
    cp /bin/busybox bin/
    for tool in $(bin/busybox --list); do [ -e "bin/$tool" ] || ln -s busybox "bin/$tool"; done
    echo root:x:0:0::/:/bin/sh >etc/passwd
    echo root:x:0: >etc/group'
  local small
  small=$(docker exec "$container" tar -cC /small . | docker import -)
  clean_up
  base=$small
  start_from "$base"
}

need_docker
image gantry/test-busybox busybox_only
