-- Why replies were wrong: a broken format, the token limit, the answer itself, or an episode's limit.
WITH answers AS (
    -- An episode that was stopped between turns had no chance to answer in any format.
    SELECT *, coalesce(stop_reason <> 'done', false) AND finish_reason IS DISTINCT FROM 'length'
               AS stopped,
           if(stopped, NULL, format_error) AS fault
    FROM rollouts
    WHERE status = 'ok' AND source <> 'demonstration'
)
SELECT
    round,
    level,
    count(*) AS rollouts,
    round(count(*) FILTER (fault = 'think') / count(*), 4) AS think_format,
    round(count(*) FILTER (fault NOT IN ('think', 'cut_off')) / count(*), 4) AS answer_format,
    round(count(*) FILTER (finish_reason = 'length') / count(*), 4) AS cut_off,
    round(count(*) FILTER (NOT (correct OR stopped) AND fault IS NULL) / count(*), 4) AS wrong_answer,
    round(count(*) FILTER (stopped AND NOT correct) / count(*), 4) AS episode_limit
FROM answers
GROUP BY ALL
ORDER BY ALL;
