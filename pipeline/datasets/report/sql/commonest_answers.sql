-- How alike the newest answers are: the last round with enough tasks, and the last evaluation.
WITH newest AS (
    SELECT false AS held_out, round AS number, task_hash, answer,
           coalesce(given_answer, all_replies(turns, completion, messages)) AS given
    FROM report_answers
    WHERE status = 'ok' AND $has_every_text AND round = (
        SELECT max(round)
        FROM (SELECT round FROM report_groups GROUP BY round HAVING count(*) >= 8)
    )
    UNION ALL
    SELECT true, version_start, task_hash, answer,
           coalesce(given_answer, all_replies(turns, completion, messages))
    FROM evals
    WHERE status = 'ok' AND eval_id = (
        SELECT arg_max(eval_id, created_at) FROM evals WHERE eval_id NOT LIKE '%-opponent'
    )
), hashed AS MATERIALIZED (
    -- So that long replies are not all held at once.
    SELECT held_out, number, hash(task_hash) AS task, hash(given) AS given,
           CASE WHEN answer IS NOT NULL THEN hash(answer) END AS gold,
           CASE WHEN strlen(given) <= 12 THEN given END AS short_text
    FROM newest
    WHERE given IS NOT NULL
), given AS (
    SELECT held_out, max(times) AS times, arg_max_null(short_text, times) AS answer
    FROM (
        SELECT held_out, count(*) AS times, any_value(short_text) AS short_text
        FROM hashed GROUP BY held_out, given
    )
    GROUP BY held_out
), gold AS (
    SELECT held_out, max(times) AS gold_times
    FROM (SELECT held_out, count(gold) AS times FROM hashed GROUP BY held_out, gold)
    GROUP BY held_out
), sizes AS (
    SELECT held_out, max(number) AS number, count(*) AS answers, count(DISTINCT task) AS tasks
    FROM hashed
    GROUP BY held_out
)
SELECT held_out, number, tasks, answer, times / answers AS share, gold_times / answers AS gold_share
FROM sizes JOIN given USING (held_out) JOIN gold USING (held_out)
ORDER BY held_out;
