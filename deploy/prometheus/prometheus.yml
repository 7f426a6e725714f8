global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: nbo
    authorization:
      credentials_file: /run/secrets/metrics_key
    # Each replica is a target of its own: counters are per replica.
    dns_sd_configs:
      - names: [nbo]
        type: A
        port: 8000
