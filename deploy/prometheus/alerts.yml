# For `serve` and `host` alike, scraped under the job egress-broker.
groups:
  - name: egress-broker
    rules:
      - alert: EgressBrokerDown
        expr: up{job="egress-broker"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} does not answer, so its sandboxes may have no way out."}
      - alert: EgressBrokerNotReady
        expr: egress_broker_ready == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} is refusing work. Its /readyz gives the code."}
      - alert: EgressCredentialUnavailable
        expr: egress_broker_credential_available == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} cannot read the credential {{ $labels.credential }}."}
      - alert: EgressAuditRecordsLost
        expr: delta(egress_broker_audit_records_lost[10m]) > 0
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} has dropped audit records."}
      # A counter appears with its first event, which increase() alone would miss.
      - alert: EgressSecretBlocked
        expr: |
          increase(egress_broker_requests_total{code=~"TOOL_VENDOR_(DLP|RESPONSE_SECRET)_BLOCKED"}[10m]) > 0
          or (egress_broker_requests_total{code=~"TOOL_VENDOR_(DLP|RESPONSE_SECRET)_BLOCKED"}
              unless egress_broker_requests_total offset 10m)
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} stopped a secret with {{ $labels.code }}. See its audit log."}
      - alert: EgressWorkerCrashed
        expr: increase(egress_broker_sandbox_events_total{event="crashed"}[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: "A sandbox on {{ $labels.instance }} has lost its broker."}
      - alert: EgressControlFailing
        expr: |
          increase(egress_broker_control_failures_total{
            code=~"TOOL_VENDOR_(CLEANUP_FAILED|GRANT_STORE_UNAVAILABLE|GRANT_TIMEOUT|GRANT_INSTALL_FAILED)"}[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: "The control API on {{ $labels.instance }} has answered {{ $labels.code }}."}
      - alert: EgressUpstreamsFailing
        expr: |
          sum by (instance) (rate(egress_broker_requests_total{code=~"TOOL_VENDOR_EGRESS_(FAILED|TIMEOUT)"}[5m]))
          / sum by (instance) (rate(egress_broker_requests_total[5m])) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Over a fifth of the requests through {{ $labels.instance }} fail upstream."}
