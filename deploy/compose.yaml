# TOOLCELL_TOKEN=... docker compose --file deploy/compose.yaml up
name: toolcell

services:
  toolcell:
    image: toolcell
    pull_policy: build
    build:
      context: ..
      args:
        DATA: ${DATA:-}
    ports:
      - 127.0.0.1:8080:8080
    environment:
      TOOLCELL_TOKEN: ${TOOLCELL_TOKEN:?set it to a long random string}
      TOOLCELL_DRAIN_S: "25"
    stop_grace_period: 30s # The drain, and time to answer the runs that outlast it.
    restart: unless-stopped
    mem_limit: 4g # The server admits runs by what is left of this.
    read_only: true
    tmpfs:
      - /tmp
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges
      - seccomp=./seccomp.json
