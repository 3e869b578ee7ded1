ARG BUILD_IMAGE=rust:1.95-trixie
ARG BASE_IMAGE=debian:trixie-slim

FROM ${BUILD_IMAGE} AS build
COPY . /source
RUN cargo install --locked --path /source/cli --root /programs

FROM ${BASE_IMAGE}
# Mesa drives AMD and Intel GPUs. NVIDIA's driver is mounted in by its container toolkit, and needs libegl1.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libvulkan1 mesa-vulkan-drivers libegl1 libxext6 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 4242 --user-group --home-dir /var/lib/jitllm --shell /usr/sbin/nologin jitllm \
    && install -d -o jitllm -g jitllm /var/lib/jitllm /var/lib/jitllm/models \
    && install -d -o jitllm -g jitllm -m 700 /var/lib/jitllm/state /run/jitllm
COPY --from=build /programs/bin/ /usr/local/bin/

USER 4242:4242
WORKDIR /var/lib/jitllm
ENV JITLLM_ADDR=0.0.0.0:4242 JITLLM_STATE=/var/lib/jitllm/state XDG_DATA_HOME=/var/lib \
    NVIDIA_DRIVER_CAPABILITIES=graphics,compute,utility
EXPOSE 4242
# The port opens only after -pull and -load.
HEALTHCHECK --interval=10s --timeout=5s --start-period=30m CMD ["jitllm-cli", "health"]
ENTRYPOINT ["jitllmd"]
CMD ["serve"]
