rule_files: [../../monitoring/alerts.yml]
tests:
  - name: a queue that waits on purpose, and a paused one
    interval: 1m
    input_series:
      - {series: duly_store_up, values: 1x20}
      - {series: 'duly_queue_latency_seconds{queue="bulk"}', values: 200x20}
      - {series: 'duly_queue_target_seconds{queue="bulk"}', values: 300x20}
      - {series: 'duly_queue_workers{queue="bulk"}', values: 0x20}
      - {series: 'duly_queue_latency_seconds{queue="paused"}', values: 900x20}
      - {series: 'duly_queue_target_seconds{queue="paused"}', values: 5x20}
      - {series: 'duly_queue_workers{queue="paused"}', values: 0x20}
      - {series: 'duly_queue_paused{queue="paused"}', values: 1x20}
    promql_expr_test:
      - {expr: count(ALERTS), eval_time: 20m, exp_samples: []}
  - name: everything at once
    interval: 1m
    input_series:
      - {series: 'duly_queue_latency_seconds{queue="a"}', values: 10x20}
      - {series: 'duly_queue_target_seconds{queue="a"}', values: 5x20}
      - {series: 'duly_queue_workers{queue="a"}', values: 0x20}
      - {series: 'duly_queue_latency_seconds{queue="b"}', values: 290x20}
      - {series: 'duly_queue_target_seconds{queue="b"}', values: 300x20}
      - {series: 'duly_pool_desired_workers{pool="b"}', values: 10x20}
      - {series: 'duly_pool_max_workers{pool="b"}', values: 10x20}
      - {series: 'duly_jobs_finished_total{queue="b", outcome="dead"}', values: 0+1x20}
      - {series: 'duly_jobs_started_total{queue="b", name="x"}', values: 0+4x20}
      - {series: 'duly_jobs_on_time_total{queue="b", name="x"}', values: 0+3x20}
      - {series: 'duly_job_wait_seconds_bucket{queue="b", name="x", le="1"}', values: 0+4x20}
      - {series: 'duly_job_wait_seconds_bucket{queue="b", name="x", le="+Inf"}', values: 0+4x20}
      - {series: 'duly_job_run_seconds_bucket{queue="b", name="x", le="1"}', values: 0+4x20}
      - {series: 'duly_job_run_seconds_bucket{queue="b", name="x", le="+Inf"}', values: 0+4x20}
      - {series: 'duly_queue_jobs{queue="b", state="ready"}', values: 3x20}
      - {series: 'duly_pool_workers{pool="b"}', values: 10x20}
      - {series: 'duly_queue_stuck{queue="b"}', values: 1x20}
      - {series: duly_store_disk_bytes, values: 7x20}
      - {series: duly_store_clients, values: 7x20}
      - {series: duly_store_memory_bytes, values: 95x20}
      - {series: duly_store_memory_limit_bytes, values: 100x20}
      - {series: duly_store_evictions_total, values: 0+1x20}
    promql_expr_test:
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 20m
        exp_samples: [{labels: "{}", value: 9}]
  - name: dead letters that no run made, while the dashboard is replaced
    interval: 1m
    input_series:
      - {series: 'duly_queue_jobs{queue="new", state="dead", instance="a"}', values: 4x5 stale}
      - {series: 'duly_queue_jobs{queue="new", state="dead", instance="b"}', values: _x7 5x30}
      - {series: 'duly_queue_jobs{queue="old", state="dead", instance="b"}', values: 9x5 2x30}
      - {series: 'duly_queue_jobs{queue="emptied", state="dead", instance="b"}', values: 9x5 0 1x30}
    promql_expr_test:
      - expr: count by (queue) (ALERTS{alertname="DulyDeadLetters"})
        eval_time: 10m
        exp_samples: [{labels: '{queue="new"}', value: 1}, {labels: '{queue="emptied"}', value: 1}]
      - {expr: 'ALERTS{alertname="DulyDeadLetters"}', eval_time: 30m, exp_samples: []}
