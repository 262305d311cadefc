# NCCL, MPI with CuPy, and Horovod. From the repository's root:
#   docker build -f docker/cuda.Dockerfile -t commlayer:cuda .
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

RUN apt-get update \
    && apt-get install -y --no-install-recommends cmake=3.28.* make=4.3-* python3-dev=3.12.* python3-venv=3.12.* \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 10001 trainer \
    && install -d -o trainer /opt/commlayer

USER 10001
WORKDIR /opt/commlayer
COPY --chown=10001 . .
RUN PIP_NO_CACHE_DIR=1 HOROVOD_GPU_OPERATIONS=NCCL HOROVOD_NCCL_LINK=SHARED HOROVOD_BUILD_CUDA_CC_LIST=80,90 \
    make cupy horovod

ENV PATH=/opt/commlayer/.venv/bin:$PATH
CMD ["commlayer", "doctor"]
