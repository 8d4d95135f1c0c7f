# From the repository's root: docker build -f cluster/Dockerfile -t REGISTRY/cm2ray:0.5.0 .
# PyTorch's wheels bring CUDA along, so one image serves the CPU and the GPU nodes.
FROM python:3.14-slim-trixie

# KubeRay's exec probes call wget, `ray up` reaches its workers with ssh and rsync, and
# torch.compile needs a compiler. `ray up` mounts its token in ~/.ray, which Docker would
# otherwise create as root.
RUN apt-get update \
    && apt-get install -y --no-install-recommends wget openssh-client rsync g++ \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --shell /bin/bash --uid 1000 ray \
    && install --directory --owner ray --group ray /home/ray/.ray

WORKDIR /opt/cm2ray
COPY pyproject.toml constraints.txt README.md ./
COPY cm2ray cm2ray
COPY configs configs
COPY jobs jobs
RUN pip install --no-cache-dir --constraint constraints.txt pip \
    && pip install --no-cache-dir --constraint constraints.txt --build-constraint constraints.txt \
       '.[mlflow]' \
    && rm -rf cm2ray configs build *.egg-info

# `ray up` mounts the token under the image's HOME variable, or under /root if there is none.
ENV HOME=/home/ray \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled:// \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
WORKDIR /home/ray
