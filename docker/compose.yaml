# In the source folder: QUANTRT_BUNDLES=$PWD/models docker compose -f docker/compose.yaml up --build
name: quantrt

services:
  quantrt:
    image: quantrt:${QUANTRT_IMAGE:-jetpack6}
    build:
      context: ..
      dockerfile: docker/Dockerfile.${QUANTRT_IMAGE:-jetpack6}
      args: [BASE, RENDER_GID]
    runtime: ${QUANTRT_RUNTIME:-nvidia}
    environment: [QUANTRT_API_KEY]
    ports: ["${QUANTRT_PUBLISH:-127.0.0.1:8000}:8000", "${QUANTRT_PUBLISH_GRPC:-127.0.0.1:8001}:8001"]
    volumes:
      - type: bind
        source: ${QUANTRT_BUNDLES:?give the full path of a folder of bundles}
        target: /models
        read_only: true
      - engines:/cache
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    init: true
    restart: unless-stopped
    # Longer than the server's 20 s for open requests.
    stop_grace_period: 30s

  prometheus:
    profiles: [monitoring]
    image: docker.io/prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    configs:
      - source: api-key
        target: /etc/prometheus/api-key
    volumes:
      - ./monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - metrics:/prometheus
    restart: unless-stopped

  grafana:
    profiles: [monitoring]
    image: docker.io/grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      # Viewers only, so there is no default password to forget.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/quantrt.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    volumes:
      - ./monitoring/grafana-source.yaml:/etc/grafana/provisioning/datasources/quantrt.yaml:ro
      - ./monitoring/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/quantrt.yaml:ro
      - ../service/grafana.json:/etc/grafana/dashboards/quantrt.json:ro
    depends_on: [prometheus]
    restart: unless-stopped

configs:
  # Prometheus needs the file either way, and a server with no key ignores the header.
  api-key:
    content: ${QUANTRT_API_KEY:-none}

volumes:
  engines:
  metrics:
