# ling-jax for the CPU and the Ascend emulator. This file has never been built.
#
#   docker build -t ling-jax .
#   docker run --rm ling-jax ling-jax generate --backend ascend "What is 12 + 30?"
#
# For a card, build on one of Huawei's CANN images, for Ubuntu or openEuler, that has Python 3.11 or
# later as `python3`. docs/card.md says how to give the container a card.
#
#   docker build -t ling-jax --build-arg BASE=CANN_IMAGE .
ARG BASE=python:3.12-slim
FROM ${BASE}

# The compiler builds the native libraries now, and `make` builds kernels for a card later.
# hadolint ignore=DL3008,DL3032,DL3033
RUN if command -v apt-get >/dev/null; then \
      apt-get update && \
      apt-get install --yes --no-install-recommends g++ make && \
      rm -rf /var/lib/apt/lists/*; \
    else \
      yum install --assumeyes gcc-c++ make && \
      yum clean all; \
    fi

# An environment of its own keeps JAX's NumPy apart from the one that CANN's tools need.
COPY . /opt/ling-jax/source
RUN python3 -m venv /opt/ling-jax/venv && \
    /opt/ling-jax/venv/bin/pip install --no-cache-dir "/opt/ling-jax/source[serve,plot]"
ENV PATH="/opt/ling-jax/venv/bin:${PATH}"

# There is no ENTRYPOINT here, so a base image's own can still set up CANN's environment.
WORKDIR /data
EXPOSE 8000
CMD ["ling-jax", "--help"]
