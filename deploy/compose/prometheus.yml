global:
  scrape_interval: 5s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: jitllm
    static_configs:
      - targets: ["gateway:4242"]
