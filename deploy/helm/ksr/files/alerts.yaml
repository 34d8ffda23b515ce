# This is a Prometheus rule file for deploy/ksr.yaml. The chart substitutes its own namespace, job and runbook URL.
groups:
  - name: ksr
    rules:
      - alert: KsrNotSynced
        expr: >-
          max by (namespace, job, reflector)
          (ksr_reflector_state{namespace="ksr-system", job="ksr", state=~"listing|syncing|failed"}) == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.reflector }} is not in step with the cluster."
          runbook_url: docs/runbook.md#ksrnotsynced

      # Both halves of the expression have the same labels, so an instance that comes and goes does not restart the
      # wait.
      - alert: KsrNoLeader
        expr: >-
          max by (namespace, job) (ksr_leader{namespace="ksr-system", job="ksr"}) == 0
          or absent(ksr_leader{namespace="ksr-system", job="ksr"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No instance of ksr writes to etcd, or none is scraped.
          runbook_url: docs/runbook.md#ksrnoleader

      - alert: KsrEtcdUnreachable
        expr: ksr_etcd_up{namespace="ksr-system", job="ksr"} == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot use etcd: it is unreachable, is full, or refuses the login."
          runbook_url: docs/runbook.md#ksretcdunreachable

      # The alert uses the backlog's age instead of its size. A large burst that drains is fine, and one stuck key is
      # not.
      - alert: KsrBacklogGrowing
        expr: max by (namespace, job, reflector) (ksr_lag_seconds{namespace="ksr-system", job="ksr"}) > 30
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Changes of {{ $labels.reflector }} wait more than 30 s to be written."
          runbook_url: docs/runbook.md#ksrbackloggrowing

      # The wait is longer than the window, so one repair does not fire it.
      - alert: KsrPersistentDrift
        expr: sum by (namespace, job, reflector) (increase(ksr_drift_total{namespace="ksr-system", job="ksr"}[10m])) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "Another writer keeps changing the keys of {{ $labels.reflector }}."
          runbook_url: docs/runbook.md#ksrpersistentdrift

      - alert: KsrObjectsNotStored
        expr: max by (namespace, job, reflector) (ksr_objects_not_stored{namespace="ksr-system", job="ksr"}) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.reflector }} cannot store {{ $value }} of its objects."
          runbook_url: docs/runbook.md#ksrobjectsnotstored

      - alert: KsrObjectOverLimit
        expr: max by (namespace, job, reflector, object, setting) (ksr_over_limit_cost{namespace="ksr-system", job="ksr"})
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.reflector }} refuses {{ $labels.object }}, which brings the cost to {{ printf "%.0f" $value }}.
            {{ $labels.setting }} allows
            {{ range printf "max(ksr_over_limit_allowed{namespace=%q, job=%q, reflector=%q, object=%q, setting=%q})"
            $labels.namespace $labels.job $labels.reflector $labels.object $labels.setting | query }}{{
            printf "%.0f" .Value }}{{ end }}.
          runbook_url: docs/runbook.md#ksrobjectoverlimit

  - name: ksr-gateway
    rules:
      - alert: KsrStoreNotRedundant
        expr: sum by (namespace, job) (ksr_gateway_ready{namespace="ksr-system", job="ksr"}) < 2
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The number of replicas that take agents is {{ $value }}."
          runbook_url: docs/runbook.md#ksrstorenotredundant

      # By default, cert-manager renews a certificate 30 days before it expires.
      - alert: KsrCertificateExpiring
        expr: >-
          min by (namespace, job, file)
          (ksr_gateway_certificate_expiry_timestamp_seconds{namespace="ksr-system", job="ksr"}) - time() < 21 * 86400
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "A certificate in {{ $labels.file }} expires within 21 days, and agents cannot connect after that."
          runbook_url: docs/runbook.md#ksrcertificateexpiring

  # Agents have namespaces and jobs of their own, so this alert is not narrowed to the release.
  - name: ksr-agents
    rules:
      - alert: KsrAgentsBehind
        expr: count by (namespace, job, view) (time() - ksr_client_applied_until_timestamp_seconds{view!=""} > 120)
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: "On {{ $value }} of its agents, {{ $labels.job }} is over 2 minutes behind in the view {{ $labels.view }}."
          runbook_url: docs/runbook.md#ksragentsbehind
