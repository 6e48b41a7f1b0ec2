# A head and two nodes, with SSH and Slurm. docs/install.md shows how to use them.
name: fabci

x-member: &member
  image: fabci-cluster
  pull_policy: never
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  shm_size: 1gb
  environment:
    CLUSTER_NODES: node1,node2
    CLUSTER_CPUS: ${CLUSTER_CPUS:-4}
    SLURM_CONF: /home/fabci/.cluster/slurm.conf
  volumes:
    - home:/home/fabci
    - ${CHECKOUT:-..}:/src:ro

x-daemon: &daemon
  <<: *member
  depends_on:
    setup:
      condition: service_completed_successfully

services:
  setup:
    <<: *member
    pull_policy: build
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        BASE: ${BASE:-debian:12}
    command: [fabci-cluster, setup]

  head:
    <<: *daemon
    hostname: head
    command: [fabci-cluster, head]
    healthcheck:
      test: [CMD, fabci-cluster, ready]
      interval: 10s
      start_period: 2m

  node1:
    <<: *daemon
    hostname: node1
    command: [fabci-cluster, node]

  node2:
    <<: *daemon
    hostname: node2
    command: [fabci-cluster, node]

volumes:
  home:
