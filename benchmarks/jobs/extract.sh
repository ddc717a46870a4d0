rollmill generate prompts --tasks orders.csv --template 'Extract the order: {text}' \
  --schema order.py:Order --engine openai --model gpt-4.1-mini --out run
rollmill export run --format table --out result.parquet
