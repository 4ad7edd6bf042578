# The example deployment as a fleet: a load balancer, three replicas, Redis and PostgreSQL. See docs/deployment.md.
services:
  balancer:
    image: haproxy:lts-alpine
    restart: unless-stopped
    ports: ["127.0.0.1:8080:8080"]
    volumes: ["./examples/fleet/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    networks: [front]
    depends_on: [gateway]

  gateway:
    build: .
    deploy: {replicas: 3}
    restart: unless-stopped
    stop_grace_period: 60s
    environment:
      ANALYST_KEY: ${ANALYST_KEY:?make one with callgate key}
      ADMIN_KEY: ${ADMIN_KEY:?make one with callgate key}
      REDIS_URL: redis://:${REDIS_PASSWORD:?choose one of letters and digits}@redis:6379/0
      DATABASE_URL: postgresql://callgate:${POSTGRES_PASSWORD:?choose one of letters and digits}@postgres/callgate
      SALES_URL: http://sales:9000
      FORWARDED_ALLOW_IPS: "*"  # Only the balancer's port is published.
    volumes:
      # Replicas on one machine may share this. Each writes a chain of its own, and ships what a dead one left.
      - records:/deployment
      # A mounted file does not follow an editor that replaces it: restart the replicas after you change this one.
      - ./examples/fleet/callgate.yaml:/deployment/callgate.yaml:ro
      - ./tool_registry/definitions:/deployment/tools:ro
      - ./policies:/deployment/policies:ro
    networks: [front, state, tools]
    depends_on: [redis, postgres, sales]

  redis:
    image: redis:7-alpine
    restart: unless-stopped
    command: [--appendonly, "yes", --appendfsync, always, --requirepass, "${REDIS_PASSWORD}"]
    volumes: ["redis:/data"]
    networks: [state]

  postgres:
    image: postgres:17-alpine
    restart: unless-stopped
    environment:
      POSTGRES_USER: callgate
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes: ["postgres:/var/lib/postgresql/data"]
    networks: [state]

  # The service behind the example tools. Only the gateway can reach it.
  sales:
    build: .
    command: [demo, --service-only, --listen, "0.0.0.0:9000"]
    healthcheck: {disable: true}
    networks: [tools]

networks:
  front: {}
  state: {internal: true}
  tools: {internal: true}

volumes:
  records: {}
  redis: {}
  postgres: {}
