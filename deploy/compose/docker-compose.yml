# A staging stack. docs/deploy.md lists the variables, which may also be in a file .env beside this one.
x-jitllm: &jitllm
  image: ${IMAGE:-jitllm}
  restart: unless-stopped
  init: true
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  pager:
    <<: *jitllm
    # The gateway runs the same image.
    build:
      context: ../..
      args:
        BUILD_IMAGE: ${BUILD_IMAGE:-rust:1.95-trixie}
        BASE_IMAGE: ${BASE_IMAGE:-debian:trixie-slim}
    command: [pager, -socket, /run/jitllm/pager.sock]
    environment:
      JITLLM_HOST_MEM: ${JITLLM_HOST_MEM:-}
    network_mode: none
    volumes:
      - sockets:/run/jitllm
      - ${MODELS:-models}:/var/lib/jitllm/models:ro
    healthcheck:
      test: [CMD, jitllm-cli, health, -pager, /run/jitllm/pager.sock]
      interval: 2s

  gateway:
    <<: *jitllm
    command: [serve, -pager, /run/jitllm/pager.sock]
    environment:
      JITLLM_API_KEY: ${JITLLM_API_KEY:?set it to a secret for clients}
      JITLLM_ADMIN_KEY: ${JITLLM_ADMIN_KEY:?set it to a secret for jitllm-cli}
      JITLLM_PULL: ${JITLLM_PULL:-}
      JITLLM_LOAD: ${JITLLM_LOAD:-}
      HF_TOKEN: ${HF_TOKEN:-}
      XDG_CACHE_HOME: /var/lib/jitllm/state/cache
    ports: ["${GATEWAY_ADDR:-127.0.0.1:4242}:4242"]
    # Above -drain.
    stop_grace_period: 45s
    tmpfs: [/tmp]
    volumes:
      - sockets:/run/jitllm
      - ${MODELS:-models}:/var/lib/jitllm/models
      - state:/var/lib/jitllm/state
    depends_on:
      pager: {condition: service_healthy}

  prometheus:
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    restart: unless-stopped
    ports: ["${PROMETHEUS_ADDR:-127.0.0.1:9090}:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus

  grafana:
    image: ${GRAFANA_IMAGE:-grafana/grafana:12.1.0}
    restart: unless-stopped
    ports: ["${GRAFANA_ADDR:-127.0.0.1:3000}:3000"]
    # Anyone who reaches it may look, and there is no account with a default password.
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/jitllm.json
    volumes:
      - ./grafana-datasource.yml:/etc/grafana/provisioning/datasources/jitllm.yml:ro
      - ./grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/jitllm.yml:ro
      - ../grafana:/etc/grafana/dashboards:ro

volumes:
  sockets:
  models:
  state:
  prometheus:
