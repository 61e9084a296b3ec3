# Prometheus alert rules for commpoold. They expect a scrape job named "commpool".
groups:
  - name: commpool
    rules:
      - alert: CommpoolDown
        expr: up{job="commpool"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "commpoold on {{ $labels.instance }} does not answer."
          description: Steady training goes on, but no job can start. See `systemctl status commpoold`.

      - alert: CommpoolLedgerStuck
        expr: commpool_ledger_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "commpoold on {{ $labels.instance }} runs, but its ledger does not answer."
          description: Check the file system under its directory, and restart it. No lease is lost.

      - alert: CommpoolRecordUnwritable
        expr: commpool_record_up_to_date == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "commpoold on {{ $labels.instance }} cannot write its record."
          description: It grants nothing until it can. Its log says why; /run may be full.

      - alert: CommpoolRestarting
        expr: changes(process_start_time_seconds{job="commpool"}[15m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "commpoold on {{ $labels.instance }} keeps restarting."
          description: See `journalctl -u commpoold`.

      - alert: CommpoolReloadFailed
        expr: commpool_config_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The config file on {{ $labels.instance }} was refused."
          description: The old config is in force, and a restart would fail. Run commpoold with --check.

      - alert: CommpoolLongWait
        expr: max without (reason) (commpool_oldest_wait_seconds{reason!="name"}) > 600
        labels: {severity: warning}
        annotations:
          summary: "A request has waited over 10 minutes for {{ $labels.pool }} on {{ $labels.instance }}."
          description: "`commpoolctl status` shows who waits, and for whom."

      - alert: CommpoolRefusingRequests
        expr: increase(commpool_refusals_total{cause=~"out_of_memory|internal"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pool }} on {{ $labels.instance }} keeps refusing requests: {{ $labels.cause }}."
          description: Compare `commpoolctl status` with the limits and quotas, and read the log.

      - alert: CommpoolBytesStuck
        expr: commpool_pool_bytes{state=~"expired|revoked|draining"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pool }} on {{ $labels.instance }} has had {{ $labels.state }} leases for 15 minutes."
          description: A holder is stopped or hung. `commpoolctl leases` shows its pid; killing it frees them.

      - alert: CommpoolFdsLow
        expr: process_open_fds{job="commpool"} / process_max_fds > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "commpoold on {{ $labels.instance }} has used over 80% of its fds."
          description: Each slab takes one. Raise its limit on open files, and restart it.
