# The scaled deployment. Set the three required variables and any other settings in .env in this
# directory. See docs/operations.md for the steps.
name: prostate-cad

x-service: &service
  build: .
  init: true
  restart: unless-stopped
  stop_grace_period: 60s # Must exceed PROSTATE_CAD_DRAIN_SECONDS.
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  env_file:
    - path: .env
      required: false
  environment:
    PROSTATE_CAD_DATABASE_URL: postgresql://prostate_cad:${POSTGRES_PASSWORD:?generate a password with openssl rand -hex 24}@postgres:5432/prostate_cad
    PROSTATE_CAD_BROKER_URL: redis://:${REDIS_PASSWORD:?generate a password with openssl rand -hex 24}@redis:6379/0
    PROSTATE_CAD_ALLOWED_CALLERS: ${PROSTATE_CAD_ALLOWED_CALLERS:?set the calling AE of the PACS as AE@address}
  volumes:
    - data:/data
  depends_on:
    postgres:
      condition: service_healthy
    redis:
      condition: service_healthy

services:
  gateway:
    <<: *service
    command: [serve]
    ports:
      - ${PUBLISH_ON:-127.0.0.1}:8000:8000
      - ${PUBLISH_ON:-127.0.0.1}:11112:11112

  worker:
    <<: *service
    command: [worker]
    healthcheck:
      disable: true # Workers have no port to probe. The dashboard and metrics report their state.

  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: prostate_cad
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?generate a password with openssl rand -hex 24}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Use TCP: during initialization, the server responds on its Unix socket before it is ready.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, prostate_cad]
      interval: 5s
      start_period: 60s

  redis:
    image: redis:7
    restart: unless-stopped
    # Persistence is disabled because the job queue is stored in the database.
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?generate a password with openssl rand -hex 24}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?generate a password with openssl rand -hex 24}
    healthcheck:
      test: [CMD, redis-cli, -e, ping]
      interval: 5s

volumes:
  data:
  postgres:
