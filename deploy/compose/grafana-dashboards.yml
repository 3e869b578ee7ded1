apiVersion: 1
providers:
  - {name: jitllm, type: file, options: {path: /etc/grafana/dashboards}}
