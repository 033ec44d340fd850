# Scrapes every twinlens pod. Name the namespace: the API key is sent to each pod that matches.
scrape_configs:
  - job_name: twinlens
    authorization:
      credentials_file: /etc/prometheus/secrets/twinlens/api-key
    kubernetes_sd_configs:
      - role: pod
        namespaces: {names: [twinlens]}
        selectors:
          - {role: pod, label: app.kubernetes.io/name=twinlens}
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: http, action: keep}
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}
