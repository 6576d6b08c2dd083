# Prometheus alert rules. They expect a scrape job named "baton". The latency limits are examples: set your own.
groups:
  - name: baton
    rules:
      - alert: BatonDown
        expr: up{job="baton"} == 0 or absent(up{job="baton"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A router does not answer scrapes.
      - alert: BatonNotReady
        expr: baton_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot serve. `baton status` shows which role has no pipeline, and why."
      - alert: BatonAuditFailed
        expr: increase(baton_audit_failures_total[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: "The blocks of {{ $labels.pipeline }} did not add up. This is a bug in Baton: keep the log."
      - alert: BatonRequestMissing
        expr: increase(baton_missing_requests_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }} lost track of a request, which was retried. This is a bug in Baton: keep the log."
      - alert: BatonRequestsFailing
        expr: >-
          sum without (outcome) (rate(baton_requests_total{outcome="error"}[5m]))
          / sum without (outcome) (rate(baton_requests_total{outcome!="refused"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests end in an error. The log names each."
      - alert: BatonCallsRefused
        expr: rate(baton_refused_calls_total[5m]) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing calls with {{ $labels.status }}. The log gives the reasons."
      - alert: BatonPipelineDown
        expr: baton_pipeline_up == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }} has not come up. The log says what it lacks."
      - alert: BatonPipelineRestarting
        expr: increase(baton_restarts_total[30m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }} keeps being lost and replaced."
      - alert: BatonQueueing
        expr: histogram_quantile(0.95, rate(baton_first_token_phase_seconds_bucket{phase="queue"}[5m])) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests queue for over 5 s. baton_wait_seconds_total says what they wait for.
      - alert: BatonRoleBacklogged
        expr: baton_role_backlog_requests > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests have waited for {{ $labels.role }} without a break. Add {{ $labels.role }} pipelines."
      - alert: BatonTokensSlow
        expr: histogram_quantile(0.99, rate(baton_token_gap_seconds_bucket[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Streams pause for over 0.5 s between tokens. Add decode pipelines.
      - alert: BatonPreempting
        expr: rate(baton_preemptions_total[5m]) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }} is short of blocks. Add decode pipelines or raise --max-total-tokens."
