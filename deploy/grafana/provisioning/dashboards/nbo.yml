apiVersion: 1
providers:
  - name: nbo
    type: file
    options:
      path: /var/lib/grafana/dashboards
