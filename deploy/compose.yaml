# Two web processes and two workers on PostgreSQL and Redis, for a node that runs on a host of its own.
# docs/scaling.md has the steps. Put a TLS proxy in front of ports 8001 and 8002.
name: stockade

x-stockade: &stockade
  image: stockade
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  ulimits: {nofile: 65536}
  security_opt: ["no-new-privileges:true"]
  depends_on:
    postgres: {condition: service_healthy}
    redis: {condition: service_started}
  environment:
    STOCKADE_PUBLIC_URL: ${STOCKADE_PUBLIC_URL:?such as https://stockade.example.com}
    STOCKADE_PREVIEW_DOMAIN: ${STOCKADE_PREVIEW_DOMAIN:-}
    STOCKADE_NODE_URL: ${STOCKADE_NODE_URL:?such as tls://node.example.com:7443}
    STOCKADE_RUNTIMES: ${STOCKADE_RUNTIMES:-gvisor}
    STOCKADE_DATABASE_URL: postgresql://stockade:${SERVICE_PASSWORD:?make one with openssl rand -hex 32}@postgres/stockade
    STOCKADE_REDIS_URL: redis://:${SERVICE_PASSWORD}@redis:6379/0
    # Without a bucket, they share the volume `blobs`.
    STOCKADE_STORAGE_URL: ${STOCKADE_STORAGE_URL:-}
    STOCKADE_OIDC_ISSUER: ${STOCKADE_OIDC_ISSUER:-}
    STOCKADE_OIDC_CLIENT_ID: ${STOCKADE_OIDC_CLIENT_ID:-}
    STOCKADE_OIDC_CLIENT_SECRET: ${STOCKADE_OIDC_CLIENT_SECRET:-}
    STOCKADE_OIDC_SCOPES: ${STOCKADE_OIDC_SCOPES:-}
    STOCKADE_OIDC_GROUPS_CLAIM: ${STOCKADE_OIDC_GROUPS_CLAIM:-}
    STOCKADE_PASSWORDS: ${STOCKADE_PASSWORDS:-}
    STOCKADE_CLIENT_CERTS: /keys
    STOCKADE_SECRET_KEY_FILE: /keys/secret.key
    STOCKADE_KEY_FILE: /keys/credentials.key
  volumes:
    - ${STOCKADE_KEYS:?the console folder of stockade keys, owned by user 10001}:/keys:ro
    - /data
    - blobs:/data/stockade/blobs

services:
  web-1:
    <<: *stockade
    build: {context: .., dockerfile: deploy/Dockerfile}
    ports: ["127.0.0.1:8001:8000"]
  web-2:
    <<: *stockade
    pull_policy: never
    ports: ["127.0.0.1:8002:8000"]
  worker:
    <<: *stockade
    pull_policy: never
    command: [worker]
    deploy: {replicas: 2}
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: stockade
      POSTGRES_PASSWORD: ${SERVICE_PASSWORD}
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=stockade]
      interval: 2s
      retries: 30
  redis:
    image: redis:7
    restart: unless-stopped
    # It holds only wake-ups, so it keeps nothing on disk.
    command: [--save, "", --requirepass, "${SERVICE_PASSWORD}"]

volumes:
  blobs:
  database:
