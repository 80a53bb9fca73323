# Prometheus rules. None of these faults fails a request, so all are warnings. docs/team.md has the fix for each.
groups:
  - name: agspec
    rules:
      - alert: AgSpecSidecarMissing
        expr: increase(agspec_plugin_failures_total{reason="no sidecar"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: vLLM on {{ $labels.instance }} cannot reach its sidecar, and decodes without drafts.
      - alert: AgSpecNotDrafting
        expr: agspec_engines == 0 or agspec_drafting == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The sidecar on {{ $labels.instance }} has no engine, or drafting is switched off.
      - alert: AgSpecDraftsLate
        expr: rate(agspec_step_timeouts_total[10m]) > 0.01 * rate(agspec_step_seconds_count[10m])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of the drafts on {{ $labels.instance }} come too late. Give the sidecar a core of its own.
      - alert: AgSpecLosingTime
        expr: delta(agspec_estimated_saved_seconds[30m]) < -0.02 * increase(agspec_decode_seconds_total[30m])
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Drafts make {{ $labels.instance }} over 2% slower. Run `agspec status`.
      - alert: AgSpecShortOfMemory
        expr: increase(agspec_evictions_total{reason="memory"}[15m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The sidecar on {{ $labels.instance }} keeps dropping sessions' text. Raise `max-memory`.
      - alert: AgSpecRequestsWithoutSessions
        expr: rate(agspec_untagged_requests_total[30m]) > 0.5 * rate(agspec_requests_total[30m])
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Most requests to {{ $labels.instance }} find no session. Run `agspec doctor` through your gateway.
