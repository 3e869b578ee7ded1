# Two quiet hours, and then everything goes wrong.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'jitllm_requests_total{model="m",outcome="completed"}', values: 0+60x120 7230+30x20}
      - {series: 'jitllm_requests_total{model="m",outcome="failed"}', values: 0+0x120 30+30x20}
      - {series: 'jitllm_time_to_first_token_seconds_bucket{model="m",le="0.1"}', values: 0+60x120 7200+0x20}
      - {series: 'jitllm_time_to_first_token_seconds_bucket{model="m",le="1"}', values: 0+60x120 7260+60x20}
      - {series: 'jitllm_time_to_first_token_seconds_bucket{model="m",le="+Inf"}', values: 0+60x120 7260+60x20}
      - {series: 'jitllm_inter_token_latency_seconds_bucket{model="m",le="0.1"}', values: 0+60x120 7200+0x20}
      - {series: 'jitllm_inter_token_latency_seconds_bucket{model="m",le="1"}', values: 0+60x120 7260+60x20}
      - {series: 'jitllm_inter_token_latency_seconds_bucket{model="m",le="+Inf"}', values: 0+60x120 7260+60x20}
      - {series: 'jitllm_request_prompt_tokens_sum{model="m"}', values: 0+6000x120 740000+20000x20}
      - {series: 'jitllm_request_prompt_tokens_count{model="m"}', values: 0+60x120 7260+60x20}
      - {series: 'jitllm_prefix_cache_queries_total{model="m"}', values: 0+6000x120 740000+20000x20}
      - {series: 'jitllm_prefix_cache_hits_total{model="m"}', values: 0+5000x120 600100+100x20}
      - {series: 'jitllm_pager_stall_seconds_total{model="m"}', values: 0+0x120 30+30x20}
      - {series: 'jitllm_device_fallbacks_total{model="m"}', values: 0+0x120 1+1x20}
      - {series: 'jitllm_worker_restarts_total{model="m",reason="died"}', values: 0+0x60 1+0x59 2+1x20}
    alert_rule_test:
      - {alertname: JitllmFirstTokenSlower, eval_time: 119m, exp_alerts: []}
      - alertname: JitllmFirstTokenSlower
        eval_time: 135m
        exp_alerts:
          - exp_labels: {model: m, severity: warning}
            exp_annotations: {summary: "p95 time to first token has doubled. Run jitllm-cli diagnose."}
      - {alertname: JitllmTokensSlower, eval_time: 119m, exp_alerts: []}
      - alertname: JitllmTokensSlower
        eval_time: 135m
        exp_alerts:
          - exp_labels: {model: m, severity: warning}
            exp_annotations: {summary: "p95 time between tokens has doubled. Run jitllm-cli diagnose."}
      - {alertname: JitllmPromptsGrew, eval_time: 119m, exp_alerts: []}
      - alertname: JitllmPromptsGrew
        eval_time: 135m
        exp_alerts:
          - exp_labels: {model: m, severity: warning}
            exp_annotations: {summary: "Prompts are half as long again as before. Check templates and clients."}
      - {alertname: JitllmPrefixHitsFell, eval_time: 119m, exp_alerts: []}
      - alertname: JitllmPrefixHitsFell
        eval_time: 135m
        exp_alerts:
          - exp_labels: {model: m, severity: warning}
            exp_annotations: {summary: "The prefix hit rate has fallen by 20 points. Run jitllm-cli diagnose."}
      - {alertname: JitllmPaging, eval_time: 119m, exp_alerts: []}
      - alertname: JitllmPaging
        eval_time: 135m
        exp_alerts:
          - exp_labels: {model: m, severity: warning}
            exp_annotations: {summary: "Steps wait for the disk. See jitllm-cli place."}
      - {alertname: JitllmGpuFallback, eval_time: 119m, exp_alerts: []}
      - alertname: JitllmGpuFallback
        eval_time: 135m
        exp_alerts:
          - exp_labels: {model: m, severity: warning}
            exp_annotations: {summary: "A GPU failed, and blocks moved to the host. See jitllm-cli models."}
      - {alertname: JitllmRequestsFail, eval_time: 119m, exp_alerts: []}
      - alertname: JitllmRequestsFail
        eval_time: 135m
        exp_alerts:
          - exp_labels: {model: m, severity: warning}
            exp_annotations: {summary: "Over 2% of requests fail. See the server's log."}
      - {alertname: JitllmWorkersRestart, eval_time: 119m, exp_alerts: []}
      - alertname: JitllmWorkersRestart
        eval_time: 135m
        exp_alerts:
          - exp_labels: {model: m, severity: warning}
            exp_annotations: {summary: "Workers keep ending, and streams pause each time. See the server's log."}
  - interval: 1m
    input_series:
      - {series: jitllm_pager_up, values: 1x10 0x10}
      - {series: jitllm_pager_hangs_total, values: 0x10 1+1x10}
    alert_rule_test:
      - {alertname: JitllmPagerDown, eval_time: 10m, exp_alerts: []}
      - {alertname: JitllmPagerHung, eval_time: 10m, exp_alerts: []}
      - alertname: JitllmPagerDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "The pager does not answer. Run jitllm-cli health."}
      - alertname: JitllmPagerHung
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "The pager has hung. See the server's log, and check the disk."}
  - interval: 1m
    input_series:
      - series: >-
          jitllm_incident_info{instance="box:4242",model="m",cause="queueing",key="batch",
          verdict="ttft rose for all clients of model m. Cause: queueing in key batch."}
        values: _x10 1x10 stale
    alert_rule_test:
      - {alertname: JitllmIncident, eval_time: 11m, exp_alerts: []}
      - alertname: JitllmIncident
        eval_time: 13m
        exp_alerts:
          - exp_labels:
              instance: box:4242
              model: m
              cause: queueing
              key: batch
              verdict: "ttft rose for all clients of model m. Cause: queueing in key batch."
              severity: warning
            exp_annotations:
              summary: "ttft rose for all clients of model m. Cause: queueing in key batch."
              page: http://box:4242/ui
      - {alertname: JitllmIncident, eval_time: 23m, exp_alerts: []}
  # Each fault lasts from minute 5 to minute 10.
  - interval: 1m
    input_series:
      - {series: 'jitllm_fault{model="m",kind="damaged_page"}', values: 0x4 1x5 0x5}
      - {series: 'jitllm_fault{model="m",kind="load"}', values: 0x4 1x5 0x5}
      - {series: 'jitllm_fault{model="m",kind="draft"}', values: 0x4 1x5 0x5}
      - {series: 'jitllm_fault{model="m",kind="kv_cache"}', values: 0x4 1x5 0x5}
      - {series: 'jitllm_fault{kind="request_log"}', values: 0x4 1x5 0x5}
      - {series: 'jitllm_fault{kind="state_disk"}', values: 0x4 1x5 0x5}
      - {series: 'jitllm_fault{kind="marks"}', values: 0x4 1x5 0x5}
    alert_rule_test:
      - alertname: JitllmDamagedPage
        eval_time: 8m
        exp_alerts:
          - exp_labels: {model: m, kind: damaged_page, severity: critical}
            exp_annotations: {summary: "A page of weights cannot be read, and requests fail. See jitllm-cli health."}
      - {alertname: JitllmDamagedPage, eval_time: 12m, exp_alerts: []}
      - alertname: JitllmModelDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {model: m, kind: load, severity: critical}
            exp_annotations: {summary: "A model does not load, or its workers keep crashing. See jitllm-cli health."}
      - {alertname: JitllmModelDown, eval_time: 12m, exp_alerts: []}
      - alertname: JitllmDraftFailed
        eval_time: 8m
        exp_alerts:
          - exp_labels: {model: m, kind: draft, severity: warning}
            exp_annotations: {summary: "A model runs without its draft model. See jitllm-cli health."}
      - {alertname: JitllmDraftFailed, eval_time: 12m, exp_alerts: []}
      - alertname: JitllmKvCacheFails
        eval_time: 8m
        exp_alerts:
          - exp_labels: {model: m, kind: kv_cache, severity: warning}
            exp_annotations: {summary: "Nothing is saved to -kv-cache. See jitllm-cli health."}
      - {alertname: JitllmKvCacheFails, eval_time: 12m, exp_alerts: []}
      - alertname: JitllmRequestLogFails
        eval_time: 8m
        exp_alerts:
          - exp_labels: {kind: request_log, severity: warning}
            exp_annotations: {summary: "The request log cannot be written. See jitllm-cli health."}
      - {alertname: JitllmRequestLogFails, eval_time: 12m, exp_alerts: []}
      - alertname: JitllmStateFolderFails
        eval_time: 8m
        exp_alerts:
          - exp_labels: {kind: state_disk, severity: warning}
            exp_annotations: {summary: "The state folder is full, or cannot be written. See jitllm-cli health."}
          - exp_labels: {kind: marks, severity: warning}
            exp_annotations: {summary: "The state folder is full, or cannot be written. See jitllm-cli health."}
      - {alertname: JitllmStateFolderFails, eval_time: 12m, exp_alerts: []}
