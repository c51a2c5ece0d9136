# Sample Prometheus alert rules. They require the scrape job shown in monitoring.md.
groups:
  - name: prostate-cad
    rules:
      - alert: ProstateCadDown
        expr: up{job="prostate-cad"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The gateway or its database is not responding, or the scrape token is expired or revoked.

      - alert: ProstateCadNotReady
        expr: prostate_cad_check_passed == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The {{ $labels.check }} readiness check is failing. Run prostate-cad status for the cause.

      - alert: ProstateCadNoWorker
        expr: prostate_cad_workers{state="ready"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No worker is ready, so no study is being analysed.

      - alert: ProstateCadQueueIsSlow
        expr: prostate_cad_oldest_waiting_seconds > 600
        labels: {severity: warning}
        annotations:
          summary: A job has been waiting for {{ $value | humanizeDuration }}.

      - alert: ProstateCadJobsFail
        expr: prostate_cad_finished_last_hour{status="failed"} > 0
        labels: {severity: warning}
        annotations:
          summary: Jobs failed in the past hour. See the dashboard's Jobs page for the cause.

      - alert: ProstateCadAnalysesNothing
        expr: |
          prostate_cad_finished_last_hour{status="not_analysed"} >= 3
          and ignoring (status) prostate_cad_finished_last_hour{status="done"} == 0
        labels: {severity: warning}
        annotations:
          summary: No study could be analysed in the past hour. Check for a changed MR protocol or PACS forwarding rule.

      - alert: ProstateCadDeliveriesFail
        expr: sum without (state) (prostate_cad_deliveries{state=~"retrying|failed"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Deliveries to {{ $labels.destination }} are failing.

      - alert: ProstateCadDiskFills
        expr: prostate_cad_disk_free_bytes - prostate_cad_disk_reserve_bytes < 10 * 2^30
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Less than 10 GiB of disk space remains before studies are rejected.

      # A counter's time series starts at its first event, which increase() alone would miss.
      - alert: ProstateCadRefusesImages
        expr: |
          increase(prostate_cad_c_store_total{status!="success"}[15m]) > 0
          or (prostate_cad_c_store_total{status!="success"} unless prostate_cad_c_store_total offset 15m)
        labels: {severity: warning}
        annotations:
          summary: C-STORE requests were rejected with status {{ $labels.status }}.

      - alert: ProstateCadRejectsCallers
        expr: |
          increase(prostate_cad_associations_rejected_total[15m]) > 0
          or (prostate_cad_associations_rejected_total unless prostate_cad_associations_rejected_total offset 15m)
        labels: {severity: warning}
        annotations:
          summary: A DICOM association was rejected ({{ $labels.reason }}). See the log for the calling AE.

      # The threshold is longer than a weekend. Adjust it to the site's schedule.
      - alert: ProstateCadReceivesNothing
        expr: time() - prostate_cad_last_arrival_timestamp_seconds > 4 * 86400
        labels: {severity: warning}
        annotations:
          summary: No study has arrived for four days. Check the PACS forwarding rule.
