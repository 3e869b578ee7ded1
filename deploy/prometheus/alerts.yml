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
      - alert: JitllmDamagedPage
        expr: jitllm_fault{kind="damaged_page"} == 1
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "A page of weights cannot be read, and requests fail. See jitllm-cli health."}
      - alert: JitllmModelDown
        expr: jitllm_fault{kind="load"} == 1
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "A model does not load, or its workers keep crashing. See jitllm-cli health."}
      - alert: JitllmDraftFailed
        expr: jitllm_fault{kind="draft"} == 1
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "A model runs without its draft model. See jitllm-cli health."}
      - alert: JitllmKvCacheFails
        expr: jitllm_fault{kind="kv_cache"} == 1
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "Nothing is saved to -kv-cache. See jitllm-cli health."}
      - alert: JitllmRequestLogFails
        expr: jitllm_fault{kind="request_log"} == 1
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "The request log cannot be written. See jitllm-cli health."}
      - alert: JitllmStateFolderFails
        expr: jitllm_fault{kind=~"state_disk|marks"} == 1
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "The state folder is full, or cannot be written. See jitllm-cli health."}
      - alert: JitllmPagerDown
        expr: jitllm_pager_up == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "The pager does not answer. Run jitllm-cli health."}
      - alert: JitllmPagerHung
        expr: increase(jitllm_pager_hangs_total[30m]) > 0
        for: 0m
        labels: {severity: warning}
        annotations: {summary: "The pager has hung. See the server's log, and check the disk."}
      # The server's own diagnosis. It needs no history in Prometheus.
      - alert: JitllmIncident
        expr: jitllm_incident_info == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.verdict }}"
          page: "http://{{ $labels.instance }}/ui"
