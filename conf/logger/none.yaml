name: none # metrics.jsonl and TensorBoard are always written
