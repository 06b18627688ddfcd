# Scrapes one server on this host, and evaluates its alerts. See docs/production.md.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: jumar
    static_configs:
      - targets: [localhost:8002]
