-- Replies by length, in at most 40 bins. The longest thousandth shares the last one.
WITH counted AS MATERIALIZED (
    SELECT
        length,
        CASE WHEN correct THEN 'right' WHEN finish_reason = 'length' THEN 'cut off'
             WHEN NOT correct THEN 'wrong' ELSE 'other' END AS verdict,
        count(*) AS replies
    FROM report_replies
    WHERE length IS NOT NULL
    GROUP BY ALL
), scale AS (
    SELECT min(length) AS top, top // 40 + 1 AS width
    FROM (SELECT length, sum(replies) OVER (ORDER BY length) / sum(replies) OVER () AS share FROM counted)
    WHERE share >= 0.999
)
SELECT least(length, top) // width * width + width // 2 AS length, width, verdict,
       sum(replies)::BIGINT AS replies
FROM counted, scale
GROUP BY ALL
ORDER BY ALL;
