# Redis, a coordinator and a worker on one machine. ./up prepares the state folder and starts them.
x-host: &host
  image: gantry/host
  user: ${GANTRY_USER:?run ./up}
  init: true
  restart: unless-stopped

services:
  redis:
    <<: *host
    command: [redis-server, /data/redis.conf]
    working_dir: /data
    volumes:
      - ${GANTRY_STATE}/redis:/data
    networks: [store]

  coordinator:
    <<: *host
    command: [gantry, coordinator]
    depends_on: [redis]
    env_file: ${GANTRY_STATE}/coordinator.env
    environment:
      GANTRY_HOME: /state
    volumes:
      - ${GANTRY_PROGRAM}:/usr/local/bin/gantry:ro
      - ${GANTRY_STATE}/coordinator:/state
    ports:
      - ${GANTRY_PUBLISH}:7420
    networks: [store, default]

  worker:
    <<: *host
    command: [gantry, worker, --url, "https://coordinator:7420", --join, "${GANTRY_STATE}/worker/join-token"]
    env_file: ${GANTRY_STATE}/worker.env
    environment:
      GANTRY_HOME: ${GANTRY_STATE}/worker
    group_add: ["${DOCKER_GROUP}"]
    volumes:
      - ${GANTRY_PROGRAM}:/usr/local/bin/gantry:ro
      - ${DOCKER_SOCKET}:/var/run/docker.sock
      # The engine mounts checkouts by their path on the host, so the worker must see the same path.
      - ${GANTRY_STATE}/worker:${GANTRY_STATE}/worker
    # SIGTERM drains, and a turn can be long.
    stop_grace_period: 1h

networks:
  store:
    internal: true
