# One site of a deployment: Sitefold at the versions of requirements.lock, running the start-up kit at /kit.
# This file is linted, but no image has been built from it yet.
#
#   docker build --tag sitefold .
#   docker run --rm --user "$(id -u):$(id -g)" --volume "$PWD/north:/kit" --volume /srv/study:/data:ro \
#       sitefold sitefold site init /kit --data-under /data
#   docker run --detach --user "$(id -u):$(id -g)" --volume "$PWD/north:/kit" --volume /srv/study:/data:ro \
#       --restart unless-stopped --shm-size 2g --gpus all sitefold
#
# --user is the kit's owner, since `site init` lets nobody else in. Paths in the kit's local/sitefold.toml are the
# container's. Leave --gpus out for a CPU. torch's wheels bring CUDA 13, so a host with GPUs needs only a driver for it
# and NVIDIA's container toolkit.
FROM python:3.11-slim-bookworm

# g++ is for train.compile; tini passes signals on and reaps ended ranks. Debian drops old versions, so none is pinned.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --no-create-home --home-dir /kit site

# As constraints, the lock gives the versions without the tools for development.
COPY . /src
RUN pip install --no-cache-dir --constraint /src/requirements.lock '/src[all]'

# Caches go under HOME, and so outlive the container. USER names a --user whom /etc/passwd lacks.
ENV HOME=/kit USER=site NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
WORKDIR /kit
ENTRYPOINT ["tini", "--"]
# start.sh would detach, and end the container.
CMD ["/kit/startup/sub_start.sh", "--once"]
