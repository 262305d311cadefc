# gloo, MPI and Horovod. From the repository's root: docker build -f docker/cpu.Dockerfile -t commlayer:cpu .
FROM python:3.11.7-slim-bookworm

RUN apt-get update \
    && apt-get install -y --no-install-recommends cmake=3.25.* g++=4:12.2.* make=4.3-* \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 10001 trainer \
    && install -d -o trainer /opt/commlayer

USER 10001
WORKDIR /opt/commlayer
COPY --chown=10001 . .
# pip's default build of torch is for CUDA, and Horovod would then need nvcc. The build argument names the index of
# CPU builds that PyTorch's installation guide gives.
ARG TORCH_CPU_INDEX
RUN python -m venv .venv \
    && .venv/bin/pip install --no-cache-dir --no-deps --index-url "${TORCH_CPU_INDEX:?see this Dockerfile}" torch==2.13.0 \
    && PIP_NO_CACHE_DIR=1 make horovod

ENV PATH=/opt/commlayer/.venv/bin:$PATH
CMD ["commlayer", "doctor"]
