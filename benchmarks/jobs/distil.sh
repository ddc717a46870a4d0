rollmill generate math --tasks problems.csv --engine openai --model gpt-4.1-mini --group-size 4 \
  --set filter.keep=passed --out run
rollmill curate run --overlap test-set.csv --exact-duplicates --shortest-correct --out clean
rollmill publish clean me/distilled --dry-run result
