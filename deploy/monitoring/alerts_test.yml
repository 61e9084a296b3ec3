# promtool test rules alerts_test.yml. Each alert must fire for "bad" and not for "good".
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a restart is no outage
    interval: 1m
    input_series:
      - series: 'up{job="commpool", instance="bad"}'
        values: 0x20
      - series: 'up{job="commpool", instance="good"}'
        values: 1x3 0 1x15
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 5m
        exp_samples:
          - labels: 'ALERTS{alertname="CommpoolDown", alertstate="firing", severity="critical", job="commpool", instance="bad"}'
            value: 1

  - name: one slow scrape is no hang
    interval: 1m
    input_series:
      - series: 'commpool_ledger_up{job="commpool", instance="bad"}'
        values: 0x20
      - series: 'commpool_ledger_up{job="commpool", instance="good"}'
        values: 1x4 0 1x15
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 5m
        exp_samples:
          - labels: 'ALERTS{alertname="CommpoolLedgerStuck", alertstate="firing", severity="critical", job="commpool", instance="bad"}'
            value: 1

  - name: only a record that stays unwritable counts
    interval: 1m
    input_series:
      - series: 'commpool_record_up_to_date{job="commpool", instance="bad"}'
        values: 0x20
      - series: 'commpool_record_up_to_date{job="commpool", instance="good"}'
        values: 1x4 0 1x15
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 5m
        exp_samples:
          - labels: 'ALERTS{alertname="CommpoolRecordUnwritable", alertstate="firing", severity="critical", job="commpool", instance="bad"}'
            value: 1

  - name: one upgrade is no crash loop
    interval: 1m
    input_series:
      - series: 'process_start_time_seconds{job="commpool", instance="bad"}'
        values: 0+60x20
      - series: 'process_start_time_seconds{job="commpool", instance="good"}'
        values: 0x3 240x16
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 10m
        exp_samples:
          - labels: 'ALERTS{alertname="CommpoolRestarting", alertstate="firing", severity="warning", job="commpool", instance="bad"}'
            value: 1

  - name: a mistake that is mended at once is let be
    interval: 1m
    input_series:
      - series: 'commpool_config_last_reload_successful{job="commpool", instance="bad"}'
        values: 0x20
      - series: 'commpool_config_last_reload_successful{job="commpool", instance="good"}'
        values: 1x7 0x2 1x10
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 10m
        exp_samples:
          - labels: 'ALERTS{alertname="CommpoolReloadFailed", alertstate="firing", severity="warning", job="commpool", instance="bad"}'
            value: 1

  - name: a reader may wait for a name as long as it likes
    interval: 1m
    input_series:
      - series: 'commpool_oldest_wait_seconds{job="commpool", instance="bad", pool="host", reason="quota"}'
        values: 0+60x20
      - series: 'commpool_oldest_wait_seconds{job="commpool", instance="good", pool="host", reason="name"}'
        values: 0+60x20
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 12m
        exp_samples:
          - labels: 'ALERTS{alertname="CommpoolLongWait", alertstate="firing", severity="warning", job="commpool", instance="bad", pool="host"}'
            value: 1

  - name: one refusal is no pattern
    interval: 1m
    input_series:
      - series: 'commpool_refusals_total{job="commpool", instance="bad", pool="host", cause="out_of_memory"}'
        values: 0+1x20
      - series: 'commpool_refusals_total{job="commpool", instance="good", pool="host", cause="out_of_memory"}'
        values: 0x12 1x7
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 15m
        exp_samples:
          - labels: 'ALERTS{alertname="CommpoolRefusingRequests", alertstate="firing", severity="warning", job="commpool", instance="bad", pool="host", cause="out_of_memory"}'
            value: 1

  - name: bytes in use are not stuck
    interval: 1m
    input_series:
      - series: 'commpool_pool_bytes{job="commpool", instance="bad", pool="host", state="expired"}'
        values: 4096x20
      - series: 'commpool_pool_bytes{job="commpool", instance="good", pool="host", state="active"}'
        values: 4096x20
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 16m
        exp_samples:
          - labels: 'ALERTS{alertname="CommpoolBytesStuck", alertstate="firing", severity="warning", job="commpool", instance="bad", pool="host", state="expired"}'
            value: 1

  - name: fds count against each daemon's own limit
    interval: 1m
    input_series:
      - series: 'process_open_fds{job="commpool", instance="bad"}'
        values: 900x20
      - series: 'process_max_fds{job="commpool", instance="bad"}'
        values: 1024x20
      - series: 'process_open_fds{job="commpool", instance="good"}'
        values: 900x20
      - series: 'process_max_fds{job="commpool", instance="good"}'
        values: 65536x20
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 6m
        exp_samples:
          - labels: 'ALERTS{alertname="CommpoolFdsLow", alertstate="firing", severity="warning", job="commpool", instance="bad"}'
            value: 1
