# Bagua, on Python 3.10 with torch 2.1. From the repository's root:
#   docker build -f docker/bagua.Dockerfile -t commlayer:bagua .
FROM mambaorg/micromamba:1.5.8-bookworm-slim

USER 0
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc=4:12.2.* libc6-dev=2.36-* make=4.3-* \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 10001 trainer \
    && install -d -o trainer /opt/commlayer

USER 10001
WORKDIR /opt/commlayer
COPY --chown=10001 . .
ENV MAMBA_ROOT_PREFIX=/home/trainer/micromamba
# No GPU is visible during a build, so the solver has to be told which CUDA to assume.
RUN PIP_NO_CACHE_DIR=1 CONDA_OVERRIDE_CUDA=11.8 make bagua BAGUA_TORCH='pytorch=2.1.2=cuda118*' \
    && micromamba clean --all --yes

# Bagua's core finds NCCL through the library path.
ENV PATH=/opt/commlayer/.venv-bagua/bin:$PATH \
    LD_LIBRARY_PATH=/opt/commlayer/.venv-bagua/lib \
    COMMLAYER_BACKEND=bagua \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENTRYPOINT []
CMD ["commlayer", "doctor"]
