# Gives the gateway's workers NVIDIA's GPUs. It needs the NVIDIA Container Toolkit.
services:
  gateway:
    environment:
      # The toolkit does not always mount the driver's own ICD file.
      VK_DRIVER_FILES: /etc/jitllm/nvidia_icd.json
      JITLLM_REQUIRE_GPU: ${JITLLM_REQUIRE_GPU:-true}
    volumes:
      - ./nvidia_icd.json:/etc/jitllm/nvidia_icd.json:ro
    deploy:
      resources:
        reservations:
          devices:
            # Vulkan is part of `graphics`.
            - {driver: nvidia, count: all, capabilities: [gpu, graphics, compute, utility]}
