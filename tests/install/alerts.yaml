# Run this file with `promtool test rules`.
rule_files: [../../deploy/helm/ksr/files/alerts.yaml]
tests:
  - name: a reflector that goes from listing to failed fires; a standby and a missing resource do not
    interval: 1m
    input_series:
      - series: ksr_reflector_state{namespace="ksr-system", job="ksr", instance="a", reflector="v1/pods", state="listing"}
        values: 1 1 1 0+0x7
      - series: ksr_reflector_state{namespace="ksr-system", job="ksr", instance="a", reflector="v1/pods", state="failed"}
        values: 0 0 0 1+0x4 0 0 0
      - series: ksr_reflector_state{namespace="ksr-system", job="ksr", instance="a", reflector="v1/nodes", state="waiting"}
        values: 1+0x10
      - series: ksr_reflector_state{namespace="ksr-system", job="ksr", instance="b", reflector="v1/nodes", state="listed"}
        values: 1+0x10
    alert_rule_test:
      - {eval_time: 4m, alertname: KsrNotSynced, exp_alerts: []}
      - eval_time: 6m
        alertname: KsrNotSynced
        exp_alerts:
          - exp_labels: {namespace: ksr-system, job: ksr, reflector: v1/pods, severity: critical}
            exp_annotations:
              summary: "v1/pods is not in step with the cluster."
              runbook_url: docs/runbook.md#ksrnotsynced
      - {eval_time: 9m, alertname: KsrNotSynced, exp_alerts: []}

  - name: a handover does not fire; two standbys do
    interval: 1m
    input_series:
      - series: ksr_leader{namespace="ksr-system", job="ksr", instance="a"}
        values: 1 0+0x10
      - series: ksr_leader{namespace="ksr-system", job="ksr", instance="b"}
        values: 0 0 1 1 1 1 0+0x5
    alert_rule_test:
      - {eval_time: 1m, alertname: KsrNoLeader, exp_alerts: []}
      - {eval_time: 5m, alertname: KsrNoLeader, exp_alerts: []}
      - eval_time: 9m
        alertname: KsrNoLeader
        exp_alerts:
          - exp_labels: {namespace: ksr-system, job: ksr, severity: critical}
            exp_annotations:
              summary: "No instance of ksr writes to etcd, or none is scraped."
              runbook_url: docs/runbook.md#ksrnoleader

  - name: a standby that vanishes does not restart the wait
    interval: 1m
    input_series:
      - series: ksr_leader{namespace="ksr-system", job="ksr", instance="a"}
        values: 0 stale
    alert_rule_test:
      - {eval_time: 1m, alertname: KsrNoLeader, exp_alerts: []}
      - eval_time: 2m
        alertname: KsrNoLeader
        exp_alerts:
          - exp_labels: {namespace: ksr-system, job: ksr, severity: critical}
            exp_annotations:
              summary: "No instance of ksr writes to etcd, or none is scraped."
              runbook_url: docs/runbook.md#ksrnoleader

  - name: nothing is scraped
    interval: 1m
    input_series: []
    alert_rule_test:
      - eval_time: 3m
        alertname: KsrNoLeader
        exp_alerts:
          - exp_labels: {namespace: ksr-system, job: ksr, severity: critical}
            exp_annotations:
              summary: "No instance of ksr writes to etcd, or none is scraped."
              runbook_url: docs/runbook.md#ksrnoleader

  - name: a short outage of etcd does not fire; a long one does
    interval: 1m
    input_series:
      - series: ksr_etcd_up{namespace="ksr-system", job="ksr", instance="a"}
        values: 1 0 0 1 0+0x5
    alert_rule_test:
      - {eval_time: 2m, alertname: KsrEtcdUnreachable, exp_alerts: []}
      - eval_time: 7m
        alertname: KsrEtcdUnreachable
        exp_alerts:
          - exp_labels: {namespace: ksr-system, job: ksr, instance: a, severity: warning}
            exp_annotations:
              summary: "a cannot use etcd: it is unreachable, is full, or refuses the login."
              runbook_url: docs/runbook.md#ksretcdunreachable

  - name: a backlog that ages fires; a burst and a short steady lag do not
    interval: 1m
    input_series:
      - series: ksr_lag_seconds{namespace="ksr-system", job="ksr", instance="a", reflector="v1/pods"}
        values: 0+40x10
      - series: ksr_lag_seconds{namespace="ksr-system", job="ksr", instance="a", reflector="v1/nodes"}
        values: 0 60 90 5+0x8
    alert_rule_test:
      - {eval_time: 3m, alertname: KsrBacklogGrowing, exp_alerts: []}
      - eval_time: 8m
        alertname: KsrBacklogGrowing
        exp_alerts:
          - exp_labels: {namespace: ksr-system, job: ksr, reflector: v1/pods, severity: warning}
            exp_annotations:
              summary: "Changes of v1/pods wait more than 30 s to be written."
              runbook_url: docs/runbook.md#ksrbackloggrowing

  - name: steady drift fires; one large repair does not
    interval: 1m
    input_series:
      - series: ksr_drift_total{namespace="ksr-system", job="ksr", instance="a", reflector="v1/pods"}
        values: 0+1x45
      - series: ksr_drift_total{namespace="ksr-system", job="ksr", instance="a", reflector="v1/nodes"}
        values: 0 0 5000+0x43
    alert_rule_test:
      - {eval_time: 20m, alertname: KsrPersistentDrift, exp_alerts: []}
      - eval_time: 35m
        alertname: KsrPersistentDrift
        exp_alerts:
          - exp_labels: {namespace: ksr-system, job: ksr, reflector: v1/pods, severity: warning}
            exp_annotations:
              summary: "Another writer keeps changing the keys of v1/pods."
              runbook_url: docs/runbook.md#ksrpersistentdrift

  - name: both replicas count the same objects once
    interval: 1m
    input_series:
      - series: ksr_objects_not_stored{namespace="ksr-system", job="ksr", instance="a", reflector="v1/pods"}
        values: 2+0x15
      - series: ksr_objects_not_stored{namespace="ksr-system", job="ksr", instance="b", reflector="v1/pods"}
        values: 2+0x15
      - series: ksr_objects_not_stored{namespace="ksr-system", job="ksr", instance="a", reflector="v1/nodes"}
        values: 0+0x15
    alert_rule_test:
      - {eval_time: 9m, alertname: KsrObjectsNotStored, exp_alerts: []}
      - eval_time: 11m
        alertname: KsrObjectsNotStored
        exp_alerts:
          - exp_labels: {namespace: ksr-system, job: ksr, reflector: v1/pods, severity: warning}
            exp_annotations:
              summary: "v1/pods cannot store 2 of its objects."
              runbook_url: docs/runbook.md#ksrobjectsnotstored

  - name: an object over a limit is named once, with its cost and the limit
    interval: 1m
    input_series:
      - series: ksr_over_limit_cost{namespace="ksr-system", job="ksr", instance="a", reflector="v1/firewall", object="shop/wide", setting="firewall.limits.matches"}
        values: 2000000+0x5
      - series: ksr_over_limit_allowed{namespace="ksr-system", job="ksr", instance="a", reflector="v1/firewall", object="shop/wide", setting="firewall.limits.matches"}
        values: 20160+0x5
      - series: ksr_over_limit_cost{namespace="ksr-system", job="ksr", instance="b", reflector="v1/firewall", object="shop/wide", setting="firewall.limits.matches"}
        values: 2000000+0x5
      - series: ksr_over_limit_allowed{namespace="ksr-system", job="ksr", instance="b", reflector="v1/firewall", object="shop/wide", setting="firewall.limits.matches"}
        values: 20160+0x5
    alert_rule_test:
      - {eval_time: 1m, alertname: KsrObjectOverLimit, exp_alerts: []}
      - eval_time: 3m
        alertname: KsrObjectOverLimit
        exp_alerts:
          - exp_labels:
              namespace: ksr-system
              job: ksr
              reflector: v1/firewall
              object: shop/wide
              setting: firewall.limits.matches
              severity: warning
            exp_annotations:
              summary: >-
                v1/firewall refuses shop/wide, which brings the cost to 2000000. firewall.limits.matches allows 20160.
              runbook_url: docs/runbook.md#ksrobjectoverlimit

  - name: one ready replica fires; the few minutes of an upgrade do not
    interval: 1m
    input_series:
      - series: ksr_gateway_ready{namespace="ksr-system", job="ksr", instance="a"}
        values: 1+0x30
      - series: ksr_gateway_ready{namespace="ksr-system", job="ksr", instance="b"}
        values: 0 0 0 1+0x9 0+0x17
    alert_rule_test:
      - {eval_time: 11m, alertname: KsrStoreNotRedundant, exp_alerts: []}
      - eval_time: 25m
        alertname: KsrStoreNotRedundant
        exp_alerts:
          - exp_labels: {namespace: ksr-system, job: ksr, severity: warning}
            exp_annotations:
              summary: "The number of replicas that take agents is 1."
              runbook_url: docs/runbook.md#ksrstorenotredundant

  - name: a certificate with 20 days left fires; one with 29 does not
    interval: 1m
    input_series:
      - series: ksr_gateway_certificate_expiry_timestamp_seconds{namespace="ksr-system", job="ksr", file="/a.crt"}
        values: 1728000+0x70
      - series: ksr_gateway_certificate_expiry_timestamp_seconds{namespace="ksr-system", job="ksr", file="/b.crt"}
        values: 2505600+0x70
    alert_rule_test:
      - eval_time: 65m
        alertname: KsrCertificateExpiring
        exp_alerts:
          - exp_labels: {namespace: ksr-system, job: ksr, file: /a.crt, severity: warning}
            exp_annotations:
              summary: "A certificate in /a.crt expires within 21 days, and agents cannot connect after that."
              runbook_url: docs/runbook.md#ksrcertificateexpiring

  - name: agents whose applied time has stopped, or never began, fire; one that keeps up does not
    interval: 1m
    input_series:
      - series: ksr_client_applied_until_timestamp_seconds{namespace="net", job="firewall", instance="a", view="main"}
        values: 0+60x20
      - series: ksr_client_applied_until_timestamp_seconds{namespace="net", job="firewall", instance="b", view="main"}
        values: 0 60 120+0x18
      - series: ksr_client_applied_until_timestamp_seconds{namespace="net", job="firewall", instance="c", view="main"}
        values: 0+0x20
    alert_rule_test:
      - {eval_time: 5m, alertname: KsrAgentsBehind, exp_alerts: []}
      - eval_time: 10m
        alertname: KsrAgentsBehind
        exp_alerts:
          - exp_labels: {namespace: net, job: firewall, view: main, severity: warning}
            exp_annotations:
              summary: "On 2 of its agents, firewall is over 2 minutes behind in the view main."
              runbook_url: docs/runbook.md#ksragentsbehind
