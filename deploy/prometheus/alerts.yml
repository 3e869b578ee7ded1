# A model is compared with its own hour that ended 30 minutes ago, so no threshold depends on the machine.
groups:
  - name: jitllm
    rules:
      - alert: JitllmFirstTokenSlower
        expr: |
          histogram_quantile(0.95, sum by (model, le) (rate(jitllm_time_to_first_token_seconds_bucket[5m])))
          > 2 * histogram_quantile(0.95, sum by (model, le) (rate(jitllm_time_to_first_token_seconds_bucket[1h] offset 30m)))
          and sum by (model) (rate(jitllm_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "p95 time to first token has doubled. Run jitllm-cli diagnose."}
      - alert: JitllmTokensSlower
        expr: |
          histogram_quantile(0.95, sum by (model, le) (rate(jitllm_inter_token_latency_seconds_bucket[5m])))
          > 2 * histogram_quantile(0.95, sum by (model, le) (rate(jitllm_inter_token_latency_seconds_bucket[1h] offset 30m)))
          and sum by (model) (rate(jitllm_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "p95 time between tokens has doubled. Run jitllm-cli diagnose."}
      - alert: JitllmPromptsGrew
        expr: |
          sum by (model) (rate(jitllm_request_prompt_tokens_sum[5m])) / sum by (model) (rate(jitllm_request_prompt_tokens_count[5m]))
          > 1.5 * sum by (model) (rate(jitllm_request_prompt_tokens_sum[1h] offset 30m)) / sum by (model) (rate(jitllm_request_prompt_tokens_count[1h] offset 30m))
          and sum by (model) (rate(jitllm_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Prompts are half as long again as before. Check templates and clients."}
      - alert: JitllmPrefixHitsFell
        expr: |
          sum by (model) (rate(jitllm_prefix_cache_hits_total[5m])) / sum by (model) (rate(jitllm_prefix_cache_queries_total[5m])) + 0.2
          < sum by (model) (rate(jitllm_prefix_cache_hits_total[1h] offset 30m)) / sum by (model) (rate(jitllm_prefix_cache_queries_total[1h] offset 30m))
          and sum by (model) (rate(jitllm_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The prefix hit rate has fallen by 20 points. Run jitllm-cli diagnose."}
      - alert: JitllmPaging
        expr: |
          sum by (model) (rate(jitllm_pager_stall_seconds_total[5m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Steps wait for the disk. See jitllm-cli place."}
      - alert: JitllmGpuFallback
        expr: |
          sum by (model) (increase(jitllm_device_fallbacks_total[30m])) > 0
        for: 0m
        labels: {severity: warning}
        annotations: {summary: "A GPU failed, and blocks moved to the host. See jitllm-cli models."}
      - alert: JitllmRequestsFail
        expr: |
          sum by (model) (rate(jitllm_requests_total{outcome="failed"}[5m]))
          > 0.02 * sum by (model) (rate(jitllm_requests_total[5m]))
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Over 2% of requests fail. See the server's log."}
      - alert: JitllmWorkersRestart
        expr: |
          sum by (model) (increase(jitllm_worker_restarts_total[15m])) > 2
        for: 0m
        labels: {severity: warning}
        annotations: {summary: "Workers keep ending, and streams pause each time. See the server's log."}
      # The server's own diagnosis. It needs no history in Prometheus.
      - alert: JitllmIncident
        expr: jitllm_incident_info == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.verdict }}"
          page: "http://{{ $labels.instance }}/ui"
