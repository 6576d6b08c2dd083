# Four hosts of 8 GPUs with 141 GB each. A stage fills one host, so only activations and KV pass between hosts.
# It is what `baton plan deepseek-ai/DeepSeek-V3 --device-memory 141GiB --gpus 32` picks. It is spelt out, because
# the first router may start before every worker has joined.
model: deepseek-ai/DeepSeek-V3
device: cuda
tp-size: 8
prefill-replicas: 1
prefill-pp: 2
decode-replicas: 1
decode-pp: 2
enable-expert-parallel: true
placement-timeout: 1800  # for the nodes to appear
shutdown-timeout: 120  # for a router's last requests; keep its terminationGracePeriodSeconds 30 s above this
