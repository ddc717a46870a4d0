-- Why replies were wrong: a broken format, the token limit, or the answer itself.
SELECT
    round,
    level,
    count(*) AS rollouts,
    round(count(*) FILTER (format_error = 'think') / count(*), 4) AS think_format,
    round(count(*) FILTER (format_error NOT IN ('think', 'cut_off')) / count(*), 4) AS answer_format,
    round(count(*) FILTER (finish_reason = 'length') / count(*), 4) AS cut_off,
    round(count(*) FILTER (NOT correct AND format_error IS NULL) / count(*), 4) AS wrong_answer
FROM rollouts
WHERE status = 'ok' AND source <> 'demonstration'
GROUP BY ALL
ORDER BY ALL;
