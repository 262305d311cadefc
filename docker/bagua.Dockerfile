# Bagua. From the repository's root:
#   docker build -f docker/bagua.Dockerfile -t commlayer:bagua .
FROM python:3.11-slim-bookworm

RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc=4:12.2.* libc6-dev=2.36-* make=4.3-* \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 10001 trainer \
    && install -d -o trainer /opt/commlayer

USER 10001
WORKDIR /opt/commlayer
COPY --chown=10001 . .
RUN PIP_NO_CACHE_DIR=1 make .venv/.ready \
    && PIP_NO_CACHE_DIR=1 .venv/bin/python -m commlayer_bagua.install

# Bagua's core uses the NCCL that torch has loaded.
ENV PATH=/opt/commlayer/.venv/bin:$PATH \
    COMMLAYER_BACKEND=bagua \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["commlayer", "doctor"]
