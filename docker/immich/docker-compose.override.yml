# Put this beside Immich's docker-compose.yml: see docs/immich.md.
name: immich

services:
  twinlens:
    # From `docker build -t twinlens .`
    image: twinlens
    pull_policy: never
    # Immich sends no key. Publish no port, so that only Immich's own network reaches this service.
    command: [serve, immich, --host=0.0.0.0, --no-auth, "--forward=http://immich-machine-learning:3003"]
    environment:
      MACHINE_LEARNING_CACHE_FOLDER: /immich-cache
      # These come from Immich's .env, if it has them.
      MACHINE_LEARNING_MODEL_REVISION:
      MACHINE_LEARNING_MODEL_TTL:
      MACHINE_LEARNING_PRELOAD__CLIP__TEXTUAL:
      MACHINE_LEARNING_PRELOAD__CLIP__VISUAL:
    volumes:
      - model-cache:/immich-cache:ro
      - twinlens-cache:/cache
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:3003/ping')"]
    stop_grace_period: 30s
    restart: always

volumes:
  model-cache:
  twinlens-cache:
