# The daemon's image. After `./dev package` on Debian 12, from the top of the repository:
#   docker build -f deploy/kubernetes/Dockerfile -t commpool:0.1.0 build/packages
FROM debian:12-slim

COPY commpool_*.deb /tmp/
# Naming the standalone sysusers keeps apt from installing all of systemd for it.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends systemd-standalone-sysusers /tmp/commpool_*.deb \
    && rm -rf /tmp/commpool_*.deb /var/lib/apt/lists/*

# The NVIDIA container runtime then adds every GPU, libcuda and NVML.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility

HEALTHCHECK --start-period=3m CMD ["commpoolctl", "status"]
ENTRYPOINT ["commpoold"]
CMD ["--config", "/etc/commpool/commpool.toml"]
