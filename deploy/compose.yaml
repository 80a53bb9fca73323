# One server on one machine. From the repository's root, with MODEL and VLLM_API_KEY set:
#   docker compose -f deploy/compose.yaml up --detach
services:
  agspec:
    image: agspec
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: ["${MODEL:?name the model to serve}", "--port", "8000"]
    environment:
      VLLM_API_KEY: ${VLLM_API_KEY:?choose the key that agents will send}
      HF_TOKEN: ${HF_TOKEN:-}
      AGSPEC_METRICS: 0.0.0.0:9090
    ports:
      - "${LISTEN:-127.0.0.1}:8000:8000"
      - "127.0.0.1:9090:9090"  # The sidecar's metrics take no key.
    volumes:
      - cache:/root/.cache
    ipc: host  # vLLM's workers share memory.
    init: true
    restart: unless-stopped
    stop_grace_period: 2m
    healthcheck:
      test: ["CMD", "python3", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
      interval: 30s
      timeout: 30s
      start_period: 30m
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  cache:
