"""The prefill role: reads prompts in chunks and sends their KV."""
