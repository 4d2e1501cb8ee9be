model: m
workload: {dataset: column.parquet}
