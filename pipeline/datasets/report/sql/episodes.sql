-- The scored episodes of each round, by why they ended.
SELECT round, stop_reason, count(*) AS episodes, sum(turns)::BIGINT AS turns, sum(score) AS score,
       count(tools) AS with_tools, count(*) FILTER (tool_call_count > 0) AS calling,
       sum(tool_call_count)::BIGINT AS calls, sum(tool_error_count)::BIGINT AS errors
FROM report_replies
WHERE status = 'ok' AND stop_reason IS NOT NULL
GROUP BY ALL
ORDER BY ALL;
