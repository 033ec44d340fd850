# Targets: cpu (the default), cuda, and with-model. docs/kubernetes.md has the commands.

# Any glibc image with Python 3.11 and its venv module.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS base
RUN python3 -m venv /opt/twinlens && install -d -o 65532 -g 65532 /cache
ENV PATH=/opt/twinlens/bin:$PATH \
    PIP_NO_CACHE_DIR=1 \
    PIP_DISABLE_PIP_VERSION_CHECK=1 \
    TWINLENS_HOST=0.0.0.0 \
    HF_HUB_CACHE=/cache/huggingface \
    TWINLENS_CACHE_DIR=/cache
EXPOSE 51000 51001
# It drains as SIGTERM does. Process 1 would never see a SIGTERM that came while Python was still importing.
STOPSIGNAL SIGINT
ENTRYPOINT ["twinlens"]
CMD ["serve"]

FROM base AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM base AS cuda
COPY pyproject.toml constraints.txt docker /recipe/
RUN cd /recipe && sed -i '/^onnxruntime==/d' constraints.txt && python dependencies.py cuda >requirements.txt \
    && pip install --constraint constraints.txt --requirement requirements.txt ./cuda
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl && pip check
# NVIDIA's container runtime reads these, and mounts the driver.
# GKE mounts it in /usr/local/nvidia instead, and leaves the library path to the image.
ENV HOME=/tmp LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 65532:65532

FROM base AS runtime
COPY pyproject.toml constraints.txt docker /recipe/
RUN cd /recipe && python dependencies.py >requirements.txt \
    && pip install --constraint constraints.txt --requirement requirements.txt
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl && pip check
# Jina writes to the home folder, and /tmp is the one place that stays writable under a read-only root.
ENV HOME=/tmp
USER 65532:65532

FROM runtime AS with-model
ARG MODEL
ENV TWINLENS_MODEL=${MODEL}
RUN twinlens build --keep-graphs

FROM runtime AS cpu
