# Gives the gateway's workers AMD's and Intel's GPUs.
services:
  gateway:
    environment:
      JITLLM_REQUIRE_GPU: ${JITLLM_REQUIRE_GPU:-true}
    devices: [/dev/dri]
    group_add: ["${RENDER_GID:?set it to the output of stat -c %g /dev/dri/renderD128}"]
