# Values for the llm-d-router-gateway chart, which makes the Gateway API Inference Extension's
# InferencePool and its endpoint picker.
router:
  modelServers:
    matchLabels: {app: jitllm}
    targetPorts: [{number: 4242}]
  epp:
    pluginsConfigFile: jitllm.yaml
    pluginsConfig:
      apiVersion: llm-d.ai/v1
      kind: EndpointPickerConfig
      plugins:
        - type: metrics-data-source
        - type: core-metrics-extractor
          parameters:
            engineConfigs:
              - name: jitllm
                queuedRequestsSpec: jitllm_num_requests_waiting
                runningRequestsSpec: jitllm_num_requests_running
                kvUsageSpec: jitllm_kv_cache_usage_ratio
        - type: prefix-cache-scorer
        - type: queue-scorer
        - type: kv-cache-utilization-scorer
      schedulingProfiles:
        - name: default
          plugins:
            - {pluginRef: prefix-cache-scorer, weight: 3}
            - {pluginRef: queue-scorer, weight: 2}
            - {pluginRef: kv-cache-utilization-scorer, weight: 2}
