# One image for both containers of the pod. From the repository's root:
#   docker build -f deploy/Dockerfile -t agspec .
ARG VLLM_IMAGE=vllm/vllm-openai:v0.36.0

FROM ${VLLM_IMAGE} AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
COPY . /source
RUN python3 -m pip wheel --no-deps --wheel-dir /wheels /source

FROM ${VLLM_IMAGE}
RUN --mount=from=build,source=/wheels,target=/wheels python3 -m pip install --no-cache-dir /wheels/*.whl
ENTRYPOINT ["agspec", "serve"]
