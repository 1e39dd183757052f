# Every dashboard reports the same figures, so each rule drops the labels that tell them apart.
groups:
  - name: duly
    rules:
      - alert: DulyQueueLate
        expr: |
          max without (instance, pod) (
            duly_queue_latency_seconds > duly_queue_target_seconds unless duly_queue_paused == 1
          )
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.queue }} is not starting jobs within its target."
      - alert: DulyQueueAboutToBeLate
        expr: |
          max without (instance, pod) (
            duly_queue_latency_seconds > 0.9 * duly_queue_target_seconds
            and duly_queue_latency_seconds <= duly_queue_target_seconds
            unless duly_queue_paused == 1
          )
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.queue }} is close to its target."
      - alert: DulyNoWorkers
        # A pool at zero may wait, on purpose, for most of its target.
        expr: |
          max without (instance, pod) (
            duly_queue_workers == 0 and duly_queue_latency_seconds > 0
            unless duly_queue_latency_seconds < duly_queue_target_seconds
            unless duly_queue_paused == 1
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.queue }} has work and no worker."
      - alert: DulyPoolAtMax
        expr: |
          max without (instance, pod) (
            duly_pool_desired_workers >= duly_pool_max_workers > 1
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pool }} is stuck at its maximum."
      - alert: DulyDeadLetters
        # The counter has only runs. A message that was set aside shows only in the depth.
        expr: |
          max by (queue) (
            increase(duly_jobs_finished_total{outcome="dead"}[15m]) > 0
            or max without (instance, pod) (duly_queue_jobs{state="dead"})
              > min without (instance, pod) (min_over_time(duly_queue_jobs{state="dead"}[15m]))
          )
        labels: {severity: warning}
        annotations:
          summary: "Jobs on {{ $labels.queue }} have failed for good."
      - alert: DulyJobsStuck
        # During a deploy, a job that only the new code knows is parked for a while.
        expr: max without (instance, pod) (duly_queue_stuck == 1 unless duly_queue_paused == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Jobs on {{ $labels.queue }} are parked or held. `duly status` says why."
      - alert: DulyStoreDown
        expr: max without (instance, pod) (duly_store_up == 0) or absent(duly_store_up)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Duly's store, or the dashboard that reports on it, is down.
      - alert: DulyStoreNearlyFull
        expr: |
          max without (instance, pod) (
            duly_store_memory_bytes / duly_store_memory_limit_bytes > 0.9
          )
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Duly's store is near its memory limit.
      - alert: DulyStoreEvicting
        expr: |
          max without (instance, pod) (
            increase(duly_store_evictions_total[5m]) > 0
          )
        labels: {severity: critical}
        annotations:
          summary: Duly's store is evicting keys, and can lose jobs.
