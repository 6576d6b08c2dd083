# What the launch files serve. The same file runs on a laptop: baton serve --config deploy/ray/baton.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
prefill-replicas: 1
prefill-pp: 2
decode-replicas: 1
decode-pp: 1
