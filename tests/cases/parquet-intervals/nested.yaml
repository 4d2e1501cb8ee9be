model: m
workload: {dataset: nested.parquet}
