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
      - {series: duly_store_memory_bytes, values: 95x20}
      - {series: duly_store_memory_limit_bytes, values: 100x20}
      - {series: duly_store_evictions_total, values: 0+1x20}
    promql_expr_test:
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 20m
        exp_samples: [{labels: "{}", value: 8}]
