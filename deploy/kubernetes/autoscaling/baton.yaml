# Each worker group's maxReplicas must have room for this many pipelines, and one more for a rollout.
model: HuggingFaceTB/SmolLM2-135M-Instruct
prefill-pp: 2
max-prefill-replicas: 8
max-decode-replicas: 8
ttft: 5
tpot: 0.1
placement-timeout: 900  # for a node to start, and its image to arrive
shutdown-timeout: 120  # for a router's last requests; keep its terminationGracePeriodSeconds 30 s above this
